// Runs the experts of a layer on the rows that chose them.
//
// A choice is one row with one of its experts. The choices are sorted by expert, so each expert's
// rows are one matrix product: its weights are read once in a step, and an expert that no row chose
// is not read at all. All gate-and-up products are one job for the threads, and all down products
// another. Each row then adds up its experts' outputs in the order in which the router ranked them.
// So, as in linear.h, neither the other rows nor the threads can change a bit.

#pragma once

typedef struct {
    const Mixture *mixture;
    const int32_t *places;  // of each choice, after sorting
    const float *outputs;   // [sorted choices][hidden size]
} Sums;

static void sum_rows(const void *job, int64_t item, int thread) {
    const Sums *sums = job;
    const Mixture *m = sums->mixture;
    int64_t width = m->experts->down.num_outputs,
            end = min((item + 1) * ROWS_PER_ITEM, m->num_rows);
    for (int64_t row = item * ROWS_PER_ITEM; row < end; row++) {
        for (int64_t i = 0; i < width; i += LANES) {
            vec total = {0};
            for (int64_t choice = row * m->top_k; choice < (row + 1) * m->top_k; choice++) {
                vec y = load_up_to(sums->outputs + sums->places[choice] * width + i, width - i, 0);
                total += m->weights[choice] * y;  // Not fused, so that `ExpertShare.mix` agrees.
            }
            store_up_to(m->out + row * width + i, width - i, total);
        }
    }
}

// A counting sort. Afterwards the sorted choices of expert e lie between starts[e] and
// starts[e + 1], sources[place] is the row at a place, and places[choice] is the place of a choice.
static void sort_choices(const Mixture *m, int64_t *starts, int32_t *sources, int32_t *places) {
    int64_t num_choices = m->num_rows * m->top_k;
    memset(starts, 0, (m->num_experts + 1) * sizeof *starts);
    for (int64_t choice = 0; choice < num_choices; choice++) starts[m->ids[choice]]++;
    for (int64_t e = 0; e < m->num_experts; e++) starts[e + 1] += starts[e];
    for (int64_t choice = num_choices - 1; choice >= 0; choice--) {
        places[choice] = --starts[m->ids[choice]];
        sources[places[choice]] = choice / m->top_k;
    }
}

static bool mix_experts(Pool *pool, const Mixture *m) {
    int64_t count = m->num_experts, num_choices = m->num_rows * m->top_k;
    int64_t hidden = m->experts->down.num_outputs, width = m->experts->down.num_inputs;
    int64_t num_floats = ceil_div(num_choices * (hidden + width), 2) * 2;  // Pointers follow.
    float *outputs = pool_scratch(pool, FOR_JOB,
                                  num_floats * sizeof(float) + count * sizeof(Linear) +
                                      (count + 1) * sizeof(int64_t) +
                                      2 * num_choices * sizeof(int32_t));
    if (!outputs) return false;
    float *gated = outputs + num_choices * hidden;
    Linear *linears = (Linear *)(outputs + num_floats);
    int64_t *starts = (int64_t *)(linears + count);
    int32_t *sources = (int32_t *)(starts + count + 1), *places = sources + num_choices;
    sort_choices(m, starts, sources, places);

    for (int64_t e = 0; e < count; e++)
        linears[e] = (Linear){&m->experts[e].gate_up, &m->activation, starts[e + 1] - starts[e],
                              m->x, sources + starts[e], gated + starts[e] * width, width};
    if (!run_products(pool, linears, count)) return false;
    for (int64_t e = 0; e < count; e++)
        linears[e] = (Linear){&m->experts[e].down, NULL, starts[e + 1] - starts[e],
                              gated + starts[e] * width, NULL, outputs + starts[e] * hidden,
                              hidden};
    if (!run_products(pool, linears, count)) return false;
    pool_run(pool, sum_rows, &(Sums){m, places, outputs}, ceil_div(m->num_rows, ROWS_PER_ITEM));
    return true;
}
