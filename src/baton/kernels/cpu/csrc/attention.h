// Divides paged attention among the threads.
//
// An item of work is usually a run: queries of one sequence and KV head, which pass over each span
// together while it is in the processor's cache.
//
// A lone stream has only a run for each KV head, which would leave cores idle. Such a step takes
// two jobs. The first scores each span of each run, and the second mixes each slice of the head's
// elements. Every sum keeps its order, so both ways give the same bits.

#pragma once

enum {
    TILES_PER_RUN = 8,
    RUNS_PER_THREAD = 2,  // With fewer, the threads may not end together.
    SLICE_ELEMENTS = 32,  // a multiple of two vectors
};

// The queries are numbered by row, then by head within the group.
typedef struct {
    int64_t kv_head, first_query, num_queries;
} Run;

typedef struct {
    const Attention *attention;
    const Run *runs;
    int64_t num_runs;
    float *scratch;
    int64_t floats_per_thread;
    SpanScores *scores;  // with two jobs: [num_runs][spans_per_run]
    int64_t spans_per_run, num_slices;
} Runs;

static History find_history(const Attention *attention, Run run) {
    const Cache *cache = &attention->plan->cache;
    int64_t group = attention->num_heads / cache->num_heads;
    const Row *first = &attention->plan->rows[run.first_query / group];
    const Row *last = &attention->plan->rows[(run.first_query + run.num_queries - 1) / group];
    return (History){
        .pages = find_page(cache, attention->layer, 0, run.kv_head),
        .blocks = last->blocks,
        .block_bytes = cache->block_bytes,
        .half_page_bytes = half_page_bytes(cache),
        .block_size = cache->block_size,
        .head_dim = cache->head_dim,
        .first = max(0, first->position + 1 - attention->window),
        .end = last->position + 1,
        .end_element = cache->head_dim,
    };
}

INLINE Upcoming blocks_from(const History *history, int64_t position, bool values) {
    return (Upcoming){history, seek(history, max(position, history->first)).index,
                      seek(history, history->end - 1).index, values};
}

INLINE int64_t first_span(const History *history) { return history->first / SPAN * SPAN; }

// A thread's scratch memory has its tiles, and then any piece of a latent cache.
static float *find_piece(const Runs *runs, int thread) {
    const Cache *cache = &runs->attention->plan->cache;
    return runs->scratch + (thread + 1) * runs->floats_per_thread - floats_per_piece(cache);
}

static void attend_run(const void *job, int64_t item, int thread) {
    const Runs *runs = job;
    const Attention *attention = runs->attention;
    const Cache *cache = &attention->plan->cache;
    Run run = runs->runs[item];
    float *scratch = runs->scratch + thread * runs->floats_per_thread;
    QueryTile tiles[TILES_PER_RUN];
    int num_tiles = ceil_div(run.num_queries, TILE_ROWS);
    for (int i = 0, num_taken = 0; i < num_tiles; i++) {
        int num_rows = ceil_div(run.num_queries - num_taken, num_tiles - i);
        start_tile(&tiles[i], attention, run.kv_head, run.first_query + num_taken, num_rows,
                   scratch + i * floats_per_tile(cache->head_dim));
        num_taken += num_rows;
    }
    History history = find_history(attention, run);
    History next = find_history(attention, runs->runs[min(item + 1, runs->num_runs - 1)]);
    for (int64_t start = first_span(&history); start < history.end; start += SPAN) {
        Upcoming values = blocks_from(&history, start, true);
        Upcoming keys = start + SPAN < history.end ? blocks_from(&history, start + SPAN, false)
                                                   : blocks_from(&next, 0, false);
        _Alignas(64) SpanScores scores[TILES_PER_RUN];
        if (cache->is_latent)
            score_latent_span(cache->dtype, &history, &values, tiles, num_tiles, start, scores,
                              find_piece(runs, thread));
        for (int i = 0; i < num_tiles; i++) {
            if (!cache->is_latent)
                score_span(cache->dtype, &history, &values, &tiles[i], start, scores[0]);
            mix_span(cache->dtype, &history, &keys, &tiles[i], start, scores[cache->is_latent * i]);
        }
    }
    for (int i = 0; i < num_tiles; i++) finish_tile(&tiles[i], &history);
}

// With two jobs, each run is one tile.
static History start_run(const Runs *runs, int64_t index, int thread, QueryTile *tile) {
    Run run = runs->runs[index];
    start_tile(tile, runs->attention, run.kv_head, run.first_query, run.num_queries,
               runs->scratch + thread * runs->floats_per_thread);
    return find_history(runs->attention, run);
}

static void score_one_span(const void *job, int64_t item, int thread) {
    const Runs *runs = job;
    QueryTile tile;
    History history = start_run(runs, item / runs->spans_per_run, thread, &tile);
    int64_t start = first_span(&history) + item % runs->spans_per_run * SPAN;
    Upcoming keys = blocks_from(&history, start + SPAN / 4, false);
    const Cache *cache = &runs->attention->plan->cache;
    if (cache->is_latent)
        score_latent_span(cache->dtype, &history, &keys, &tile, 1, start, runs->scores + item,
                          find_piece(runs, thread));
    else
        score_span(cache->dtype, &history, &keys, &tile, start, runs->scores[item]);
}

static void mix_one_slice(const void *job, int64_t item, int thread) {
    const Runs *runs = job;
    QueryTile tile;
    History history = start_run(runs, item / runs->num_slices, thread, &tile);
    history.first_element = item % runs->num_slices * SLICE_ELEMENTS;
    history.end_element = min(history.first_element + SLICE_ELEMENTS, history.head_dim);
    SpanScores *shared = runs->scores + item / runs->num_slices * runs->spans_per_run;
    for (int64_t start = first_span(&history); start < history.end; start += SPAN, shared++) {
        _Alignas(64) SpanScores scores;
        memcpy(scores, shared, tile.num_rows * sizeof scores[0]);
        Upcoming values = blocks_from(&history, start + SPAN / 4, true);
        mix_span(runs->attention->plan->cache.dtype, &history, &values, &tile, start, scores);
    }
    finish_tile(&tile, &history);
}

// Lists the runs, unless `runs` is NULL, and counts them.
static int64_t list_runs(const Attention *attention, int64_t queries_per_run, Run *runs) {
    const Plan *plan = attention->plan;
    int64_t count = 0, group = attention->num_heads / plan->cache.num_heads;
    for (int64_t i = 0; i < plan->num_sequences; i++) {
        int64_t first = plan->row_starts[i] * group, end = plan->row_starts[i + 1] * group;
        for (int64_t head = 0; head < plan->cache.num_heads; head++)
            for (int64_t query = first; query < end; query += queries_per_run, count++)
                if (runs) runs[count] = (Run){head, query, min(queries_per_run, end - query)};
    }
    return count;
}

// The most spans that a tile of queries can see.
static int64_t count_spans(const Attention *attention) {
    int64_t end = 0;
    for (int64_t row = 0; row < attention->plan->num_rows; row++)
        end = max(end, attention->plan->rows[row].position + 1);
    return min(ceil_div(end, SPAN), ceil_div(min(attention->window, end) + TILE_ROWS, SPAN) + 1);
}

static bool attend(Pool *pool, const Attention *attention) {
    const Cache *cache = &attention->plan->cache;
    int64_t num_threads = pool_size(pool), queries_per_run = TILES_PER_RUN * TILE_ROWS;
    int64_t enough = num_threads > 1 ? RUNS_PER_THREAD * num_threads : 0;
    Runs runs = {attention, .floats_per_thread = TILES_PER_RUN * floats_per_tile(cache->head_dim)};
    runs.floats_per_thread += floats_per_piece(cache);
    while ((runs.num_runs = list_runs(attention, queries_per_run, NULL)) < enough &&
           queries_per_run > TILE_ROWS)
        queries_per_run /= 2;
    if (runs.num_runs < enough && runs.num_runs != num_threads && count_spans(attention) > 1)
        runs.spans_per_run = count_spans(attention);
    int64_t num_floats = num_threads * runs.floats_per_thread;
    int64_t num_spans = runs.num_runs * runs.spans_per_run;
    runs.scratch = pool_scratch(pool, FOR_JOB,
                                num_floats * sizeof(float) + num_spans * sizeof(SpanScores) +
                                    runs.num_runs * sizeof(Run));
    if (!runs.scratch) return false;
    runs.scores = (SpanScores *)(runs.scratch + num_floats);
    runs.runs = (Run *)(runs.scores + num_spans);
    list_runs(attention, queries_per_run, (Run *)runs.runs);
    write_kv(pool, attention);
    if (num_spans) {
        runs.num_slices = ceil_div(cache->head_dim, SLICE_ELEMENTS);
        pool_run(pool, score_one_span, &runs, num_spans);
        pool_run(pool, mix_one_slice, &runs, runs.num_runs * runs.num_slices);
    } else {
        pool_run(pool, attend_run, &runs, runs.num_runs);
    }
    return true;
}
