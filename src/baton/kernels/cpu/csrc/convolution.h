// The short convolution over time. An item of work is a few channels of one sequence.

#pragma once

enum { CHANNELS_PER_ITEM = 256 };

static void convolve_item(const void *job, int64_t item, int thread) {
    const Convolution *c = job;
    int64_t num_slabs = ceil_div(c->num_channels, CHANNELS_PER_ITEM), num_kept = c->num_taps - 1;
    int64_t first = item % num_slabs * CHANNELS_PER_ITEM;
    int64_t count = min(CHANNELS_PER_ITEM, c->num_channels - first);
    float state[CHANNELS_PER_ITEM * MAX_TAPS], earlier[MAX_TAPS][CHANNELS_PER_ITEM];
    Part part = load_part(&c->states, item / num_slabs, first * num_kept, count * num_kept, state);
    const float *inputs[MAX_TAPS];  // the oldest first
    for (int64_t tap = 0; tap < num_kept; tap++) {
        for (int64_t i = 0; i < count; i++) earlier[tap][i] = state[i * num_kept + tap];
        inputs[tap] = earlier[tap];
    }
    for (int64_t row = part.first_row; row < part.end_row; row++) {
        inputs[num_kept] = c->x + row * c->width + first;
        for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
            vec y = load_up_to(c->bias + first + i, left, 0);
            for (int64_t tap = 0; tap < c->num_taps; tap++)
                y = mul_add(load_up_to(c->weight + tap * c->num_channels + first + i, left, 0),
                            load_up_to(inputs[tap] + i, left, 0), y);
            float *out = c->out + row * c->num_channels + first + i;
            store_up_to(out, left, c->has_silu ? times_sigmoid(y, y) : y);
        }
        for (int64_t tap = 0; tap < num_kept; tap++) inputs[tap] = inputs[tap + 1];
        if (!is_saved_after(&part, row)) continue;
        for (int64_t tap = 0; tap < num_kept; tap++)
            for (int64_t i = 0; i < count; i++) state[i * num_kept + tap] = inputs[tap][i];
        save_part(&part, row);
    }
}

static void convolve(Pool *pool, const Convolution *c) {
    int64_t num_slabs = ceil_div(c->num_channels, CHANNELS_PER_ITEM);
    pool_run(pool, convolve_item, c, c->states.num_sequences * num_slabs);
}
