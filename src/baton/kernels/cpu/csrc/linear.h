// Matrix products, with the bias and the activation after them.
//
// The rows are cut into bands. An item of work is one band times a few panels, which dense.h or
// quantized.h multiplies. Each output comes from one item, so bands and threads change no bit.

#pragma once

enum {
    BAND_BYTES = 192 << 10,  // Activations that stay in the second-level cache while panels pass.
    MIN_BAND_ROWS = 48,      // Enough work for each weight to hide its fetch from memory.
    MIN_QUANTIZED_ROWS = 32,
    PANELS_PER_ITEM = 2,
};

typedef struct {
    const Linear *linear;
    int64_t first_row, num_rows;
} Band;

// Each thread rounds the band that it works on for itself, and keeps it for its next item.
typedef struct {
    Band band;
    _Alignas(64) char inputs[];
} QuantizedBand;

// Several matrix products as one job. The items of product i begin at first_items[i].
typedef struct {
    int64_t count;
    const Linear *linears;
    const int64_t *first_items;  // [count + 1]
    char *bands;                 // a QuantizedBand for each thread
    int64_t bytes_per_thread;
} Products;

// Applies the bias and any activation, and stores the outputs that are not padding.
INLINE void put_outputs(Band rows, int64_t panel, vec sums[][2]) {
    const Matrix *m = rows.linear->matrix;
    const float *biases = m->bias + panel * PANEL_WIDTH;
    vec bias[2] = {load(biases), load(biases + LANES)};
    int64_t output = panel * (m->gated ? LANES : PANEL_WIDTH), count = m->num_outputs - output;
    int64_t width = rows.linear->out_width;
    float *to = rows.linear->out + rows.first_row * width + output;
    if (rows.linear->activation && m->gated) {
        Activation activation = *rows.linear->activation;
        for (int r = 0; r < rows.num_rows; r++, to += width)
            store_up_to(to, count,
                        activate(activation, sums[r][0] + bias[0], sums[r][1] + bias[1]));
        return;
    }
    // A panel's second vector is the next outputs, or the up projection of the same ones.
    int64_t second = m->gated ? m->num_outputs : LANES;
    int64_t second_count = m->gated ? count : count - LANES;
    for (int r = 0; r < rows.num_rows; r++, to += width) {
        vec y[2] = {sums[r][0] + bias[0], sums[r][1] + bias[1]};
        if (rows.linear->activation)
            for (int i = 0; i < 2; i++) y[i] = activate(*rows.linear->activation, y[i], y[i]);
        store_up_to(to, count, y[0]);
        store_up_to(to + second, second_count, y[1]);
    }
}

INLINE int64_t most_band_rows(const Matrix *m) {
    if (m->quantization.coding == DENSE)
        return max(BAND_BYTES / (m->num_inputs * sizeof(float)), MIN_BAND_ROWS);
    bool fits = MAX_QUANTIZED_ROWS * quantized_row_bytes(&m->quantization) <= BAND_BYTES;
    return fits ? MAX_QUANTIZED_ROWS : MIN_QUANTIZED_ROWS;
}

INLINE int64_t count_bands(const Linear *linear) {
    return ceil_div(linear->num_rows, most_band_rows(linear->matrix));
}

// Bands are as even as can be, in whole tiles of the quantized kernel.
INLINE Band find_band(const Linear *linear, int64_t index) {
    int64_t unit = linear->matrix->quantization.coding == DENSE ? 1 : ROWS_AT_ONCE;
    int64_t num_units = ceil_div(linear->num_rows, unit), num_bands = count_bands(linear);
    int64_t first = num_units * index / num_bands * unit;
    int64_t end = min(num_units * (index + 1) / num_bands * unit, linear->num_rows);
    return (Band){linear, first, end - first};
}

INLINE int64_t items_per_band(const Matrix *m) { return ceil_div(m->num_panels, PANELS_PER_ITEM); }

static void multiply_dense_panel(Band band, int64_t panel) {
    const Matrix *m = band.linear->matrix;
    // Tiles are as even as can be, since a short one cannot keep the processor busy.
    int64_t num_tiles = ceil_div(band.num_rows, TILE_ROWS);
    int64_t short_rows = band.num_rows / num_tiles, num_long = band.num_rows % num_tiles;
    // Each tile fetches its part of the next panel, so that memory is busy all the time.
    int64_t part_bytes = m->panel_bytes / num_tiles;
    int64_t lead = num_tiles == 1 ? prefetch_lead(m) : m->panel_bytes;
    Tile tile = {band.linear, band.first_row, panel, find_weights(m, panel, 0) + lead,
                 ceil_div(m->round_bytes, num_tiles)};
    for (int64_t i = 0; i < num_tiles; i++) {
        int num_rows = short_rows + (i < num_long);
        vec sums[TILE_ROWS][2];
        multiply(m->dtype, num_rows, &tile, sums);
        put_outputs((Band){band.linear, tile.row, num_rows}, panel, sums);
        tile.row += num_rows;
        tile.ahead += part_bytes;
    }
}

static void multiply_quantized_panel(Band band, int64_t panel, QuantizedBand *own) {
    const Linear *linear = band.linear;
    const Matrix *m = linear->matrix;
    if (own->band.linear != linear || own->band.first_row != band.first_row) {
        int64_t size = input_group_bytes(m->quantization.coding, m->quantization.group_size);
        for (int64_t r = 0, row = band.first_row; r < band.num_rows; r++, row++) {
            int64_t source = linear->sources ? linear->sources[row] : row;
            quantize_row(m, linear->x + source * m->num_inputs, own->inputs + r * size,
                         band.num_rows * size);
        }
        own->band = band;
    }
    vec sums[MAX_QUANTIZED_ROWS][2];
    multiply_quantized(m, panel, own->inputs, band.num_rows, sums);
    put_outputs(band, panel, sums);
}

static void multiply_item(const void *job, int64_t item, int thread) {
    const Products *products = job;
    int64_t low = 0;
    for (int64_t high = products->count; high - low > 1;) {
        int64_t middle = (low + high) / 2;
        *(products->first_items[middle] <= item ? &low : &high) = middle;
    }
    const Matrix *m = products->linears[low].matrix;
    item -= products->first_items[low];
    Band band = find_band(&products->linears[low], item / items_per_band(m));
    QuantizedBand *own = (QuantizedBand *)(products->bands + thread * products->bytes_per_thread);
    int64_t first_panel = item % items_per_band(m) * PANELS_PER_ITEM;
    for (int64_t i = first_panel; i < min(first_panel + PANELS_PER_ITEM, m->num_panels); i++) {
        if (m->quantization.coding == DENSE)
            multiply_dense_panel(band, i);
        else
            multiply_quantized_panel(band, i, own);
    }
}

static bool run_products(Pool *pool, const Linear *linears, int64_t count) {
    int64_t first_items[count + 1], band_bytes = 0;
    first_items[0] = 0;
    for (int64_t i = 0; i < count; i++) {
        const Matrix *m = linears[i].matrix;
        first_items[i + 1] = first_items[i] + count_bands(&linears[i]) * items_per_band(m);
        int64_t num_rows = min(linears[i].num_rows, most_band_rows(m));
        band_bytes = max(band_bytes, num_rows * quantized_row_bytes(&m->quantization));
    }
    Products products = {count, linears, first_items};
    if (band_bytes) {
        products.bytes_per_thread = ceil_div(sizeof(QuantizedBand) + band_bytes, 128) * 128;
        products.bands = pool_scratch(pool, FOR_BANDS, pool_size(pool) * products.bytes_per_thread);
        if (!products.bands) return false;
        for (int i = 0; i < pool_size(pool); i++)
            ((QuantizedBand *)(products.bands + i * products.bytes_per_thread))->band.linear = NULL;
    }
    pool_run(pool, multiply_item, &products, first_items[count]);
    return true;
}

static bool run_linears(Pool *pool, const Linear *linears, int64_t count) {
    pool_forecast(pool, linears[count - 1].matrix->next);
    return run_products(pool, linears, count);
}
