// The kernels for x86-64 with AVX2, FMA and F16C.

#include "ops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "target.h"

#if HAS_DOT
BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#define SIGNED_CODES 0
#else
BEGIN_TARGET("avx2,fma,f16c")
#define SIGNED_CODES 1
#define NARROW_SUMS 1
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

INLINE ivec load_int8(const void *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE ivec look_up(const uint8_t table[16], ivec indices) {
    __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (ivec)_mm256_shuffle_epi8(tables, (__m256i)indices);
}

#if HAS_DOT
INLINE ivec dot(ivec sums, ivec codes, ivec x) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
}
#else
INLINE ivec dot_in_halves(ivec halves, ivec codes, ivec x) {
    return at_once(
        (ivec)_mm256_add_epi16((__m256i)halves, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x)));
}

INLINE ivec join_halves(ivec halves) {
    return (ivec)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
}

// Two products fit in 16 bits only if the codes are at most 128, so their signs move over to x.
INLINE ivec dot(ivec sums, ivec codes, ivec x) {
    __m256i flipped = _mm256_sign_epi8((__m256i)x, (__m256i)codes);
    ivec halves = (ivec)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), flipped);
    return at_once(sums + join_halves(halves));
}
#endif

#include "kernels.h"

#if HAS_DOT
const Ops avx2vnni_ops = OPS("avx2vnni");
#else
const Ops avx2_ops = OPS("avx2");
#endif

END_TARGET
#endif
