// What the binding asks of the kernels. The kernels trust every size and index in these records.

#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "pool.h"

// Dense weights have one of the first three, KV one of the first four, and scales any.
typedef enum { BFLOAT16, FLOAT16, FLOAT32, INT8, FLOAT8 } DType;

static inline int64_t size_of(DType dtype) { return dtype == FLOAT32 ? 4 : dtype >= INT8 ? 1 : 2; }
static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// These are the members of Coding in weight.py, which also explains scales, offsets and the order.
typedef enum { DENSE, UINT4, UINT5, UINT6, UINT8, E2M1, E4M3 } Coding;

static inline int bits_of(Coding coding) {
    return coding == UINT4 || coding == E2M1 ? 4 : coding == UINT5 ? 5 : coding == UINT6 ? 6 : 8;
}

typedef struct {
    DType dtype;
    int period;          // the groups that share a value; 0 if there is no such factor
    const char *values;  // [num_panels][periods][2 vectors]
} Factor;

// quantized_layout.py describes how the codes lie in a panel.
enum { SMALL_GROUP = 16, LARGE_GROUP = 32, NUM_FACTORS = 4 };
typedef struct {
    Coding coding;
    int zero, group_size, num_groups;
    Factor factors[NUM_FACTORS];  // The first two multiply to the scale, the others to the offset.
    const int32_t *order;         // NULL, or the input of each column; -1 for padding
} Quantization;

// A weight, cut into panels two vectors wide and padded with zeros. The two vectors are consecutive
// outputs or, if gated, the gate and the up projection of the same outputs.
//
// A panel's inputs are dealt in pairs, or in groups if it is quantized, to several streams. Most
// processors fetch from memory faster when they read in several distant places at once, and get the
// layout [STREAMS][num_panels][rounds][pair]. The others get [num_panels][rounds][STREAMS][pair].
// A pair is [2 inputs][2 vectors].
enum { STREAMS = 4, INPUTS_PER_ROUND = 2 * STREAMS };
typedef struct {
    DType dtype;  // of a dense matrix
    Quantization quantization;
    bool gated;
    int64_t num_outputs, num_inputs, num_panels;
    bool streams_apart;
    int64_t stream_bytes, panel_bytes, round_bytes;  // the strides of the layout
    char *panels;
    float *bias;  // [num_panels][2 vectors]
    Forecast next;  // the matrix that was packed after it, which a layer mostly uses next
} Matrix;

typedef struct {
    const float *weight;  // NULL for no norm
    float eps;
} Norm;

// `out` is the norm of `x`. If there is an addend, it is first added to `x` in place.
typedef struct {
    Norm norm;
    int64_t num_rows, width;
    float *x, *out;
    const float *addend;
} Normalization;

// The fields are those of Activation in options.py.
typedef struct {
    float alpha, beta, offset, limit;
} Activation;

typedef struct {
    const Matrix *matrix;
    const Activation *activation;  // Without one, a gated matrix gives [gate | up] for each row.
    int64_t num_rows;
    const float *x;          // [rows][num_inputs]
    const int32_t *sources;  // NULL, or the row of `x` that each of the num_rows reads
    float *out;              // [num_rows][out_width]; it may have other matrices' outputs too
    int64_t out_width;
} Linear;

enum { MAX_PARTS = 4 };  // The most matrices that one call multiplies with the same rows.

typedef struct {
    Activation activation;
    int64_t num_rows, width;
    const float *gate_up;  // [num_rows][2 * width]
    float *out;            // [num_rows][width]
} Gating;

// The options are those of Routing in options.py.
typedef enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS } Scoring;
typedef struct {
    int64_t num_rows, num_experts, top_k, num_groups, top_groups;
    Scoring scoring;
    bool renormalize;
    float scale;
    const float *logits;  // [num_rows][num_experts]
    const float *bias;    // NULL, or [num_experts]
    int32_t *ids;         // [num_rows][top_k]
    float *weights;       // [num_rows][top_k]
} Routing;

typedef struct {
    Matrix gate_up, down;
} Expert;

typedef struct {
    const Expert *experts;
    Activation activation;
    int64_t num_experts, num_rows, top_k;
    const float *x;        // [num_rows][hidden size]
    const int32_t *ids;    // [num_rows][top_k]
    const float *weights;  // [num_rows][top_k]
    float *out;            // [num_rows][hidden size]
} Mixture;

// A block is [layers][heads] pages. A page is K as [head_dim][block_size], then V as
// [block_size][head_dim]. In INT8, a float scale for each key and then one for each value follow.
// A latent page has only V, which serves as K too.
// Vector loads may run CACHE_SLACK bytes past the last page.
enum { CACHE_SLACK = 64 };
typedef struct {
    DType dtype;
    int64_t num_layers, num_blocks, block_size, num_heads, head_dim;
    int64_t block_bytes;  // from one block to the next
    bool is_latent;
    char *pages;
} Cache;

// The bytes that one token takes in a page.
static inline int64_t slot_bytes(const Cache *cache) {
    int64_t head_bytes = cache->head_dim * size_of(cache->dtype) + (cache->dtype == INT8 ? 4 : 0);
    return cache->is_latent ? head_bytes : 2 * head_bytes;
}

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
} Plan;

typedef struct {
    const Plan *plan;
    int64_t layer, num_heads, window, num_pairs;
    float scale;
    float soft_cap;  // 0, or the scores become soft_cap * tanh(scores / soft_cap)
    Norm q_norm, k_norm;
    const float *sinks;      // NULL, or [num_heads]
    const float *rotations;  // [num_rows][2 * num_pairs]: the cosines, then the sines
    float *qkv;              // [num_rows][heads_per_row][head_dim]
    float *out;              // [num_rows][num_heads][head_dim]
    bool only_reads;         // An earlier layer has written K and V.
} Attention;

static inline int64_t heads_per_row(const Attention *attention) {
    const Cache *cache = &attention->plan->cache;
    return attention->num_heads + (cache->is_latent ? 1 : 2) * cache->num_heads;
}

// One layer's vectors in a paged cache, as Entries in steps.py.
typedef struct {
    DType dtype;
    int64_t width, per_block, entry_bytes, block_bytes, table_width;
    const char *memory;
    const int32_t *tables;     // [sequences][table_width]
    const int32_t *sequences;  // [num_rows]
} Entries;

typedef struct {
    int64_t num_rows, num_heads, width;
    const float *heads;  // [num_rows][num_heads][width]
} Queries;

typedef struct {
    Queries queries;
    Entries keys;
    int64_t top_k;
    const float *weights;   // [num_rows][num_heads]
    const int32_t *counts;  // [num_rows]
    int32_t *ids;           // [num_rows][top_k]
} Indexing;

typedef struct {
    Entries entries;
    int64_t count;
    const int32_t *ids;  // [num_rows][count]; a negative one stands for none
} Chosen;

enum { MAX_SOURCES = 2 };
typedef struct {
    Queries queries;
    float scale;
    int64_t num_sources;
    Chosen sources[MAX_SOURCES];
    const float *sinks;  // NULL, or [num_heads]
    float *out;          // as the queries
} SparseAttention;

// Where a step's sequences have their recurrent state. The fields are those of Batch in steps.py.
typedef struct {
    char *pool;
    int64_t block_bytes, offset;  // The kernel's part of the state begins at `offset`.
    int64_t num_sequences, num_saves, table_width;
    const int32_t *row_starts, *lengths;
    const int32_t *sources;  // [num_sequences][table_width]
    const int32_t *rows;     // [num_saves]
    const int32_t *targets;  // [num_saves][table_width]
} States;

// These two are explained in interface.py.
enum { MAX_TAPS = 16 };
typedef struct {
    States states;
    int64_t num_taps, num_channels, width;
    bool has_silu;
    const float *weight, *bias;
    const float *x;  // [num_rows][width]
    float *out;      // [num_rows][num_channels]
} Convolution;

typedef struct {
    States states;
    int64_t num_heads, num_key_heads, key_dim, value_dim, width;
    const float *rate, *step_bias, *skip;
    float least_step, most_step;
    Norm norm;  // Only the delta rule has one.
    const float *qkv;
    const float *x;  // [num_rows][width]
    float *out;      // [num_rows][num_heads][value_dim]
} Recurrence;

typedef struct {
    int64_t num_rows, vocab_size;
    const float *logits, *temperature, *top_p;
    const int32_t *top_k;
    const uint32_t *keys;
    int64_t *tokens;
} SamplingParams;

// The kernels for one instruction set. Those that return a bool fail only for lack of memory.
typedef struct {
    const char *name;
    int lanes;
    void (*pack)(Pool *, const Matrix *, const void *weight, const void *up, const float *bias);
    void (*embed)(Pool *, const Matrix *, const int32_t *tokens, int64_t num_rows, float *out);
    void (*normalize)(Pool *, const Normalization *);
    bool (*linear)(Pool *, const Linear *, int64_t count);
    void (*activate)(Pool *, const Gating *);
    bool (*route)(Pool *, const Routing *);
    bool (*mix_experts)(Pool *, const Mixture *);
    bool (*attend)(Pool *, const Attention *);
    bool (*sample)(Pool *, const SamplingParams *);
    void (*sigmoid)(Pool *, float *x, int64_t count);
    void (*convolve)(Pool *, const Convolution *);
    bool (*scan)(Pool *, const Recurrence *);
    bool (*choose_entries)(Pool *, const Indexing *);
    bool (*attend_chosen)(Pool *, const SparseAttention *);
} Ops;

extern const Ops avx512vnni_ops, avx512_ops, avx2vnni_ops, avx2_ops, neondot_ops, neon_ops,
    generic_ops;
