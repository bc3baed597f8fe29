// The kernels for x86-64 with AVX-512F and AVX-512BW.

#include "ops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "target.h"

#if HAS_DOT
BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c,avx512vnni")
#define SIGNED_CODES 0
#else
BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")
#define SIGNED_CODES 1
#define NARROW_SUMS 1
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

INLINE ivec load_int8(const void *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE ivec look_up(const uint8_t table[16], ivec indices) {
    __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (ivec)_mm512_shuffle_epi8(tables, (__m512i)indices);
}

#if HAS_DOT
INLINE ivec dot(ivec sums, ivec codes, ivec x) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
}
#else
INLINE ivec dot_in_halves(ivec halves, ivec codes, ivec x) {
    return at_once(
        (ivec)_mm512_add_epi16((__m512i)halves, _mm512_maddubs_epi16((__m512i)codes, (__m512i)x)));
}

INLINE ivec join_halves(ivec halves) {
    return (ivec)_mm512_madd_epi16((__m512i)halves, _mm512_set1_epi16(1));
}

// Two products fit in 16 bits only if the codes are at most 128, so their signs move over to x.
INLINE ivec dot(ivec sums, ivec codes, ivec x) {
    __mmask64 is_negative = _mm512_movepi8_mask((__m512i)codes);
    __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, is_negative, (__m512i){0}, (__m512i)x);
    ivec halves = (ivec)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), flipped);
    return at_once(sums + join_halves(halves));
}
#endif

#include "kernels.h"

#if HAS_DOT
const Ops avx512vnni_ops = OPS("avx512vnni");
#else
const Ops avx512_ops = OPS("avx512");
#endif

END_TARGET
#endif
