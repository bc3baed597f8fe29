// The layout of a packed weight: writing it, reading it, and looking up embeddings in it.

#pragma once

enum { PANEL_WIDTH = 2 * LANES, TOKENS_PER_ITEM = 4 };

// Where the weights of input k lie in a panel.
INLINE char *find_weights(const Matrix *m, int64_t panel, uint64_t k) {
    return find_group(m, panel, k / 2) + k % 2 * PANEL_WIDTH * size_of(m->dtype);
}

// The weights of one input. In bfloat16 the two vectors are interleaved, so that a shift widens one
// and a mask the other.
INLINE void load_weights(DType dtype, const char *from, vec weights[2]) {
    if (dtype == BFLOAT16) {
        uvec pairs = (uvec)load(from);
        weights[0] = (vec)(pairs << 16);
        weights[1] = (vec)(pairs & 0xFFFF0000);
    } else {
        weights[0] = load_as(dtype, from);
        weights[1] = load_as(dtype, from + LANES * size_of(dtype));
    }
}

typedef struct {
    const Matrix *matrix;
    const char *weight, *up;
    const float *bias;
} Packing;

// `columns` holds the rows of the source, in the panel's order; NULL stands for padding.
INLINE void transpose(int64_t size, const Matrix *m, int64_t panel, const char *columns[]) {
    for (int64_t k = 0; k < m->num_inputs; k++) {
        char *to = find_weights(m, panel, k);
        for (int i = 0; i < PANEL_WIDTH; i++)
            memcpy(to + i * size, columns[i] ? columns[i] + k * size : "\0\0\0", size);
    }
}

static void pack_panel(const void *job, int64_t panel, int thread) {
    const Packing *packing = job;
    const Matrix *m = packing->matrix;
    const char *columns[PANEL_WIDTH] = {NULL};
    float *bias = m->bias + panel * PANEL_WIDTH;
    for (int column = 0; column < PANEL_WIDTH; column++) {
        int half = column / LANES, lane = column % LANES;
        bool is_up = m->gated && half;
        int64_t output = m->gated ? panel * LANES + lane : panel * PANEL_WIDTH + column;
        bias[column] = 0;
        if (output >= m->num_outputs) continue;
        if (packing->bias) bias[column] = packing->bias[is_up * m->num_outputs + output];
        columns[m->dtype == BFLOAT16 ? 2 * lane + half : column] =
            (is_up ? packing->up : packing->weight) + output * m->num_inputs * size_of(m->dtype);
    }
    if (m->dtype == FLOAT32)
        transpose(4, m, panel, columns);
    else
        transpose(2, m, panel, columns);
}

static void pack(Pool *pool, const Matrix *matrix, const void *weight, const void *up,
                 const float *bias) {
    pool_run(pool, pack_panel, &(Packing){matrix, weight, up, bias}, matrix->num_panels);
}

typedef struct {
    const Matrix *table;
    const int32_t *tokens;
    int64_t num_rows;
    float *out;
} Lookup;

static void embed_tokens(const void *job, int64_t item, int thread) {
    const Lookup *lookup = job;
    const Matrix *table = lookup->table;
    int64_t end = min((item + 1) * TOKENS_PER_ITEM, lookup->num_rows);
    for (int64_t row = item * TOKENS_PER_ITEM; row < end; row++) {
        int32_t token = lookup->tokens[row], column = token % PANEL_WIDTH;
        if (table->quantization.coding != DENSE) {
            dequantize_output(table, token, lookup->out + row * table->num_inputs);
            continue;
        }
        for (int64_t k = 0; k < table->num_inputs; k++) {
            vec weights[2];
            load_weights(table->dtype, find_weights(table, token / PANEL_WIDTH, k), weights);
            lookup->out[row * table->num_inputs + k] = weights[column / LANES][column % LANES];
        }
    }
}

static void embed(Pool *pool, const Matrix *table, const int32_t *tokens, int64_t num_rows,
                  float *out) {
    Lookup lookup = {table, tokens, num_rows, out};
    pool_run(pool, embed_tokens, &lookup, ceil_div(num_rows, TOKENS_PER_ITEM));
}
