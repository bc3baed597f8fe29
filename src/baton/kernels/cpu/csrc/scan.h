// Linear attention: the gated delta rule and Mamba 2. An item of work is one head of one sequence.
//
// Prompts go token by token too. The chunked form would do more arithmetic, and its bits would
// depend on where the chunks end. A head's state stays in the processor's cache meanwhile.

#pragma once

enum { STRIP = 4 };  // The vectors of columns that are updated together.

// What one token does to one head.
typedef struct {
    const float *q, *k, *v;
    float decay, strength;
    bool is_delta;
    float *y;
} Update;

typedef struct {
    const Recurrence *recurrence;
    float *scratch;
    int64_t floats_per_thread;
} Scans;

// Updates `count` vectors of columns from `column` on, of which `left` floats exist in the last.
INLINE void update_columns(int count, int64_t left, const Recurrence *r, const Update *u,
                           float *state, int64_t column) {
    int64_t key_dim = r->key_dim, width = r->value_dim;
    vec recalled[STRIP] = {0}, news[STRIP], y[STRIP] = {0}, decay = splat(u->decay);
    for (int64_t i = 0; u->is_delta && i < key_dim; i++) {
        const float *from = state + i * width + column;
        UNROLLED for (int j = 0; j < count; j++) recalled[j] =
            mul_add(splat(u->k[i]), load_up_to(from + j * LANES, left, 0), recalled[j]);
    }
    UNROLLED for (int j = 0; j < count; j++) news[j] =
        (load_up_to(u->v + column + j * LANES, left, 0) - decay * recalled[j]) * u->strength;
    for (int64_t i = 0; i < key_dim; i++) {
        vec k = splat(u->k[i]), q = splat(u->q[i]);
        UNROLLED for (int j = 0; j < count; j++) {
            float *at = state + i * width + column + j * LANES;
            vec updated = mul_add(k, news[j], decay * load_up_to(at, left, 0));
            store_up_to(at, left, updated);
            y[j] = mul_add(q, updated, y[j]);
        }
    }
    UNROLLED for (int j = 0; j < count; j++) store_up_to(u->y + column + j * LANES, left, y[j]);
}

static void update_state(const Recurrence *r, const Update *u, float *state) {
    int64_t column = 0;
    for (; column + STRIP * LANES <= r->value_dim; column += STRIP * LANES)
        update_columns(STRIP, LANES, r, u, state, column);
    for (; column < r->value_dim; column += LANES)
        update_columns(1, r->value_dim - column, r, u, state, column);
}

// Returns `out`, which gets `x` scaled to this length.
static const float *rescale(float *out, const float *x, int64_t width, float length) {
    float scale = length / sqrtf(sum_squares(x, width) + 1e-6f);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale;
    return out;
}

// `scratch` has room for q and k.
static Update find_update(const Recurrence *r, int64_t row, int64_t head, float *scratch) {
    int64_t key_width = r->num_key_heads * r->key_dim, value_width = r->num_heads * r->value_dim;
    const float *qkv = r->qkv + row * (2 * key_width + value_width);
    const float *q = qkv + head / (r->num_heads / r->num_key_heads) * r->key_dim;
    const float *a = r->x + (row + 1) * r->width - r->num_heads + head;
    // In double precision, so that C libraries all but never differ after rounding.
    double biased = *a + r->step_bias[head], step = fmax(biased, 0) + log1p(exp(-fabs(biased)));
    step = step < r->least_step ? r->least_step : step > r->most_step ? r->most_step : step;
    Update u = {q, q + key_width, qkv + 2 * key_width + head * r->value_dim,
                exp(-r->rate[head] * step), step, r->norm.weight != NULL,
                r->out + row * value_width + head * r->value_dim};
    if (u.is_delta) {
        u.strength = 1 / (1 + exp(-(double)a[-r->num_heads]));
        u.q = rescale(scratch, u.q, r->key_dim, 1 / sqrtf(r->key_dim));
        u.k = rescale(scratch + r->key_dim, u.k, r->key_dim, 1);
    }
    return u;
}

static void scan_head(const void *job, int64_t item, int thread) {
    const Scans *scans = job;
    const Recurrence *r = scans->recurrence;
    int64_t head = item % r->num_heads, width = r->value_dim, size = r->key_dim * width;
    int64_t z_column = r->width - r->num_heads * (width + (r->norm.weight ? 2 : 1)) + head * width;
    float *state = scans->scratch + thread * scans->floats_per_thread;
    Part part = load_part(&r->states, item / r->num_heads, head * size, size, state);
    for (int64_t row = part.first_row; row < part.end_row; row++) {
        Update u = find_update(r, row, head, state + size);
        update_state(r, &u, state);
        save_part(&part, row);
        if (u.is_delta) normalize(u.y, u.y, width, r->norm);
        for (int64_t i = 0, left = width; left > 0; i += LANES, left -= LANES) {
            vec y = load_up_to(u.y + i, left, 0);
            vec z = load_up_to(r->x + row * r->width + z_column + i, left, 0);
            if (r->skip) y = mul_add(splat(r->skip[head]), load_up_to(u.v + i, left, 0), y);
            store_up_to(u.y + i, left, y * times_sigmoid(z, z));
        }
    }
}

static bool scan(Pool *pool, const Recurrence *r) {
    Scans scans = {r, .floats_per_thread = ceil_div(r->key_dim * (r->value_dim + 2), 32) * 32};
    int64_t num_floats = pool_size(pool) * scans.floats_per_thread;
    if (!(scans.scratch = pool_scratch(pool, FOR_JOB, num_floats * sizeof(float)))) return false;
    pool_run(pool, scan_head, &scans, r->states.num_sequences * r->num_heads);
    return true;
}
