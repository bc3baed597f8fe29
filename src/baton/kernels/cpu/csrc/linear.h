// Matrix products, with the norm before them and the bias, gate or residual after them.
//
// Every output is one chain of multiply-adds over the inputs, in order, in one lane. Tiles, bands
// and threads only decide which chains run side by side, so they cannot change a bit.

#pragma once

enum {
    BAND_BYTES = 192 << 10,  // Activations that stay in the second-level cache while panels pass.
    MIN_BAND_ROWS = 48,      // Enough work for each weight to hide its fetch from memory.
    PREFETCH_BYTES = 4096,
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
    const float *x;
    const char *panel;
    int64_t num_inputs;
    const char *ahead;   // What to prefetch meanwhile,
    int64_t ahead_step;  // and how far to advance for every two inputs.
} Tile;

INLINE void multiply_input(DType dtype, int num_rows, const Tile *tile, int64_t k, vec sums[][2]) {
    vec weights[2];
    load_weights(dtype, tile->panel + k * PANEL_WIDTH * size_of(dtype), weights);
    UNROLLED for (int r = 0; r < num_rows; r++) {
        vec x = splat(tile->x[r * tile->num_inputs + k]);
        sums[r][0] = mul_add(x, weights[0], sums[r][0]);
        sums[r][1] = mul_add(x, weights[1], sums[r][1]);
    }
}

INLINE void multiply_tile(DType dtype, int num_rows, const Tile *tile, vec out[][2]) {
    vec sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < num_rows; r++) sums[r][0] = sums[r][1] = splat(0);
    const char *ahead = tile->ahead;
    int64_t k = 0;
    for (; k + 2 <= tile->num_inputs; k += 2, ahead += tile->ahead_step) {
        for (int i = 0; i < 2 * PANEL_WIDTH * size_of(dtype); i += 64) prefetch(ahead + i);
        multiply_input(dtype, num_rows, tile, k, sums);
        multiply_input(dtype, num_rows, tile, k + 1, sums);
    }
    if (k < tile->num_inputs) multiply_input(dtype, num_rows, tile, k, sums);
    UNROLLED for (int r = 0; r < num_rows; r++) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

// Kept out of line, so that the inner loops have every register to themselves.
static __attribute__((noinline)) void multiply(DType dtype, int num_rows, const Tile *tile,
                                               vec out[][2]){
    SPECIALIZE(multiply_tile, dtype, num_rows, tile, out)}

INLINE void put_outputs(const Linear *linear, int64_t row, int64_t output, vec values) {
    int64_t count = linear->matrix->num_outputs - output;
    if (count <= 0) return;
    float *to = linear->out + row * linear->matrix->num_outputs + output;
    store_up_to(to, count, linear->accumulate ? load_up_to(to, count, 0) + values : values);
}

INLINE void finish_row(const Linear *linear, int64_t row, int64_t panel, const vec sums[2]) {
    const float *bias = linear->matrix->bias + panel * PANEL_WIDTH;
    vec first = sums[0] + load(bias), second = sums[1] + load(bias + LANES);
    if (linear->matrix->gated) {
        put_outputs(linear, row, panel * LANES, silu(first) * second);
    } else {
        put_outputs(linear, row, panel * PANEL_WIDTH, first);
        put_outputs(linear, row, panel * PANEL_WIDTH + LANES, second);
    }
}

static void multiply_band(const void *job, int64_t item, int thread) {
    const Product *product = job;
    const Linear *linear = product->linear;
    const Matrix *m = linear->matrix;
    int64_t band = item / product->items_per_band;
    int64_t first_row = linear->num_rows * band / product->num_bands;
    int64_t end_row = linear->num_rows * (band + 1) / product->num_bands;
    int64_t first_panel = item % product->items_per_band * PANELS_PER_ITEM;
    int64_t end_panel = min(first_panel + PANELS_PER_ITEM, m->num_panels);
    int64_t num_tiles = ceil_div(end_row - first_row, TILE_ROWS);
    // Each tile fetches its part of the next panel, so that memory is busy all the time.
    int64_t part_bytes = panel_bytes(m) / num_tiles;
    int64_t lead = num_tiles == 1 ? PREFETCH_BYTES : panel_bytes(m);
    Tile tile = {.num_inputs = m->num_inputs,
                 .ahead_step = ceil_div(2 * PANEL_WIDTH * size_of(m->dtype), num_tiles)};
    for (int64_t panel = first_panel; panel < end_panel; panel++) {
        tile.panel = m->panels + panel * panel_bytes(m);
        for (int64_t i = 0, row = first_row; i < num_tiles; i++) {
            int num_rows = ceil_div(end_row - row, num_tiles - i);
            tile.x = product->x + row * m->num_inputs;
            tile.ahead = tile.panel + lead + i * part_bytes;
            vec sums[TILE_ROWS][2];
            multiply(m->dtype, num_rows, &tile, sums);
            for (int r = 0; r < num_rows; r++) finish_row(linear, row++, panel, sums[r]);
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
