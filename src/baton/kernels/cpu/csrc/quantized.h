// Multiplies rows of activations with a panel of a quantized matrix.
//
// Each row is rounded to 8 bits first, with one scale for each group of its inputs. A group's
// products are summed as integers, which is exact, and the groups' sums are scaled and added in
// order. So a row's result does not depend on the other rows, nor on how the integers are summed.
// Only e4m3 weights are no integers. They are widened, and multiply the rows as they are.
//
// A group's codes are unpacked once, and stay in registers while all rows of the band pass.

#pragma once

enum {
    MAX_QUANTIZED_ROWS = 64,  // in a band
    ROWS_AT_ONCE = 4,         // Their sums are enough to hide the latency of `dot`.
};

// One group of one row. A band is [group][row] of these.
typedef struct {
    float scale;
    float sum;      // of the rounded inputs; the offset multiplies it
    int32_t start;  // minus the weights' zero times the sum of the codes
    int8_t codes[];
} InputGroup;

INLINE int64_t input_group_bytes(Coding coding, int group_size) {
    return coding == E4M3 ? group_size * sizeof(float) : sizeof(InputGroup) + group_size;
}

INLINE int64_t quantized_row_bytes(const Quantization *q) {
    return q->num_groups * input_group_bytes(q->coding, q->group_size);
}

INLINE void quantize_group(int group_size, const float *x, int zero, InputGroup *group) {
    int32_t sum = 0;
    group->scale = round_to_int8(x, group_size, group->codes);
    ROLLED for (int i = 0; i < group_size; i++) sum += group->codes[i];
    group->sum = group->scale * sum;
    group->start = -zero * sum;
}

// Writes one row of a band, whose groups lie `stride` bytes apart.
static void quantize_row(const Matrix *m, const float *x, char *to, int64_t stride) {
    const Quantization *q = &m->quantization;
    int zero = unpacked_zero(q);
    for (int64_t group = 0; group < q->num_groups; group++, to += stride) {
        int64_t column = group * q->group_size;
        float gathered[LARGE_GROUP];
        const float *inputs = gathered;
        if (q->order || column + q->group_size > m->num_inputs)
            for (int i = 0; i < q->group_size; i++)
                gathered[i] = input_of(m, column + i) < 0 ? 0 : x[input_of(m, column + i)];
        else
            inputs = x + column;
        if (q->coding == E4M3)
            memcpy(to, inputs, SMALL_GROUP * sizeof(float));
        else if (q->group_size == LARGE_GROUP)
            quantize_group(LARGE_GROUP, inputs, zero, (InputGroup *)to);
        else
            quantize_group(SMALL_GROUP, inputs, zero, (InputGroup *)to);
    }
}

// A group of a panel, unpacked, for both halves of the panel.
typedef struct {
    ivec codes[MAX_QUADS][2];
    vec floats[SMALL_GROUP][2];  // in place of the codes, for e4m3
    vec scale[2], offset[2];
} WeightGroup;

INLINE ivec splat_quad(const int8_t *codes) {
    int32_t quad;
    memcpy(&quad, codes, sizeof quad);
    return quad + (ivec){0};
}

// Adds the products of one group with each of `num_rows` rows to `products`.
INLINE void dot_group(Coding coding, int group_size, int num_rows, const WeightGroup *weights,
                      const InputGroup *x[], ivec products[][2]) {
    const int num_quads = group_size / QUAD;
#if NARROW_SUMS
    if (coding != UINT8) {
        // A half grows by at most 2 * 127 * the largest code for each quad.
        const int run = coding == UINT4 ? num_quads : coding == UINT6 ? 2 : 4;
        UNROLLED for (int first = 0; first < num_quads; first += run) {
            ivec halves[ROWS_AT_ONCE][2] = {0};
            UNROLLED for (int i = first; i < first + run; i++)
                UNROLLED for (int r = 0; r < num_rows; r++)
                    UNROLLED for (int h = 0; h < 2; h++)
                        halves[r][h] = dot_in_halves(halves[r][h], weights->codes[i][h],
                                                     splat_quad(x[r]->codes + i * QUAD));
            UNROLLED for (int r = 0; r < num_rows; r++)
                UNROLLED for (int h = 0; h < 2; h++) products[r][h] += join_halves(halves[r][h]);
        }
        return;
    }
#endif
    UNROLLED for (int i = 0; i < num_quads; i++)
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int h = 0; h < 2; h++)
                products[r][h] =
                    dot(products[r][h], weights->codes[i][h], splat_quad(x[r]->codes + i * QUAD));
}

INLINE void add_integers(Coding coding, int group_size, bool with_offsets, int num_rows,
                         const WeightGroup *weights, const char *inputs, vec sums[][2]) {
    const InputGroup *x[ROWS_AT_ONCE];
    ivec products[ROWS_AT_ONCE][2];
    UNROLLED for (int r = 0; r < num_rows; r++) {
        x[r] = (const InputGroup *)(inputs + r * input_group_bytes(coding, group_size));
        products[r][0] = products[r][1] = x[r]->start + (ivec){0};
    }
    dot_group(coding, group_size, num_rows, weights, x, products);
    UNROLLED for (int r = 0; r < num_rows; r++) {
        UNROLLED for (int h = 0; h < 2; h++) {
            vec sum = sums[r][h];
            if (with_offsets) sum = mul_add(splat(x[r]->sum), weights->offset[h], sum);
            sums[r][h] = mul_add(to_floats(products[r][h]) * x[r]->scale, weights->scale[h], sum);
        }
    }
}

INLINE void add_floats(int num_rows, const WeightGroup *weights, const float *x, vec sums[][2]) {
    vec products[ROWS_AT_ONCE][2] = {0};
    UNROLLED for (int i = 0; i < SMALL_GROUP; i++)
        UNROLLED for (int r = 0; r < num_rows; r++)
            UNROLLED for (int h = 0; h < 2; h++)
                products[r][h] =
                    mul_add(splat(x[r * SMALL_GROUP + i]), weights->floats[i][h], products[r][h]);
    UNROLLED for (int r = 0; r < num_rows; r++)
        UNROLLED for (int h = 0; h < 2; h++)
            sums[r][h] = mul_add(products[r][h], weights->scale[h], sums[r][h]);
}

INLINE void add_rows(Coding coding, int group_size, bool with_offsets, int num_rows,
                     const WeightGroup *weights, const char *inputs, vec sums[][2]) {
    if (coding == E4M3)
        add_floats(num_rows, weights, (const float *)inputs, sums);
    else
        add_integers(coding, group_size, with_offsets, num_rows, weights, inputs, sums);
}

INLINE void multiply_groups(Coding coding, int group_size, bool with_offsets, const Matrix *m,
                            int64_t panel, const char *inputs, int64_t num_rows, vec sums[][2]) {
    const Quantization *q = &m->quantization;
    const int64_t num_bytes = group_bytes(coding, group_size), lead = prefetch_lead(m);
    const int64_t row_bytes = input_group_bytes(coding, group_size);
    Factors factors;
    start_factors(&factors, q, panel);
    for (int64_t r = 0; r < num_rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (int64_t group = 0; group < q->num_groups; group++) {
        const char *from = find_group(m, panel, group);
        UNROLLED for (int i = 0; i < num_bytes; i += 64) prefetch(from + lead + i);
        advance_factors(&factors, q, with_offsets ? NUM_FACTORS : 2);
        WeightGroup weights;
        UNROLLED for (int h = 0; h < 2; h++) {
            weights.scale[h] = scale_of(&factors, coding, h);
            weights.offset[h] = offset_of(&factors, h);
        }
        if (coding == E4M3) {
            UNROLLED for (int i = 0; i < SMALL_GROUP; i++)
                UNROLLED for (int h = 0; h < 2; h++)
                    weights.floats[i][h] = load_float8(from + (2 * i + h) * LANES);
        } else {
            UNROLLED for (int i = 0; i < group_size; i += SMALL_GROUP)
                unpack(coding, from + group_bytes(coding, i), weights.codes + i / QUAD);
        }
        int64_t r = 0;
        ROLLED for (; r + ROWS_AT_ONCE <= num_rows; r += ROWS_AT_ONCE)
            add_rows(coding, group_size, with_offsets, ROWS_AT_ONCE, &weights,
                     inputs + r * row_bytes, sums + r);
        ROLLED for (; r < num_rows; r++)
            add_rows(coding, group_size, with_offsets, 1, &weights, inputs + r * row_bytes,
                     sums + r);
        inputs += num_rows * row_bytes;
    }
}

// A lone stream's sums stay in registers, which leaves the core more time to fetch weights.
INLINE void multiply_lone_row(Coding coding, int group_size, bool with_offsets, const Matrix *m,
                              int64_t panel, const char *inputs, vec out[2]) {
    vec sums[1][2];
    multiply_groups(coding, group_size, with_offsets, m, panel, inputs, 1, sums);
    out[0] = sums[0][0], out[1] = sums[0][1];
}

// sums[r] = the panel times row r of a band that `quantize_row` wrote.
static __attribute__((noinline)) void multiply_quantized(const Matrix *m, int64_t panel,
                                                         const char *inputs, int64_t num_rows,
                                                         vec sums[][2]) {
    const Quantization *q = &m->quantization;
#define MULTIPLY(coding, group_size, with_offsets)                                                 \
    (num_rows == 1 && coding != E4M3                                                               \
         ? multiply_lone_row(coding, group_size, with_offsets, m, panel, inputs, sums[0])          \
         : multiply_groups(coding, group_size, with_offsets, m, panel, inputs, num_rows, sums))
#define BY_GROUP_SIZE(coding, with_offsets)                                                        \
    (q->group_size == LARGE_GROUP ? MULTIPLY(coding, LARGE_GROUP, with_offsets)                    \
                                  : MULTIPLY(coding, SMALL_GROUP, with_offsets))
#define BY_OFFSETS(coding) (has_offsets(q) ? BY_GROUP_SIZE(coding, 1) : BY_GROUP_SIZE(coding, 0))
    switch (q->coding) {
    case UINT4: BY_OFFSETS(UINT4); break;
    case UINT5: BY_OFFSETS(UINT5); break;
    case UINT6: BY_OFFSETS(UINT6); break;
    case UINT8: BY_OFFSETS(UINT8); break;
    case E2M1: BY_GROUP_SIZE(E2M1, 0); break;
    default: MULTIPLY(E4M3, SMALL_GROUP, 0); break;
    }
}
