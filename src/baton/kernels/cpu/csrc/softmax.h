// Takes a tile of queries through one span of positions, with a running softmax.
//
// A query (one head of one row) takes the positions that it sees in order, span by span, and always
// from the cache. Spans and lanes are tied to absolute positions, so its result does not depend on
// the chunk it came in, on the queries that share its tile, or on where blocks begin.

#pragma once

typedef struct {
    int64_t first, end;  // the positions that it sees
    float peak;          // its largest score so far
    float total;         // the sum of exp(score - peak)
    float soft_cap;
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
    float cap = query->soft_cap;
    if (cap)  // tanh(z) equals 2 * sigmoid(2z) - 1.
        for (int i = low; i <= high; i += LANES)
            store(scores + i, times_sigmoid(splat(2 * cap), load(scores + i) * (2 / cap)) - cap);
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

// Scores the positions of the span at `start` that any query of the tile sees.
static void score_span(DType dtype, const History *history, const Upcoming *upcoming,
                       const QueryTile *tile, int64_t start, float scores[][SCORES_WIDTH]) {
    int64_t first = max(tile->rows[0].first, start);
    int64_t end = min(tile->rows[tile->num_rows - 1].end, start + SPAN);
    if (first < end)
        score(dtype, tile->num_rows, history, upcoming, tile->queries, first, end, scores);
}

// Adds the span's values to what the tile has so far. This overwrites the scores.
static void mix_span(DType dtype, const History *history, const Upcoming *upcoming, QueryTile *tile,
                     int64_t start, float scores[][SCORES_WIDTH]) {
    int last = tile->num_rows - 1;
    int64_t first[TILE_ROWS] = {0}, end[TILE_ROWS] = {0}, width = mixed_width(history->head_dim);
    for (int r = 0; r <= last; r++) {
        first[r] = max(tile->rows[r].first, start);
        end[r] = min(tile->rows[r].end, start + SPAN);
    }
    if (first[0] >= end[last]) return;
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
            .soft_cap = attention->soft_cap,
            .out = attention->out + (row * attention->num_heads + head) * head_dim,
        };
        const float *query = find_head(attention, row, head);
        for (int64_t d = 0; d < head_dim; d++) tile->queries[d * TILE_ROWS + r] = query[d] * scale;
    }
}

static void finish_tile(const QueryTile *tile, const History *history) {
    for (int r = 0; r < tile->num_rows; r++) {
        const float *mixed = tile->mixed + r * mixed_width(history->head_dim);
        float *out = tile->rows[r].out, total = tile->rows[r].total;
        for (int64_t d = history->first_element; d < history->end_element; d++)
            out[d] = mixed[d] / total;
    }
}
