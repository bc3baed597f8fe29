// The two inner loops of attention, for a tile of queries that share a KV head.
//
// Both load whole vectors, even past the end of a block or a head. These loops never combine
// lanes, so the surplus lanes' values, NaN included, end up in places that are never read.

#pragma once

enum {
    SPAN = 256,  // The positions that one softmax update covers. Spans start at its multiples.
    SCORES_WIDTH = SPAN + LANES,
};

// One sequence's K and V for one layer and head.
typedef struct {
    const char *pages;  // of block 0
    const int32_t *blocks;
    int64_t block_bytes, half_page_bytes, block_size, head_dim;
    int64_t first, end;                  // the positions to attend to
    int64_t first_element, end_element;  // the part of each value to mix
} History;

// The blocks to prefetch, at least one, and whether their keys or their values.
typedef struct {
    const History *history;
    int64_t first_index, last_index;
    bool values;
} Upcoming;

// A position, as a block of the table and a slot in it.
typedef struct {
    int64_t position, index, slot;
} Cursor;

INLINE Cursor seek(const History *history, int64_t position) {
    uint32_t index = (uint32_t)position / (uint32_t)history->block_size;
    return (Cursor){position, index, position - index * history->block_size};
}

// Moves on by `count` positions, or to the start of the next block if that is nearer.
INLINE Cursor advance(const History *history, Cursor at, int64_t count) {
    int64_t left = history->block_size - at.slot;
    if (count < left) return (Cursor){at.position + count, at.index, at.slot + count};
    return (Cursor){at.position + left, at.index + 1, 0};
}

INLINE const char *page_at(const History *history, int64_t index) {
    return history->pages + history->blocks[index] * history->block_bytes;
}

// What to prefetch while the block that is `num_blocks` past the first one is read.
INLINE const char *look_ahead(const Upcoming *upcoming, int64_t num_blocks) {
    const History *history = upcoming->history;
    int64_t index = min(upcoming->first_index + num_blocks, upcoming->last_index);
    return page_at(history, index) + upcoming->values * history->half_page_bytes;
}

// In INT8, the scale of a position's key. That of its value is `block_size` floats further.
INLINE const float *scale_at(const History *history, Cursor at) {
    return (const float *)(page_at(history, at.index) + 2 * history->half_page_bytes) + at.slot;
}

// scores[r][p % SPAN] = queries[:, r] . K[p], for p from `first` to `end` within one span.
// `queries` is [head_dim][TILE_ROWS]. Prefetches an upcoming block for each one that it reads.
INLINE void score_tile(DType dtype, int num_rows, const History *history, const Upcoming *upcoming,
                       const float *queries, int64_t first, int64_t end,
                       float scores[][SCORES_WIDTH]) {
    int64_t size = size_of(dtype), head_dim = history->head_dim;
    int64_t stride = history->block_size * size;
    Cursor start = seek(history, first);
    for (Cursor next = start; next.position < end;) {
        Cursor at[2] = {next, advance(history, next, LANES)};
        next = advance(history, at[1], LANES);
        if (at[1].position >= end) at[1] = at[0];
        const char *keys[2], *ahead[2];
        UNROLLED for (int i = 0; i < 2; i++) {
            keys[i] = page_at(history, at[i].index) + at[i].slot * size;
            ahead[i] =
                look_ahead(upcoming, at[i].index - start.index) + at[i].slot * head_dim * size;
            if (dtype == INT8) prefetch(scale_at(history, at[i]));
        }
        vec sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < num_rows; r++) sums[r][0] = sums[r][1] = splat(0);
        for (int64_t pair = 0; pair < head_dim; pair += 2) {
            prefetch(ahead[0] + pair * LANES * size);
            prefetch(ahead[1] + pair * LANES * size);
            UNROLLED for (int64_t d = pair; d < pair + 2; d++) {
                vec k0 = load_as(dtype, keys[0] + d * stride);
                vec k1 = load_as(dtype, keys[1] + d * stride);
                UNROLLED for (int r = 0; r < num_rows; r++) {
                    vec q = splat(queries[d * TILE_ROWS + r]);
                    sums[r][0] = mul_add(q, k0, sums[r][0]);
                    sums[r][1] = mul_add(q, k1, sums[r][1]);
                }
            }
        }
        // In order of position, so that a short block's surplus lanes are overwritten.
        UNROLLED for (int r = 0; r < num_rows; r++) {
            UNROLLED for (int i = 0; i < 2; i++) {
                if (dtype == INT8) sums[r][i] *= load(scale_at(history, at[i]));
                store(&scores[r][(uint64_t)at[i].position % SPAN], sums[r][i]);
            }
        }
    }
}

// The floats between the rows of `mixed`.
INLINE int64_t mixed_width(int64_t head_dim) { return ceil_div(head_dim, 2 * LANES) * 2 * LANES; }

// mixed[r] += weights[r][p % SPAN] * V[p], for each p in turn from `first` to `end` within one
// span. Prefetches an upcoming block for each one that it reads.
INLINE void mix_tile(DType dtype, int num_rows, const History *history, const Upcoming *upcoming,
                     float weights[][SCORES_WIDTH], int64_t first, int64_t end, float *mixed) {
    int64_t size = size_of(dtype), head_dim = history->head_dim, width = mixed_width(head_dim);
    Cursor start = seek(history, first);
    for (int64_t d = history->first_element; d < history->end_element; d += 2 * LANES) {
        int64_t second = d + LANES < head_dim ? LANES * size : 0;
        vec sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < num_rows; r++) {
            sums[r][0] = load(mixed + r * width + d);
            sums[r][1] = load(mixed + r * width + d + LANES);
        }
        for (Cursor at = start, next; at.position < end; at = next) {
            next = advance(history, at, end - at.position);
            int64_t offset = (at.slot * head_dim + d) * size;
            const char *values = page_at(history, at.index) + history->half_page_bytes + offset;
            const char *ahead = look_ahead(upcoming, at.index - start.index) + offset;
            const float *weight = &weights[0][(uint64_t)at.position % SPAN];
            const float *scales = scale_at(history, at) + history->block_size;
            for (int64_t i = 0; i < next.position - at.position; i++, values += head_dim * size) {
                prefetch(ahead + i * head_dim * size);
                vec v0 = load_as(dtype, values), v1 = load_as(dtype, values + second);
                if (dtype == INT8) v0 *= scales[i], v1 *= scales[i];
                UNROLLED for (int r = 0; r < num_rows; r++) {
                    vec w = splat(weight[r * SCORES_WIDTH + i]);
                    sums[r][0] = mul_add(w, v0, sums[r][0]);
                    sums[r][1] = mul_add(w, v1, sums[r][1]);
                }
            }
        }
        UNROLLED for (int r = 0; r < num_rows; r++) {
            store(mixed + r * width + d, sums[r][0]);
            store(mixed + r * width + d + LANES, sums[r][1]);
        }
    }
}

static __attribute__((noinline)) void score(DType dtype, int num_rows, const History *history,
                                            const Upcoming *upcoming, const float *queries,
                                            int64_t first, int64_t end,
                                            float scores[][SCORES_WIDTH]) {
    SPECIALIZE_KV(score_tile, dtype, num_rows, history, upcoming, queries, first, end, scores)
}

static __attribute__((noinline)) void mix(DType dtype, int num_rows, const History *history,
                                          const Upcoming *upcoming, float weights[][SCORES_WIDTH],
                                          int64_t first, int64_t end, float *mixed) {
    if (first >= end) return;
    SPECIALIZE_KV(mix_tile, dtype, num_rows, history, upcoming, weights, first, end, mixed)
}
