// Matrix products, with the bias and the activation after them.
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
};

// A few rows of activations times one panel.
typedef struct {
    const Linear *linear;
    int64_t row, panel;
    const char *ahead;   // the address to prefetch meanwhile, in the first stream
    int64_t ahead_step;  // how far `ahead` advances in each round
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
    const int32_t *sources = tile->linear->sources;
    const int64_t input_bytes = PANEL_WIDTH * size_of(dtype), stride = stream_bytes(m);
    const char *weights = find_weights(m, tile->panel, 0), *ahead = tile->ahead;
    const float *x[TILE_ROWS];
    vec sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < num_rows; r++) {
        int64_t row = tile->row + r;
        x[r] = tile->linear->x + (sources ? sources[row] : row) * m->num_inputs;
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

// Applies the bias and any activation, and stores the outputs that are not padding.
INLINE void put_outputs(const Tile *tile, int num_rows, vec sums[][2]) {
    const Matrix m = *tile->linear->matrix;
    const float *biases = m.bias + tile->panel * PANEL_WIDTH;
    vec bias[2] = {load(biases), load(biases + LANES)};
    int64_t output = tile->panel * (m.gated ? LANES : PANEL_WIDTH), count = m.num_outputs - output;
    if (tile->linear->activation) {
        Activation activation = *tile->linear->activation;
        float *to = tile->linear->out + tile->row * m.num_outputs + output;
        for (int r = 0; r < num_rows; r++, to += m.num_outputs)
            store_up_to(to, count,
                        activate(activation, sums[r][0] + bias[0], sums[r][1] + bias[1]));
        return;
    }
    // A panel's second vector is the next outputs, or the up projection of the same ones.
    int64_t width = m.gated ? 2 * m.num_outputs : m.num_outputs;
    int64_t second = m.gated ? m.num_outputs : LANES,
            second_count = m.gated ? count : count - LANES;
    float *to = tile->linear->out + tile->row * width + output;
    for (int r = 0; r < num_rows; r++, to += width) {
        store_up_to(to, count, sums[r][0] + bias[0]);
        store_up_to(to + second, second_count, sums[r][1] + bias[1]);
    }
}

INLINE int64_t count_bands(const Linear *linear) {
    int64_t row_bytes = linear->matrix->num_inputs * sizeof(float);
    return ceil_div(linear->num_rows, max(BAND_BYTES / row_bytes, MIN_BAND_ROWS));
}

INLINE int64_t items_per_band(const Matrix *m) { return ceil_div(m->num_panels, PANELS_PER_ITEM); }

INLINE int64_t count_items(const Linear *linear) {
    return count_bands(linear) * items_per_band(linear->matrix);
}

static void multiply_band(const void *job, int64_t item, int thread) {
    const Linear *linear = job;
    const Matrix *m = linear->matrix;
    int64_t band = item / items_per_band(m), num_bands = count_bands(linear);
    int64_t first_row = linear->num_rows * band / num_bands;
    int64_t band_rows = linear->num_rows * (band + 1) / num_bands - first_row;
    int64_t first_panel = item % items_per_band(m) * PANELS_PER_ITEM;
    int64_t end_panel = min(first_panel + PANELS_PER_ITEM, m->num_panels);
    // Tiles are as even as can be, since a short one cannot keep the processor busy.
    int64_t num_tiles = ceil_div(band_rows, TILE_ROWS);
    int64_t short_rows = band_rows / num_tiles, num_long = band_rows % num_tiles;
    // Each tile fetches its part of the next panel, so that memory is busy all the time.
    int64_t part_bytes = m->strip_bytes / num_tiles;
    int64_t lead = num_tiles == 1 ? PREFETCH_BYTES : m->strip_bytes;
    Tile tile = {linear, .ahead_step = ceil_div(2 * PANEL_WIDTH * size_of(m->dtype), num_tiles)};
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

static void run_linear(Pool *pool, const Linear *linear) {
    pool_forecast(pool, linear->matrix->next);
    pool_run(pool, multiply_band, linear, count_items(linear));
}
