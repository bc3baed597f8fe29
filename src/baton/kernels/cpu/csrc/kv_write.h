// The first half of attention: norm and rotate queries and keys, and write K and V to the cache.

#pragma once

enum { WRITE_ROWS_PER_ITEM = 4 };

// The bytes of K in a page, which V follows.
INLINE int64_t half_page_bytes(const Cache *cache) {
    return cache->is_latent ? 0 : cache->block_size * cache->head_dim * size_of(cache->dtype);
}

INLINE char *find_page(const Cache *cache, int64_t layer, int64_t block, int64_t head) {
    int64_t page = layer * cache->num_heads + head;
    return cache->pages + block * cache->block_bytes + page * cache->block_size * slot_bytes(cache);
}

INLINE float *find_head(const Attention *attention, int64_t row, int64_t head) {
    const Cache *cache = &attention->plan->cache;
    return attention->qkv + (row * heads_per_row(attention) + head) * cache->head_dim;
}

static void rotate(float *restrict head, int64_t head_dim, Norm norm,
                   const float *restrict rotation, int64_t half) {
    if (norm.weight) normalize(head, head, head_dim, norm);
    for (int64_t i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = a * cosine - b * sine;
        head[half + i] = b * cosine + a * sine;
    }
}

// Writes a head's elements `stride` elements apart, and in INT8 their scale.
INLINE void write_head(const Cache *cache, char *to, int64_t stride, const float *head,
                       float *scale) {
    if (cache->dtype == INT8) {
        int8_t codes[cache->head_dim];
        *scale = round_to_int8(head, cache->head_dim, codes);
        for (int64_t i = 0; i < cache->head_dim; i++) to[i * stride] = codes[i];
        return;
    }
    if (cache->dtype == FLOAT32) {
        for (int64_t i = 0; i < cache->head_dim; i++) ((float *)to)[i * stride] = head[i];
        return;
    }
    for (int64_t i = 0; i < cache->head_dim; i += LANES) {
        int64_t count = min(LANES, cache->head_dim - i);
        vec x = load_up_to(head + i, count, 0);
        uvec bits = cache->dtype == FLOAT16 ? to_float16(x) : to_bfloat16(x);
        for (int lane = 0; lane < count; lane++) ((uint16_t *)to)[(i + lane) * stride] = bits[lane];
    }
}

static void write_row(const Attention *attention, int64_t row) {
    const Plan *plan = attention->plan;
    const Cache *cache = &plan->cache;
    int64_t head_dim = cache->head_dim, size = size_of(cache->dtype);
    int64_t position = plan->rows[row].position, slot = position % cache->block_size;
    int64_t block = plan->rows[row].blocks[position / cache->block_size];
    int64_t num_pairs = attention->num_pairs;
    const float *rotation = attention->rotations + row * 2 * num_pairs;
    for (int64_t head = 0; head < attention->num_heads; head++)
        rotate(find_head(attention, row, head), head_dim, attention->q_norm, rotation, num_pairs);
    for (int64_t head = 0; head < cache->num_heads && !attention->only_reads; head++) {
        float *key = find_head(attention, row, attention->num_heads + head);
        const float *value = cache->is_latent ? key : key + cache->num_heads * head_dim;
        char *page = find_page(cache, attention->layer, block, head);
        rotate(key, head_dim, attention->k_norm, rotation, num_pairs);
        float *scale = (float *)(page + 2 * half_page_bytes(cache)) + slot;
        if (!cache->is_latent) write_head(cache, page + slot * size, cache->block_size, key, scale);
        write_head(cache, page + half_page_bytes(cache) + slot * head_dim * size, 1, value,
                   scale + cache->block_size);
    }
}

static void write_rows(const void *job, int64_t item, int thread) {
    const Attention *attention = job;
    int64_t end = min((item + 1) * WRITE_ROWS_PER_ITEM, attention->plan->num_rows);
    for (int64_t row = item * WRITE_ROWS_PER_ITEM; row < end; row++) write_row(attention, row);
}

static void write_kv(Pool *pool, const Attention *attention) {
    pool_run(pool, write_rows, attention, ceil_div(attention->plan->num_rows, WRITE_ROWS_PER_ITEM));
}
