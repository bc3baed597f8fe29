// The kernels for x86-64 with AVX2, FMA and F16C.

#include "ops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define TILE_ROWS 6  // 12 sums, 2 weights, an activation and a mask fill the 16 registers.

#include "vector.h"

INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE bool any(ivec mask) { return _mm256_movemask_ps((vec)mask); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE vec load_bfloat16(const void *from) {
    return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

#include "kernels.h"

const Ops avx2_ops = OPS("avx2");

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
