// What the binding asks of the kernels. The kernels trust every size and index in these records.

#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "pool.h"

typedef enum { BFLOAT16, FLOAT16, FLOAT32 } DType;

static inline int64_t size_of(DType dtype) { return dtype == FLOAT32 ? 4 : 2; }
static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A weight, cut into panels two vectors wide and padded with zeros. The two vectors are consecutive
// outputs or, if gated, the gate and the up projection of the same outputs.
//
// A panel's inputs are dealt in pairs to several streams, which lie far apart: a core fetches from
// memory much faster when it reads in several places at once. So the layout is
// [STREAMS][num_panels][rounds][2 inputs][2 vectors].
enum { STREAMS = 4, INPUTS_PER_ROUND = 2 * STREAMS };
typedef struct {
    DType dtype;
    bool gated;
    int64_t num_outputs, num_inputs, num_panels;
    int64_t strip_bytes;  // of one panel in one stream
    char *panels;
    float *bias;  // [num_panels][2 vectors]
} Matrix;

typedef struct {
    const float *weight;  // NULL for no norm
    float eps;
} Norm;

typedef struct {
    const Matrix *matrix;
    Norm norm;
    bool accumulate;  // Add to `out` instead of overwriting it.
    int64_t num_rows;
    const float *x;      // [num_rows][num_inputs]
    const float *extra;  // NULL, or [num_rows][gate | up] to add before a gated matrix's gate
    float *out;          // [num_rows][num_outputs]
} Linear;

// The memory is [layers][blocks][heads] pages. A page is K as [head_dim][block_size], then V as
// [block_size][head_dim]. Vector loads may run CACHE_SLACK bytes past the last page.
enum { CACHE_SLACK = 64 };
typedef struct {
    DType dtype;
    int64_t num_layers, num_blocks, block_size, num_heads, head_dim;
    char *pages;
} Cache;

// Where a row of the step belongs.
typedef struct {
    const int32_t *blocks;  // its sequence's block table
    int64_t position;
} Row;

typedef struct {
    Cache cache;
    int64_t num_rows, num_sequences;
    int32_t *row_starts;  // [num_sequences + 1]
    Row *rows;
    float *rotations;  // [num_rows][head_dim]: the cosines, then the sines
} Plan;

typedef struct {
    const Plan *plan;
    int64_t layer, num_heads, window;
    Norm q_norm, k_norm;
    float *qkv;  // [num_rows][num_heads + 2 * cache.num_heads][head_dim]
    float *out;  // [num_rows][num_heads][head_dim]
} Attention;

typedef struct {
    int64_t num_rows, vocab_size;
    const float *logits, *temperature, *top_p;
    const int32_t *top_k;
    const uint32_t *keys;
    int64_t *tokens;
} Draws;

// The kernels for one instruction set. Those that return a bool fail only for lack of memory.
typedef struct {
    const char *name;
    int lanes;
    void (*pack)(Pool *, const Matrix *, const void *weight, const void *up, const float *bias);
    void (*embed)(Pool *, const Matrix *, const int32_t *tokens, int64_t num_rows, float *out);
    bool (*linear)(Pool *, const Linear *);
    bool (*attend)(Pool *, const Attention *);
    bool (*sample)(Pool *, const Draws *);
} Ops;

extern const Ops avx512_ops, avx2_ops, neon_ops, generic_ops;
