// The kernels for 64-bit Arm.

#include "ops.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#include "target.h"

#if HAS_DOT && defined(__clang__)
BEGIN_TARGET("dotprod")
#elif HAS_DOT
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define SIGNED_CODES 1
#define LANES 4
#define TILE_ROWS 8  // 16 sums keep four multiply-add units busy.

#include "vector.h"

INLINE vec mul_add(vec a, vec b, vec c) {
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vec larger(vec a, vec b) { return (vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE bool any(ivec mask) { return vmaxvq_u32((uint32x4_t)mask); }

INLINE vec load_float16(const void *from) {
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE vec load_bfloat16(const void *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }

INLINE ivec load_int8(const void *from) {
    int32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (ivec)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(bytes))));
}

INLINE ivec look_up(const uint8_t table[16], ivec indices) {
    return (ivec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE ivec dot(ivec sums, ivec codes, ivec x) {
#if HAS_DOT
    // Clang before version 16 declares vdotq_s32 only if the whole file is built for it.
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
#else
    int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (ivec)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

#include "kernels.h"

#if HAS_DOT
const Ops neondot_ops = OPS("neondot");
END_TARGET
#else
const Ops neon_ops = OPS("neon");
#endif
#endif
