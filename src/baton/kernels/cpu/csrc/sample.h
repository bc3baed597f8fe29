// Sampling by the Gumbel-max trick, as `Kernels.sample` defines it. One thread takes a row.
//
// The code works with a token's depth, which is how far its logit lies below the largest, divided
// by the temperature. A depth is never negative, so its bits sort as its value does.

#pragma once

typedef struct {
    const SamplingParams *params;
    float *scratch;  // [threads][2][padded_size]
    int64_t padded_size;
} Sampling;

// The largest logit, or NaN if there is one.
static float find_peak(const float *logits, int64_t size) {
    vec peaks = splat(-INFINITY);
    ivec is_nan = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        vec x = load_up_to(logits + i, size - i, -INFINITY);
        peaks = larger(peaks, x);
        is_nan |= x != x;
    }
    return any(is_nan) ? NAN : max_lane(peaks);
}

static int64_t find_first(const float *values, int64_t size, float wanted) {
    int64_t i = 0;
    while (i + LANES < size && !any(load(values + i) == wanted)) i += LANES;
    while (i + 1 < size && values[i] != wanted) i++;
    return i;
}

// The greatest depth such that the tokens above it weigh less than `budget`; without `weights`,
// each weighs 1. A radix select: each pass settles some of the answer's bits with a histogram.
static float find_cut(const float *depths, const float *weights, int64_t size, double budget) {
    enum { DIGIT_BITS = 11, NUM_DIGITS = 1 << DIGIT_BITS };
    uint32_t cut = 0, settled = 0;
    double above = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double histogram[NUM_DIGITS] = {0};
        for (int64_t i = 0; i < size; i += LANES) {
            uvec bits = (uvec)load(depths + i), digits = (bits >> shift) % NUM_DIGITS;
            vec counted = weights ? load(weights + i) : splat(1);
            counted = choose((bits & settled) == cut, counted, splat(0));
            if (!any(counted > 0.0f)) continue;
            for (int lane = 0; lane < LANES; lane++) histogram[digits[lane]] += counted[lane];
        }
        uint32_t chosen = 0;
        double passed = above;
        for (uint32_t digit = 0; digit < NUM_DIGITS && passed < budget; digit++) {
            if (histogram[digit] > 0) chosen = digit, above = passed;
            passed += histogram[digit];
        }
        cut |= chosen << shift;
        settled = UINT32_MAX << shift;
    }
    float depth;
    memcpy(&depth, &cut, sizeof depth);
    return depth;
}

// Sets the weights to exp(z), or to 0 below the cut, and returns their sum.
static double weigh(float *weights, const float *depths, int64_t size, float cut) {
    double lane_totals[LANES] = {0}, total = 0;
    for (int64_t i = 0; i < size; i += LANES) {
        vec depth = load(depths + i);
        store(weights + i, choose(depth <= cut, exp_negative(-depth), splat(0)));
        for (int lane = 0; lane < LANES; lane++) lane_totals[lane] += weights[i + lane];
    }
    for (int lane = 0; lane < LANES; lane++) total += lane_totals[lane];
    return total;
}

// MurmurHash3's 32-bit finalizer.
INLINE uvec scramble(uvec x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6B;
    x = (x ^ (x >> 13)) * 0xC2B2AE35;
    return x ^ (x >> 16);
}

INLINE vec gumbel_noise(uvec tokens, const uint32_t key[2]) {
    uvec bits = scramble(scramble(tokens ^ key[0]) + key[1]);
    vec uniform = (__builtin_convertvector(bits, vec) + 0.5f) * 0x1p-32f;
    uniform = choose(uniform < 1.0f, uniform, splat(1 - 0x1p-24f));
    // -log1p(-uniform): the first term puts back what rounding `rest` lost.
    vec rest = 1.0f - uniform;
    return -log_positive((uniform - (1.0f - rest)) / rest - log_positive(rest));
}

static int64_t find_winner(const float *depths, int64_t size, float cut, const uint32_t key[2]) {
    const float max_noise = 23;  // -ln(2^-33), rounded up
    float best = -INFINITY;
    int64_t winner = 0;
    for (int64_t i = 0; i < size; i += LANES) {
        vec depth = load(depths + i);
        ivec contends = (depth <= cut) & (max_noise - depth > best);
        if (!any(contends)) continue;
        vec noise = gumbel_noise((uvec)lane_indices() + (uint32_t)i, key);
        vec noisy = choose(contends, noise - depth, splat(-INFINITY));
        if (!any(noisy > best)) continue;
        for (int lane = 0; lane < LANES; lane++)
            if (noisy[lane] > best) best = noisy[lane], winner = i + lane;
    }
    return winner;
}

static int64_t draw(const SamplingParams *params, int64_t row, float *depths, int64_t padded_size) {
    int64_t size = params->vocab_size;
    const float *logits = params->logits + row * size;
    float peak = find_peak(logits, size), temperature = params->temperature[row];
    if (!isfinite(peak)) return -1;
    if (temperature == 0) return find_first(logits, size, peak);
    for (int64_t i = 0; i < size; i += LANES) {
        vec gap = peak - load_up_to(logits + i, size - i, -INFINITY);
        store(depths + i, magnitude(gap / temperature));
    }
    float cut = INFINITY;
    if (params->top_k[row] < size) cut = find_cut(depths, NULL, padded_size, params->top_k[row]);
    if (params->top_p[row] < 1) {
        float *weights = depths + padded_size;
        double total = weigh(weights, depths, padded_size, cut);
        cut = find_cut(depths, weights, padded_size, params->top_p[row] * total);
    }
    return find_winner(depths, padded_size, cut, params->keys + 2 * row);
}

static void sample_row(const void *job, int64_t row, int thread) {
    const Sampling *sampling = job;
    float *scratch = sampling->scratch + thread * 2 * sampling->padded_size;
    sampling->params->tokens[row] = draw(sampling->params, row, scratch, sampling->padded_size);
}

static bool sample(Pool *pool, const SamplingParams *params) {
    int64_t padded_size = ceil_div(params->vocab_size, LANES) * LANES;
    float *scratch = pool_scratch(pool, FOR_JOB, pool_size(pool) * 2 * padded_size * sizeof(float));
    if (!scratch) return false;
    pool_run(pool, sample_row, &(Sampling){params, scratch, padded_size}, params->num_rows);
    return true;
}
