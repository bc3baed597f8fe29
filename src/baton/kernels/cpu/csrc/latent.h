// Scores for a latent cache, whose pages hold each vector once, as a value.
//
// The scoring loop needs keys transposed. So a few positions at a time are transposed into scratch
// memory, which the first-level cache holds, and all tiles of a run are scored on that copy.

#pragma once

enum { PIECE = 2 * LANES };

typedef float SpanScores[TILE_ROWS][SCORES_WIDTH];

INLINE int64_t floats_per_piece(const Cache *cache) {
    return cache->is_latent ? PIECE * (cache->head_dim + 1) : 0;
}

INLINE void transpose_piece(int64_t size, const History *history, int64_t first, int64_t end,
                            char *restrict piece) {
    for (Cursor at = seek(history, first); at.position < end; at = advance(history, at, 1)) {
        const char *restrict from = page_at(history, at.index) + at.slot * history->head_dim * size;
        char *to = piece + (at.position - first) * size;
        for (int64_t d = 0; d < history->head_dim; d++)
            memcpy(to + d * PIECE * size, from + d * size, size);
    }
}

// Scores the span at `start` for each of the tiles. A latent cache has no window.
static void score_latent_span(DType dtype, const History *history, const Upcoming *upcoming,
                              const QueryTile *tiles, int num_tiles, int64_t start,
                              SpanScores scores[], float *scratch) {
    static const int32_t same_block[SPAN / PIECE];
    History piece = {(char *)scratch, same_block, .block_size = PIECE,
                     .head_dim = history->head_dim};
    for (int64_t first = start; first < min(start + SPAN, history->end); first += PIECE) {
        int64_t end = min(first + PIECE, history->end);
        if (dtype == FLOAT32)
            transpose_piece(4, history, first, end, (char *)scratch);
        else
            transpose_piece(2, history, first, end, (char *)scratch);
        for (int i = 0; i < num_tiles; i++)
            score(dtype, tiles[i].num_rows, &piece, upcoming, tiles[i].queries, first - start,
                  end - start, scores[i]);
    }
}
