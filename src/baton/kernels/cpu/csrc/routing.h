// Chooses each row's experts and their weights, as Routing in options.py describes.

#pragma once

typedef struct {
    const Routing *routing;
    float *scratch;  // For each thread: the scores, the merits and the groups' merits of a row.
} Choices;

static void score_experts(const Routing *r, const float *logits, float *scores) {
    int64_t count = r->num_experts;
    if (r->scoring == SQRT_SOFTPLUS) {
        for (int64_t e = 0; e < count; e++)
            scores[e] = sqrt(fmax(logits[e], 0) + log1p(exp(-fabs(logits[e]))));
        return;
    }
    float peak = -INFINITY;
    for (int64_t e = 0; e < count; e++) peak = logits[e] > peak ? logits[e] : peak;
    vec totals = {0};
    for (int64_t e = 0; e < count; e += LANES) {
        vec x = load_up_to(logits + e, count - e, -INFINITY);
        vec y = r->scoring == SIGMOID ? times_sigmoid(splat(1), x) : exp_negative(x - peak);
        store_up_to(scores + e, count - e, y);
        totals += y;
    }
    float total = r->scoring == SIGMOID ? 1 : sum_lanes(totals);
    for (int64_t e = 0; e < count; e++) scores[e] /= total;
}

// The index of the first largest value. It is a valid index even if all values are NaN.
INLINE int64_t find_best(const float *values, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
    return best;
}

static void drop_weak_groups(const Routing *r, float *merits, float *of_groups) {
    int64_t size = r->num_experts / r->num_groups;
    for (int64_t g = 0; g < r->num_groups; g++) {
        float first = -INFINITY, second = -INFINITY;
        for (const float *m = merits + g * size; m < merits + (g + 1) * size; m++) {
            second = *m > first ? first : *m > second ? *m : second;
            first = *m > first ? *m : first;
        }
        of_groups[g] = first + second;
    }
    for (int64_t g = 0; g < r->num_groups; g++) {
        int64_t num_better = 0;
        for (int64_t h = 0; h < r->num_groups; h++)
            num_better += h < g ? of_groups[h] >= of_groups[g] : of_groups[h] > of_groups[g];
        if (num_better >= r->top_groups)
            for (int64_t e = g * size; e < (g + 1) * size; e++) merits[e] = -INFINITY;
    }
}

static void route_rows(const void *job, int64_t item, int thread) {
    const Choices *choices = job;
    const Routing *r = choices->routing;
    int64_t count = r->num_experts, end = min((item + 1) * ROWS_PER_ITEM, r->num_rows);
    float *scores = choices->scratch + 3 * count * thread, *merits = scores + count;
    for (int64_t row = item * ROWS_PER_ITEM; row < end; row++) {
        score_experts(r, r->logits + row * count, scores);
        for (int64_t e = 0; e < count; e++) merits[e] = scores[e] + (r->bias ? r->bias[e] : 0);
        if (r->top_groups < r->num_groups) drop_weak_groups(r, merits, merits + count);
        float *weights = r->weights + row * r->top_k, total = 0;
        for (int64_t k = 0; k < r->top_k; k++) {
            int64_t best = r->ids[row * r->top_k + k] = find_best(merits, count);
            merits[best] = -INFINITY;
            total += weights[k] = scores[best];
        }
        total = !r->renormalize ? 1 : total < 1e-20f ? 1e-20f : total;
        for (int64_t k = 0; k < r->top_k; k++) weights[k] = weights[k] / total * r->scale;
    }
}

static bool route(Pool *pool, const Routing *r) {
    size_t num_bytes = 3 * r->num_experts * pool_size(pool) * sizeof(float);
    Choices choices = {r, pool_scratch(pool, FOR_JOB, num_bytes)};
    if (!choices.scratch) return false;
    pool_run(pool, route_rows, &choices, ceil_div(r->num_rows, ROWS_PER_ITEM));
    return true;
}
