// Matrix products, with the norm before them and the bias, gate or residual after them.
//
// Every output is one chain of multiply-adds over the inputs, in order, in one lane. Tiles, bands
// and threads only decide which chains run side by side, so they cannot change a bit.
//
// The rows are cut into bands. An item of work is one band times a few panels, tile by tile.

#pragma once

enum {
    BAND_BYTES = 192 << 10,  // Activations that stay in the second-level cache while panels pass.
    MIN_BAND_ROWS = 48,      // Enough work for each weight to hide its fetch from memory.
    PREFETCH_BYTES = 1024,   // in each stream
    PANELS_PER_ITEM = 2,
    NORM_ROWS_PER_ITEM = 16,
};

typedef struct {
    const Linear *linear;
    float *normalized;
    const float *x;
    int64_t num_bands, items_per_band;
} Product;

// A few rows of activations times one panel.
typedef struct {
    const Linear *linear;
    const float *x;
    int64_t row, panel;
    const char *ahead;   // What to prefetch meanwhile, in the first stream,
    int64_t ahead_step;  // and how far to advance in each round.
} Tile;

INLINE void multiply_input(DType dtype, int num_rows, const float *x[], int64_t k, const char *from,
                           vec sums[][2]) {
    vec weights[2];
    load_weights(dtype, from, weights);
    UNROLLED for (int r = 0; r < num_rows; r++) {
        vec activation = splat(x[r][k]);
        sums[r][0] = mul_add(activation, weights[0], sums[r][0]);
        sums[r][1] = mul_add(activation, weights[1], sums[r][1]);
    }
}

INLINE void multiply_tile(DType dtype, int num_rows, const Tile *tile, vec out[][2]) {
    const Matrix *m = tile->linear->matrix;
    const int64_t input_bytes = PANEL_WIDTH * size_of(dtype), stride = stream_bytes(m);
    const char *weights = find_weights(m, tile->panel, 0), *ahead = tile->ahead;
    const float *x[TILE_ROWS];
    vec sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < num_rows; r++) {
        x[r] = tile->x + (tile->row + r) * m->num_inputs;
        sums[r][0] = sums[r][1] = splat(0);
    }
    int64_t k = 0;
    for (int64_t round = m->num_inputs / INPUTS_PER_ROUND; round > 0; round--) {
        ROLLED for (int64_t offset = 0, s = 0; s < STREAMS; s++, offset += stride, k += 2) {
            for (int i = 0; i < 2 * input_bytes; i += 64) prefetch(ahead + offset + i);
            multiply_input(dtype, num_rows, x, k, weights + offset, sums);
            multiply_input(dtype, num_rows, x, k + 1, weights + offset + input_bytes, sums);
        }
        weights += 2 * input_bytes;
        ahead += tile->ahead_step;
    }
    for (; k < m->num_inputs; k++)
        multiply_input(dtype, num_rows, x, k, find_weights(m, tile->panel, k), sums);
    UNROLLED for (int r = 0; r < num_rows; r++) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

// Kept out of line, so that the inner loops have every register to themselves.
static __attribute__((noinline)) void multiply(DType dtype, int num_rows, const Tile *tile,
                                               vec out[][2]){
    SPECIALIZE(multiply_tile, dtype, num_rows, tile, out)}

// Applies the bias and the gate or the residual, and stores the outputs that are not padding.
INLINE void put_outputs(const Tile *tile, int num_rows, vec sums[][2]) {
    const Matrix m = *tile->linear->matrix;
    const float *bias = m.bias + tile->panel * PANEL_WIDTH;
    const float *extra = tile->linear->extra;
    bool accumulate = tile->linear->accumulate;
    int num_vectors = m.gated ? 1 : 2;
    for (int i = 0; i < num_vectors; i++) {
        int64_t output = (tile->panel * num_vectors + i) * LANES, count = m.num_outputs - output;
        float *to = tile->linear->out + tile->row * m.num_outputs + output;
        for (int r = 0; r < num_rows; r++, to += m.num_outputs) {
            vec y = sums[r][i] + load(bias + i * LANES);
            if (m.gated) {
                vec up = sums[r][1] + load(bias + LANES);
                if (extra) {
                    const float *row = extra + (tile->row + r) * 2 * m.num_outputs + output;
                    y += load_up_to(row, count, 0);
                    up += load_up_to(row + m.num_outputs, count, 0);
                }
                y = silu(y) * up;
            }
            store_up_to(to, count, accumulate ? load_up_to(to, count, 0) + y : y);
        }
    }
}

static void multiply_band(const void *job, int64_t item, int thread) {
    const Product *product = job;
    const Linear *linear = product->linear;
    const Matrix *m = linear->matrix;
    int64_t band = item / product->items_per_band;
    int64_t first_row = linear->num_rows * band / product->num_bands;
    int64_t band_rows = linear->num_rows * (band + 1) / product->num_bands - first_row;
    int64_t first_panel = item % product->items_per_band * PANELS_PER_ITEM;
    int64_t end_panel = min(first_panel + PANELS_PER_ITEM, m->num_panels);
    // Tiles are as even as can be, since a short one cannot keep the processor busy.
    int64_t num_tiles = ceil_div(band_rows, TILE_ROWS);
    int64_t short_rows = band_rows / num_tiles, num_long = band_rows % num_tiles;
    // Each tile fetches its part of the next panel, so that memory is busy all the time.
    int64_t part_bytes = m->strip_bytes / num_tiles;
    int64_t lead = num_tiles == 1 ? PREFETCH_BYTES : m->strip_bytes;
    Tile tile = {linear, product->x,
                 .ahead_step = ceil_div(2 * PANEL_WIDTH * size_of(m->dtype), num_tiles)};
    for (tile.panel = first_panel; tile.panel < end_panel; tile.panel++) {
        tile.row = first_row;
        tile.ahead = find_weights(m, tile.panel, 0) + lead;
        for (int64_t i = 0; i < num_tiles; i++) {
            int num_rows = short_rows + (i < num_long);
            vec sums[TILE_ROWS][2];
            multiply(m->dtype, num_rows, &tile, sums);
            put_outputs(&tile, num_rows, sums);
            tile.row += num_rows;
            tile.ahead += part_bytes;
        }
    }
}

static void normalize_rows(const void *job, int64_t item, int thread) {
    const Product *product = job;
    const Linear *linear = product->linear;
    int64_t width = linear->matrix->num_inputs;
    int64_t end = min((item + 1) * NORM_ROWS_PER_ITEM, linear->num_rows);
    for (int64_t row = item * NORM_ROWS_PER_ITEM; row < end; row++)
        normalize(product->normalized + row * width, linear->x + row * width, width, linear->norm);
}

static bool run_linear(Pool *pool, const Linear *linear) {
    const Matrix *m = linear->matrix;
    int64_t row_bytes = m->num_inputs * sizeof(float);
    Product product = {
        .linear = linear,
        .x = linear->x,
        .num_bands = ceil_div(linear->num_rows, max(BAND_BYTES / row_bytes, MIN_BAND_ROWS)),
        .items_per_band = ceil_div(m->num_panels, PANELS_PER_ITEM),
    };
    if (linear->norm.weight) {
        product.x = product.normalized = pool_scratch(pool, linear->num_rows * row_bytes);
        if (!product.x) return false;
        pool_run(pool, normalize_rows, &product, ceil_div(linear->num_rows, NORM_ROWS_PER_ITEM));
    }
    pool_run(pool, multiply_band, &product, product.num_bands * product.items_per_band);
    return true;
}
