// Elementary functions and rounding, lane by lane, and the RMS norm.

#pragma once

// e^x for x <= 0, within 3e-7. It is exactly 0 below -87, and NaN stays NaN.
INLINE vec exp_negative(vec x) {
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold; the 127
    // is the exponent's bias. ln 2 is split so that n times its first part is exact.
    const float rounder = 0x1.8p23f + 127;
    vec shifted = mul_add(x, splat(1.44269504f), splat(rounder));
    vec n = shifted - rounder;
    vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    vec series = mul_add(r, splat(1.0f / 720), splat(1.0f / 120));
    series = mul_add(series, r, splat(1.0f / 24));
    series = mul_add(series, r, splat(1.0f / 6));
    series = mul_add(series, r, splat(0.5f));
    series = mul_add(series, r, splat(1.0f));
    series = mul_add(series, r, splat(1.0f));
    return choose(x < -87.0f, splat(0), series * (vec)((uvec)shifted << 23));
}

// ln x for positive normal x.
INLINE vec log_positive(vec x) {
    // x = 2^n m with m between sqrt(1/2) and sqrt(2), and ln m = 2 artanh((m - 1) / (m + 1)).
    ivec n = ((ivec)x - 0x3F3504F3) >> 23;
    vec m = (vec)((uvec)x - ((uvec)n << 23));
    vec s = (m - 1.0f) / (m + 1.0f), square = s * s;
    vec series = mul_add(square, splat(2.0f / 9), splat(2.0f / 7));
    series = mul_add(series, square, splat(2.0f / 5));
    series = mul_add(series, square, splat(2.0f / 3));
    series = mul_add(series, square, splat(2.0f));
    return mul_add(__builtin_convertvector(n, vec), splat(0.693147181f), series * s);
}

// x * sigmoid(z)
INLINE vec times_sigmoid(vec x, vec z) {
    vec decay = exp_negative(-magnitude(z));
    return choose(z < 0.0f, x * decay, x) / (1.0f + decay);
}

INLINE vec activate(Activation a, vec gate, vec up) {
    gate = choose(gate > a.limit, splat(a.limit), gate);
    up = choose(up > a.limit, splat(a.limit), choose(up < -a.limit, splat(-a.limit), up));
    return times_sigmoid(gate, gate * (a.alpha + a.beta * gate * gate)) * (up + a.offset);
}

// The bits of the nearest float16, ties to even. Too large a value saturates: one infinity in the
// cache would turn every later token of the sequence into NaN.
INLINE uvec to_float16(vec x) {
    vec size = magnitude(x);
    size = choose(size > 65504.0f, splat(65504.0f), size);
    uvec bits = (uvec)size;
    uvec normal = (bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
    // Next to 0.5, float32's spacing is that of float16's subnormals.
    uvec subnormal = (uvec)(size + 0.5f) - (uvec)splat(0.5f);
    uvec half = (uvec)choose(size < 0x1p-14f, (vec)subnormal, (vec)normal);
    uvec is_nan = (uvec)(x != x);
    return (half & ~is_nan) | (is_nan & 0x7E00) | (((uvec)x >> 16) & 0x8000);
}

INLINE uvec to_bfloat16(vec x) {
    uvec bits = (uvec)x, is_nan = (uvec)(x != x);
    uvec rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (rounded & ~is_nan) | (is_nan & 0x7FC0);
}

// Rounds to codes from -127 to 127, and returns their scale. It is NaN or infinite if any of x is.
// The loops are plain, and compare and round as integers, so that the compiler vectorizes them.
INLINE float round_to_int8(const float *restrict x, int64_t count, int8_t *restrict codes) {
    typedef union {
        float value;
        int32_t bits;
    } Float;
    int32_t largest = 0;
    ROLLED for (int64_t i = 0; i < count; i++) {
        int32_t size = (Float){x[i]}.bits & 0x7FFFFFFF;
        largest = size > largest ? size : largest;
    }
    float peak = (Float){.bits = largest}.value, inverse = peak > 0x1p-100f ? 127 / peak : 0;
    // Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold.
    ROLLED for (int64_t i = 0; i < count; i++) codes[i] = (Float){x[i] * inverse + 0x1.8p23f}.bits;
    return peak * (1.0f / 127);
}

INLINE float sum_squares(const float *x, int64_t width) {
    vec squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        vec part = load_up_to(x + i, width - i, 0);
        squares = mul_add(part, part, squares);
    }
    return sum_lanes(squares);
}

// `out` may be `x`.
static void normalize(float *out, const float *x, int64_t width, Norm norm) {
    float scale = 1.0f / sqrtf(sum_squares(x, width) / (float)width + norm.eps);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale * norm.weight[i];
}
