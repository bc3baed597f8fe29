// The kernels for any processor, in whatever the compiler makes of its own vectors.

#include "ops.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Packed bfloat16 weights assume a little-endian processor."
#endif

#define SIGNED_CODES 1
#define LANES 4
#define TILE_ROWS 4

#include "vector.h"

INLINE vec mul_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE bool any(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE uvec load_halves(const void *from) {
    uint16_t __attribute__((vector_size(2 * LANES))) halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uvec);
}

INLINE vec load_bfloat16(const void *from) { return (vec)(load_halves(from) << 16); }

INLINE vec load_float16(const void *from) {
    uvec bits = load_halves(from);
    ivec size = (ivec)(bits & 0x7FFF);
    ivec normal = (size << 13) + ((127 - 15) << 23);
    normal |= (size >= 0x7C00) & 0x7F800000;  // Infinity and NaN keep the largest exponent.
    vec subnormal = __builtin_convertvector(size, vec) * 0x1p-24f;
    return (vec)((uvec)choose(size < 0x400, subnormal, (vec)normal) | (bits & 0x8000) << 16);
}

INLINE ivec load_int8(const void *from) {
    const int8_t *bytes = from;
    return (ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE ivec look_up(const uint8_t table[16], ivec indices) {
    for (uint8_t *byte = (uint8_t *)&indices; byte < (uint8_t *)(&indices + 1); byte++)
        *byte = table[*byte];
    return indices;
}

INLINE ivec dot(ivec sums, ivec codes, ivec x) {
    for (int shift = 0; shift < 32; shift += 8)
        sums += ((ivec)((uvec)codes << shift) >> 24) * ((ivec)((uvec)x << shift) >> 24);
    return sums;
}

#include "kernels.h"

const Ops generic_ops = OPS("generic");
