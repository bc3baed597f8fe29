// The kernels between the matrix products, which take one row at a time.

#pragma once

enum { ROWS_PER_ITEM = 16 };

static void normalize_rows(const void *job, int64_t item, int thread) {
    const Normalization *n = job;
    int64_t end = min((item + 1) * ROWS_PER_ITEM, n->num_rows);
    for (int64_t row = item * ROWS_PER_ITEM; row < end; row++) {
        float *x = n->x + row * n->width;
        if (n->addend)
            for (int64_t i = 0; i < n->width; i++) x[i] += n->addend[row * n->width + i];
        normalize(n->out + row * n->width, x, n->width, n->norm);
    }
}

static void run_normalization(Pool *pool, const Normalization *n) {
    pool_run(pool, normalize_rows, n, ceil_div(n->num_rows, ROWS_PER_ITEM));
}

static void gate_rows(const void *job, int64_t item, int thread) {
    const Gating *g = job;
    int64_t end = min((item + 1) * ROWS_PER_ITEM, g->num_rows);
    for (int64_t row = item * ROWS_PER_ITEM; row < end; row++) {
        const float *gate = g->gate_up + 2 * row * g->width, *up = gate + g->width;
        for (int64_t i = 0, left = g->width; left > 0; i += LANES, left -= LANES) {
            vec y = activate(g->activation, load_up_to(gate + i, left, 0),
                             load_up_to(up + i, left, 0));
            store_up_to(g->out + row * g->width + i, left, y);
        }
    }
}

static void run_gating(Pool *pool, const Gating *g) {
    pool_run(pool, gate_rows, g, ceil_div(g->num_rows, ROWS_PER_ITEM));
}

enum { ELEMENTS_PER_ITEM = 8192 };

typedef struct {
    float *x;
    int64_t count;
} Elements;

static void sigmoid_item(const void *job, int64_t item, int thread) {
    const Elements *e = job;
    int64_t end = min((item + 1) * ELEMENTS_PER_ITEM, e->count);
    for (int64_t i = item * ELEMENTS_PER_ITEM; i < end; i += LANES)
        store_up_to(e->x + i, end - i, times_sigmoid(splat(1), load_up_to(e->x + i, end - i, 0)));
}

static void run_sigmoid(Pool *pool, float *x, int64_t count) {
    pool_run(pool, sigmoid_item, &(Elements){x, count}, ceil_div(count, ELEMENTS_PER_ITEM));
}
