// Attention over chosen entries of a cache, and the indexer's choice of them.
//
// All heads read the same entries, so each lane of a vector is one head. A row is computed from its
// own entries alone, in the order of their ids.

#pragma once

enum { TILE_ENTRIES = 8 };

INLINE int64_t padded(int64_t count) { return ceil_div(count, LANES) * LANES; }

// Converts one entry to floats. It reads and writes whole vectors.
INLINE void load_entry(const Entries *e, int64_t row, int64_t id, float *to) {
    const int32_t *table = e->tables + e->sequences[row] * e->table_width;
    const char *from = e->memory + table[id / e->per_block] * e->block_bytes +
                       id % e->per_block * e->entry_bytes;
    for (int64_t d = 0; d < e->width; d += LANES)
        store(to + d, load_as(e->dtype, from + d * size_of(e->dtype)));
}

// Element d of the heads from `first` on becomes vector d. Lanes beyond the last head are zero.
static void transpose_heads(const Queries *q, int64_t row, int64_t first, float *to) {
    const float *heads = q->heads + (row * q->num_heads + first) * q->width;
    for (int64_t d = 0; d < q->width; d++)
        for (int lane = 0; lane < LANES; lane++)
            to[d * LANES + lane] = first + lane < q->num_heads ? heads[lane * q->width + d] : 0;
}

INLINE void score_entries(const float *heads, const float *tile, int64_t width, vec *scores) {
    UNROLLED for (int j = 0; j < TILE_ENTRIES; j++) scores[j] = splat(0);
    for (int64_t d = 0; d < width; d++) {
        vec element = load(heads + d * LANES);
        UNROLLED for (int j = 0; j < TILE_ENTRIES; j++)
            scores[j] = mul_add(splat(tile[j * padded(width) + d]), element, scores[j]);
    }
}

typedef struct {
    const void *job;
    float *scratch;
    int64_t floats_per_thread;
} SparseWork;

static bool run_sparse(Pool *pool, Task task, const void *job, int64_t count, int64_t num_floats) {
    SparseWork work = {job, NULL, padded(num_floats)};
    work.scratch = pool_scratch(pool, FOR_JOB, work.floats_per_thread * pool_size(pool) * 4);
    if (work.scratch) pool_run(pool, task, &work, count);
    return work.scratch != NULL;
}

// Writes the ids of the `top_k` largest keys in rising order. Among equals, lower ids win.
static void keep_largest(const uint32_t *keys, int32_t count, int32_t top_k, int32_t *ids) {
    uint32_t least = 0;  // becomes the smallest key that is kept, bit by bit
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
        int32_t num_reaching = 0;
        for (int32_t i = 0; i < count; i++) num_reaching += keys[i] >= (least | bit);
        if (num_reaching >= top_k) least |= bit;
    }
    int32_t num_ties = top_k;
    for (int32_t i = 0; i < count; i++) num_ties -= keys[i] > least;
    for (int32_t i = 0; i < count; i++)
        if (keys[i] > least || (keys[i] == least && num_ties-- > 0)) *ids++ = i;
}

static void choose_for_row(const void *job, int64_t row, int thread) {
    const SparseWork *work = job;
    const Indexing *x = work->job;
    const Queries *q = &x->queries;
    int32_t count = x->counts[row], *ids = x->ids + row * x->top_k;
    if (count <= x->top_k) {
        for (int32_t i = 0; i < x->top_k; i++) ids[i] = i < count ? i : -1;
        return;
    }
    float *tile = work->scratch + thread * work->floats_per_thread;
    float *heads = tile + TILE_ENTRIES * padded(q->width);
    uint32_t *keys = (uint32_t *)(heads + padded(q->num_heads) * q->width);
    for (int64_t h = 0; h < q->num_heads; h += LANES)
        transpose_heads(q, row, h, heads + h * q->width);
    for (int32_t first = 0; first < count; first += TILE_ENTRIES) {
        for (int j = 0; j < TILE_ENTRIES; j++)
            load_entry(&x->keys, row, min(first + j, count - 1), tile + j * padded(q->width));
        vec scores[TILE_ENTRIES], totals[TILE_ENTRIES] = {0};
        for (int64_t h = 0; h < q->num_heads; h += LANES) {
            vec weights = load_up_to(x->weights + row * q->num_heads + h, q->num_heads - h, 0);
            score_entries(heads + h * q->width, tile, q->width, scores);
            UNROLLED for (int j = 0; j < TILE_ENTRIES; j++)
                totals[j] = mul_add(choose(scores[j] > 0.0f, scores[j], splat(0)), weights, totals[j]);
        }
        for (int j = 0; j < TILE_ENTRIES; j++) {  // The keys are ordered as the floats are.
            uint32_t bits = ((uvec)splat(sum_lanes(totals[j]) + 0.0f))[0];
            keys[first + j] = bits >> 31 ? ~bits : bits | 1u << 31;
        }
    }
    keep_largest(keys, count, x->top_k, ids);
}

static bool choose_entries(Pool *pool, const Indexing *x) {
    const Queries *q = &x->queries;
    int64_t longest = 0;
    for (int64_t row = 0; row < q->num_rows; row++) longest = max(longest, x->counts[row]);
    int64_t num_floats = TILE_ENTRIES * (padded(q->width) + 1) + padded(q->num_heads) * q->width;
    return run_sparse(pool, choose_for_row, x, q->num_rows, num_floats + longest);
}

// A softmax that takes one tile at a time, for the heads of one vector.
typedef struct {
    vec peak, total;
    float *tile, *heads, *sums;
} Softmax;

static void attend_to_tile(const SparseAttention *a, Softmax *s, int count) {
    int64_t width = a->queries.width;
    vec weights[TILE_ENTRIES], peak = s->peak;
    memset(s->tile + count * padded(width), 0, (TILE_ENTRIES - count) * padded(width) * 4);
    score_entries(s->heads, s->tile, width, weights);
    UNROLLED for (int j = 0; j < TILE_ENTRIES; j++) {
        weights[j] = j < count ? weights[j] * a->scale : splat(-INFINITY);
        peak = larger(peak, weights[j]);
    }
    vec decay = exp_negative(s->peak - peak);
    s->peak = peak, s->total *= decay;
    UNROLLED for (int j = 0; j < TILE_ENTRIES; j++)
        s->total += weights[j] = exp_negative(weights[j] - peak);
    for (int64_t d = 0; d < width; d++) {
        vec sum = load(s->sums + d * LANES) * decay;
        UNROLLED for (int j = 0; j < TILE_ENTRIES; j++)
            sum = mul_add(splat(s->tile[j * padded(width) + d]), weights[j], sum);
        store(s->sums + d * LANES, sum);
    }
}

static void attend_for_heads(const void *job, int64_t item, int thread) {
    const SparseWork *work = job;
    const SparseAttention *a = work->job;
    const Queries *q = &a->queries;
    int64_t per_row = ceil_div(q->num_heads, LANES), row = item / per_row, width = q->width;
    int64_t first = item % per_row * LANES, num_heads = min(LANES, q->num_heads - first);
    Softmax s = {splat(-INFINITY), splat(0), work->scratch + thread * work->floats_per_thread};
    s.heads = s.tile + TILE_ENTRIES * padded(width), s.sums = s.heads + LANES * width;
    if (a->sinks) s.peak = load_up_to(a->sinks + first, num_heads, 0), s.total = splat(1);
    transpose_heads(q, row, first, s.heads);
    memset(s.sums, 0, LANES * width * 4);
    int count = 0;
    for (const Chosen *c = a->sources; c < a->sources + a->num_sources; c++) {
        for (const int32_t *id = c->ids + row * c->count; id < c->ids + (row + 1) * c->count; id++) {
            if (*id >= 0) load_entry(&c->entries, row, *id, s.tile + count++ * padded(width));
            if (count == TILE_ENTRIES) attend_to_tile(a, &s, count), count = 0;
        }
    }
    if (count) attend_to_tile(a, &s, count);
    float *out = a->out + (row * q->num_heads + first) * width;
    for (int64_t d = 0; d < width; d++) {
        vec mean = load(s.sums + d * LANES) / s.total;
        for (int lane = 0; lane < num_heads; lane++) out[lane * width + d] = mean[lane];
    }
}

static bool attend_chosen(Pool *pool, const SparseAttention *a) {
    const Queries *q = &a->queries;
    return run_sparse(pool, attend_for_heads, a, q->num_rows * ceil_div(q->num_heads, LANES),
                      TILE_ENTRIES * padded(q->width) + 2 * LANES * q->width);
}
