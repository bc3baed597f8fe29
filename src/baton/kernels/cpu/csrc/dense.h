// Multiplies rows of activations with a panel of a dense matrix.
//
// Every output is one chain of multiply-adds over the inputs, in order, in one lane. Tiles only
// decide which chains run side by side, so they cannot change a bit.

#pragma once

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
    const int64_t input_bytes = PANEL_WIDTH * size_of(dtype), stride = m->stream_bytes;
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
        weights += m->round_bytes;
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
