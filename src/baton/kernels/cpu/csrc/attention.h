// Paged attention with a running softmax.
//
// A query (one head of one row) takes the positions that it sees in order, span by span, and always
// from the cache. Spans and lanes are tied to absolute positions, so its result does not depend on
// the chunk it came in, on the queries that share its tile, or on where blocks begin.

#pragma once

enum { TILES_PER_RUN = 8, QUERIES_PER_RUN = TILES_PER_RUN * TILE_ROWS };

// An item of work: queries of one sequence and KV head, which pass over each span together while it
// is in the processor's cache. They are numbered by row, then by head within the group.
typedef struct {
    int64_t kv_head, first_query, num_queries;
} Run;

typedef struct {
    const Attention *attention;
    const Run *runs;
    int64_t num_runs;
    float *scratch;
    int64_t floats_per_thread;
} Runs;

typedef struct {
    int64_t first, end;  // the positions that it sees
    float peak;          // its largest score so far
    float total;         // the sum of exp(score - peak)
    float *out;
} Query;

typedef struct {
    int num_rows;
    Query rows[TILE_ROWS];  // in order of position
    float *queries;         // [head_dim][TILE_ROWS]
    float *mixed;           // [TILE_ROWS][mixed_width]: the sum of exp(score - peak) * V
} QueryTile;

// Turns a query's scores from `first` to `end` into weights, and rescales what it has so far.
static void online_softmax(Query *query, float *scores, int first, int end, float *mixed,
                           int64_t width) {
    int low = first / LANES * LANES, high = (end - 1) / LANES * LANES;
    vec unseen = splat(-INFINITY);
    store(scores + low, choose(lane_indices() + low < first, unseen, load(scores + low)));
    store(scores + high, choose(lane_indices() + high >= end, unseen, load(scores + high)));
    // From both ends at once, because each comparison waits for the one before.
    vec peaks[2] = {splat(query->peak), splat(query->peak)};
    for (int i = low, j = high; i <= j; i += LANES, j -= LANES) {
        peaks[0] = larger(peaks[0], load(scores + i));
        peaks[1] = larger(peaks[1], load(scores + j));
    }
    float peak = max_lane(larger(peaks[0], peaks[1]));
    vec totals = {0};
    for (int i = low; i <= high; i += LANES) {
        vec weights = exp_negative(load(scores + i) - peak);
        store(scores + i, weights);
        totals += weights;
    }
    if (peak != query->peak) {
        float shrink = exp_negative(splat(query->peak - peak))[0];
        for (int64_t d = 0; d < width; d += LANES) store(mixed + d, load(mixed + d) * shrink);
        query->total *= shrink;
        query->peak = peak;
    }
    query->total += sum_lanes(totals);
}

static void attend_span(DType dtype, const History *history, const Upcoming *upcoming,
                        QueryTile *tile, int64_t start) {
    int last = tile->num_rows - 1;
    int64_t first[TILE_ROWS] = {0}, end[TILE_ROWS] = {0}, width = mixed_width(history->head_dim);
    for (int r = 0; r <= last; r++) {
        first[r] = max(tile->rows[r].first, start);
        end[r] = min(tile->rows[r].end, start + SPAN);
    }
    if (first[0] >= end[last]) return;
    _Alignas(64) float scores[TILE_ROWS][SCORES_WIDTH];
    score(dtype, tile->num_rows, history, tile->queries, first[0], end[last], scores);
    for (int r = 0; r <= last; r++)
        if (first[r] < end[r])
            online_softmax(&tile->rows[r], scores[r], first[r] - start, end[r] - start,
                           tile->mixed + r * width, width);
    // Only positions that all rows see are mixed for all at once. A weight of zero would not hide
    // the others, because V may hold an infinity.
    int64_t shared_first = first[last], shared_end = max(end[0], shared_first);
    for (int r = 0; r < last; r++)
        mix(dtype, 1, history, upcoming, scores + r, first[r], min(shared_first, end[r]),
            tile->mixed + r * width);
    mix(dtype, tile->num_rows, history, upcoming, scores, shared_first, shared_end, tile->mixed);
    for (int r = 1; r <= last; r++)
        mix(dtype, 1, history, upcoming, scores + r, shared_end, end[r], tile->mixed + r * width);
}

INLINE int64_t floats_per_tile(int64_t head_dim) { return 2 * TILE_ROWS * mixed_width(head_dim); }

static void start_tile(QueryTile *tile, const Attention *attention, int64_t kv_head,
                       int64_t first_query, int num_rows, float *scratch) {
    const Plan *plan = attention->plan;
    int64_t head_dim = plan->cache.head_dim, group = attention->num_heads / plan->cache.num_heads;
    float scale = attention->scale;
    tile->num_rows = num_rows;
    tile->queries = scratch;
    tile->mixed = scratch + TILE_ROWS * mixed_width(head_dim);
    memset(tile->mixed, 0, num_rows * mixed_width(head_dim) * sizeof(float));
    for (int r = 0; r < num_rows; r++) {
        int64_t row = (first_query + r) / group, head = kv_head * group + (first_query + r) % group;
        int64_t end = plan->rows[row].position + 1;
        tile->rows[r] = (Query){
            .first = max(0, end - attention->window),
            .end = end,
            // A sink is a score that was seen before all others, with a value of zero.
            .peak = attention->sinks ? attention->sinks[head] : -INFINITY,
            .total = attention->sinks ? 1 : 0,
            .out = attention->out + (row * attention->num_heads + head) * head_dim,
        };
        const float *query = find_head(attention, row, head);
        for (int64_t d = 0; d < head_dim; d++) tile->queries[d * TILE_ROWS + r] = query[d] * scale;
    }
}

static void finish_tile(const QueryTile *tile, int64_t head_dim) {
    for (int r = 0; r < tile->num_rows; r++) {
        const float *mixed = tile->mixed + r * mixed_width(head_dim);
        float *out = tile->rows[r].out, total = tile->rows[r].total;
        for (int64_t d = 0; d < head_dim; d++) out[d] = mixed[d] / total;
    }
}

static History find_history(const Attention *attention, Run run) {
    const Cache *cache = &attention->plan->cache;
    int64_t group = attention->num_heads / cache->num_heads;
    const Row *first = &attention->plan->rows[run.first_query / group];
    const Row *last = &attention->plan->rows[(run.first_query + run.num_queries - 1) / group];
    return (History){
        .pages = find_page(cache, attention->layer, 0, run.kv_head),
        .blocks = last->blocks,
        .block_bytes = cache->num_heads * 2 * half_page_bytes(cache),
        .half_page_bytes = half_page_bytes(cache),
        .block_size = cache->block_size,
        .head_dim = cache->head_dim,
        .first = max(0, first->position + 1 - attention->window),
        .end = last->position + 1,
    };
}

INLINE Upcoming blocks_from(const History *history, int64_t position) {
    return (Upcoming){history, seek(history, position).index,
                      seek(history, history->end - 1).index};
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
    for (int64_t start = history.first / SPAN * SPAN; start < history.end; start += SPAN) {
        Upcoming upcoming = start + SPAN < history.end ? blocks_from(&history, start + SPAN)
                                                       : blocks_from(&next, next.first);
        for (int i = 0; i < num_tiles; i++)
            attend_span(cache->dtype, &history, &upcoming, &tiles[i], start);
    }
    for (int i = 0; i < num_tiles; i++) finish_tile(&tiles[i], cache->head_dim);
}

static bool attend(Pool *pool, const Attention *attention) {
    const Plan *plan = attention->plan;
    int64_t num_kv_heads = plan->cache.num_heads, group = attention->num_heads / num_kv_heads;
    int64_t floats_per_thread = TILES_PER_RUN * floats_per_tile(plan->cache.head_dim);
    int64_t num_floats = pool_size(pool) * floats_per_thread;
    int64_t max_runs =
        num_kv_heads * (plan->num_sequences + plan->num_rows * group / QUERIES_PER_RUN);
    float *scratch = pool_scratch(pool, num_floats * sizeof(float) + max_runs * sizeof(Run));
    if (!scratch) return false;
    Run *runs = (Run *)(scratch + num_floats);
    int64_t num_runs = 0;
    for (int64_t i = 0; i < plan->num_sequences; i++) {
        int64_t first = plan->row_starts[i] * group, end = plan->row_starts[i + 1] * group;
        for (int64_t head = 0; head < num_kv_heads; head++)
            for (int64_t query = first; query < end; query += QUERIES_PER_RUN)
                runs[num_runs++] = (Run){head, query, min(QUERIES_PER_RUN, end - query)};
    }
    write_kv(pool, attention);
    pool_run(pool, attend_run, &(Runs){attention, runs, num_runs, scratch, floats_per_thread},
             num_runs);
    return true;
}
