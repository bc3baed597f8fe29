// The kernels for x86-64 with AVX-512F.

#include "ops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

#define LANES 16
#define TILE_ROWS 8  // More rows would run out of general registers for their addresses.

#include "vector.h"

INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE bool any(ivec mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE vec load_bfloat16(const void *from) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

#include "kernels.h"

const Ops avx512_ops = OPS("avx512");

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
