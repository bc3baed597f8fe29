// The kernels for 64-bit Arm.

#include "ops.h"

#if defined(__aarch64__)
#include <arm_neon.h>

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

#include "kernels.h"

const Ops neon_ops = OPS("neon");
#endif
