// Reads a panel of a quantized matrix, one group of inputs at a time.

#pragma once

enum {
    QUAD = 4,  // A lane holds the codes of this many consecutive inputs, one in each byte.
    MAX_QUADS = LARGE_GROUP / QUAD,
    E2M1_ZERO = 12,
    PREFETCH_BYTES = 4096,
    FACTOR_PREFETCH_BYTES = 512,
};

// Twice the values of e2m1, which makes them integers, plus E2M1_ZERO.
static const uint8_t E2M1_INTEGERS[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9, 8, 6, 4, 0};

INLINE int64_t group_bytes(Coding coding, int group_size) {
    return group_size * 2 * LANES * bits_of(coding) / 8;
}

// What `unpack` gives for a weight of zero.
INLINE int unpacked_zero(const Quantization *q) {
    return q->coding == E2M1 ? E2M1_ZERO : q->zero - (q->coding == UINT8 && SIGNED_CODES ? 128 : 0);
}

// The integer codes of SMALL_GROUP inputs, as [quad][half of the panel].
INLINE void unpack(Coding coding, const char *from, ivec codes[][2]) {
    const int num_high_bits = bits_of(coding) - 4;
    UNROLLED for (int quad = 0; quad < SMALL_GROUP / QUAD; quad++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            uvec bytes;
            if (coding == UINT8) {
                bytes = (uvec)load(from + (2 * quad + half) * sizeof(vec));
                if (SIGNED_CODES) bytes ^= 0x80808080;
            } else {
                bytes = (uvec)load(from + quad * sizeof(vec)) >> 4 * half & 0x0F0F0F0F;
            }
            if (coding == UINT5 || coding == UINT6) {
                int place = (2 * quad + half) * num_high_bits, shift = place % 8 - 4;
                uvec high = (uvec)load(from + (4 + place / 8) * sizeof(vec));
                high = shift < 0 ? high << (-shift & 7) : high >> (shift & 7);
                bytes |= high & (coding == UINT5 ? 0x10101010 : 0x30303030);
            }
            codes[quad][half] = coding == E2M1 ? look_up(E2M1_INTEGERS, (ivec)bytes) : (ivec)bytes;
        }
    }
}

// The current value of each factor, for the two halves of a panel.
typedef struct {
    vec values[NUM_FACTORS][2];
    const char *next[NUM_FACTORS];
    int groups_left[NUM_FACTORS];
} Factors;

INLINE void start_factors(Factors *factors, const Quantization *q, int64_t panel) {
    UNROLLED for (int i = 0; i < NUM_FACTORS; i++) {
        const Factor *factor = &q->factors[i];
        factors->values[i][0] = factors->values[i][1] = splat(1);
        factors->groups_left[i] = factor->period ? 0 : q->num_groups;
        factors->next[i] = factor->values;
        if (factor->period)
            factors->next[i] += panel * ceil_div(q->num_groups, factor->period) * 2 * LANES *
                                size_of(factor->dtype);
    }
}

// Moves the first `count` factors on to the next group.
INLINE void advance_factors(Factors *factors, const Quantization *q, int count) {
    UNROLLED for (int i = 0; i < count; i++) {
        if (factors->groups_left[i]-- > 0) continue;
        DType dtype = q->factors[i].dtype;
        const char *from = factors->next[i];
        prefetch(from + FACTOR_PREFETCH_BYTES);
        factors->values[i][0] = load_as(dtype, from);
        factors->values[i][1] = load_as(dtype, from + LANES * size_of(dtype));
        factors->next[i] = from + 2 * LANES * size_of(dtype);
        factors->groups_left[i] = q->factors[i].period - 1;
    }
}

INLINE bool has_offsets(const Quantization *q) { return q->factors[2].period != 0; }

INLINE vec scale_of(const Factors *factors, Coding coding, int half) {
    vec scale = factors->values[0][half] * factors->values[1][half];
    return coding == E2M1 ? scale * 0.5f : scale;
}

INLINE vec offset_of(const Factors *factors, int half) {
    return factors->values[2][half] * factors->values[3][half];
}

// A pair of a dense matrix's inputs counts as a group.
INLINE char *find_group(const Matrix *m, int64_t panel, uint64_t group) {
    return m->panels + group % STREAMS * m->stream_bytes + panel * m->panel_bytes +
           group / STREAMS * m->round_bytes;
}

// How far ahead to prefetch, so that the streams together have PREFETCH_BYTES under way.
INLINE int64_t prefetch_lead(const Matrix *m) {
    return m->streams_apart ? PREFETCH_BYTES / STREAMS : PREFETCH_BYTES;
}

// The input that a column multiplies, or -1 if the column is padding.
INLINE int64_t input_of(const Matrix *m, int64_t column) {
    if (m->quantization.order) return m->quantization.order[column];
    return column < m->num_inputs ? column : -1;
}

// Writes the weights of one output.
static void dequantize_output(const Matrix *m, int64_t output, float *out) {
    const Quantization *q = &m->quantization;
    int64_t panel = output / (2 * LANES), half = output / LANES % 2, lane = output % LANES;
    int zero = unpacked_zero(q);
    Factors factors;
    start_factors(&factors, q, panel);
    for (int64_t group = 0, column = 0; group < q->num_groups; group++) {
        advance_factors(&factors, q, NUM_FACTORS);
        float scale = scale_of(&factors, q->coding, half)[lane];
        float offset = has_offsets(q) ? offset_of(&factors, half)[lane] : 0;
        const char *from = find_group(m, panel, group);
        ivec codes[MAX_QUADS][2];
        for (int i = 0; q->coding != E4M3 && i < q->group_size; i += SMALL_GROUP)
            unpack(q->coding, from + group_bytes(q->coding, i), codes + i / QUAD);
        for (int i = 0; i < q->group_size; i++, column++) {
            float value;
            if (q->coding == E4M3) {
                value = load_float8(from + (2 * i + half) * LANES)[lane];
            } else {
                uint8_t code = (uint32_t)codes[i / QUAD][half][lane] >> i % QUAD * 8;
                value = (SIGNED_CODES ? (int8_t)code : code) - zero;
            }
            if (input_of(m, column) >= 0) out[input_of(m, column)] = value * scale + offset;
        }
    }
}
