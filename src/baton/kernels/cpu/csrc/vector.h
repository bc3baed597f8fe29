// Vectors of LANES elements. Their operators come from the compiler; each isa_*.c supplies the few
// primitives that have no operator, then includes the kernels. An instruction set with an optional
// dot product is compiled twice: a second file defines HAS_DOT and includes the first.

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
INLINE ivec load_int8(const void *from);

// These treat each lane as four bytes. `dot` adds their four products to the lane of `sums`. The
// bytes of `x` are signed, and those of `codes` are signed if SIGNED_CODES is 1.
INLINE ivec dot(ivec sums, ivec codes, ivec x);
INLINE ivec look_up(const uint8_t table[16], ivec indices);

#if NARROW_SUMS
// Without an instruction for `dot`, x86 is faster if it sums small codes in 16 bits for a while.
INLINE ivec dot_in_halves(ivec halves, ivec codes, ivec x);
INLINE ivec join_halves(ivec halves);

// GCC would put integer sums off until it has all their terms, and run out of registers for those.
INLINE ivec at_once(ivec sum) {
    __asm__ volatile("" : "+v"(sum));
    return sum;
}
#endif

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

INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

// e4m3. Read as if it were normal, a subnormal x comes out as (x + 2^-6) / 2, which is too large.
INLINE vec load_float8(const void *from) {
    uvec bits = (uvec)load_int8(from);
    vec minus_normal = (vec)(((bits & 0x7F) << 20) + ((127 - 7) << 23 | 0x80000000));
    vec minus_size = larger(minus_normal, mul_add(minus_normal, splat(2), splat(0x1p-6f)));
    return (vec)((uvec)minus_size ^ (~bits & 0x80000000));
}

INLINE vec load_as(DType dtype, const void *from) {
    return dtype == FLOAT16   ? load_float16(from)
           : dtype == FLOAT32 ? load(from)
           : dtype == INT8    ? to_floats(load_int8(from))
           : dtype == FLOAT8  ? load_float8(from)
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
    default: SPECIALIZE_ROWS(function, FLOAT32, num_rows, __VA_ARGS__) break;                      \
    }
#define SPECIALIZE_KV(function, dtype, num_rows, ...)                                              \
    if (dtype == INT8)                                                                             \
        SPECIALIZE_ROWS(function, INT8, num_rows, __VA_ARGS__)                                     \
    else                                                                                           \
        SPECIALIZE(function, dtype, num_rows, __VA_ARGS__)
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
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#endif
