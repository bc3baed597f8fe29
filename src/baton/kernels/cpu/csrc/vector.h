// Vectors of LANES elements. Their operators come from the compiler; each isa_*.c supplies the few
// primitives that have no operator, then includes the kernels.

#pragma once

#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));  // also masks: all ones or zero
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec mul_add(vec a, vec b, vec c);  // a * b + c
INLINE vec larger(vec a, vec b);          // either one if there is a NaN
INLINE bool any(ivec mask);
INLINE vec load_float16(const void *from);
INLINE vec load_bfloat16(const void *from);

INLINE vec splat(float x) { return x - (vec){0}; }  // Unlike x + 0, x - 0 is x even for -0.

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7FFFFFFF); }

INLINE ivec lane_indices(void) {
    ivec indices = {0};
    for (int i = 0; i < LANES; i++) indices[i] = i;
    return indices;
}

INLINE vec load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vec x) { memcpy(to, &x, sizeof x); }

// The ends of arrays go through the same vector code as the rest, so they round the same way.
INLINE vec load_up_to(const float *from, int64_t count, float padding) {
    if (count >= LANES) return load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : padding;
    return load(lanes);
}

INLINE void store_up_to(float *to, int64_t count, vec x) {
    if (count >= LANES)
        store(to, x);
    else
        for (int i = 0; i < count; i++) to[i] = x[i];
}

INLINE vec load_as(DType dtype, const void *from) {
    return dtype == FLOAT16   ? load_float16(from)
           : dtype == FLOAT32 ? load(from)
                              : load_bfloat16(from);
}

INLINE float sum_lanes(vec x) {
    float sum = x[0];
    for (int i = 1; i < LANES; i++) sum += x[i];
    return sum;
}

INLINE float max_lane(vec x) {
    float peak = x[0];
    for (int i = 1; i < LANES; i++) peak = x[i] > peak ? x[i] : peak;
    return peak;
}

// Into the second-level cache. Any address will do: a prefetch cannot fault.
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

// Calls function(dtype, num_rows, ...) with both as constants, so that an inlined tile keeps its
// sums in registers and has no branch. num_rows is 1 to TILE_ROWS, which is at most 8.
#define SPECIALIZE(function, dtype, num_rows, ...)                                                 \
    switch (dtype) {                                                                               \
    case BFLOAT16: SPECIALIZE_ROWS(function, BFLOAT16, num_rows, __VA_ARGS__) break;               \
    case FLOAT16: SPECIALIZE_ROWS(function, FLOAT16, num_rows, __VA_ARGS__) break;                 \
    case FLOAT32: SPECIALIZE_ROWS(function, FLOAT32, num_rows, __VA_ARGS__) break;                 \
    }
#define SPECIALIZE_ROWS(function, dtype, num_rows, ...)                                            \
    switch (num_rows) {                                                                            \
        ROWS_CASE(function, dtype, 1, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 2, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 3, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 4, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 5, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 6, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 7, __VA_ARGS__)                                                 \
        ROWS_CASE(function, dtype, 8, __VA_ARGS__)                                                 \
    }
#define ROWS_CASE(function, dtype, n, ...)                                                         \
    case n:                                                                                        \
        if (n <= TILE_ROWS) function(dtype, n, __VA_ARGS__);                                       \
        break;

// Given a count, Clang unrolls before it inlines, and then leaves the sums in memory.
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 1")
#endif
