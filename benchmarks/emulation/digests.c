// Runs one instruction set's kernels on random data, and prints a digest of each kind of output.
// Two sets with the same number of lanes and fused multiply-adds must print the same lines.

#include <stdio.h>
#include <stdlib.h>

#include "ops.h"

enum { ROWS = 37, INPUTS = 160, OUTPUTS = 75, EXPERTS = 6, TOP_K = 2 };
enum { BLOCKS = 48, BLOCK_SIZE = 7, HEADS = 6, KV_HEADS = 2, HEAD_DIM = 36 };

static const Activation SILU = {1, 0, 0, INFINITY};
static Pool *pool;

static uint32_t draw(void) {
    static uint64_t state;
    return (state = state * 6364136223846793005u + 1442695040888963407u) >> 33;
}

static char *bytes(int64_t count, int mask) {
    char *memory = aligned_alloc(64, ceil_div(count + CACHE_SLACK, 64) * 64);
    for (int64_t i = 0; i < count; i++) memory[i] = draw() & mask;
    return memory;
}

static float *floats(int64_t count) {
    float *values = (float *)bytes(4 * count, 0);
    for (int64_t i = 0; i < count; i++) values[i] = (int)(draw() % 2001 - 1000) / 1024.0f;
    return values;
}

// In every dtype of float, these bytes are finite and small.
static char *numbers(int64_t count) { return bytes(count, 0xB7); }

static void print(const char *name, int variant, const float *values, int64_t count) {
    uint64_t digest = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i])) abort();  // NaNs would hide a difference.
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        digest = digest * 1099511628211u + bits;
    }
    printf("%s %d: %llx\n", name, variant, (unsigned long long)digest);
}

static Matrix random_matrix(Coding coding, int group, bool gated, int outputs, int inputs) {
    int64_t width = 2 * KERNELS.lanes, num_groups = ceil_div(inputs, coding ? group : 2);
    Matrix m = {BFLOAT16, .gated = gated, .num_outputs = outputs, .num_inputs = inputs};
    m.num_panels = ceil_div(outputs, gated ? width / 2 : width);
    m.stream_bytes = coding ? group * width * bits_of(coding) / 8 : 4 * width;
    m.round_bytes = STREAMS * m.stream_bytes;
    m.panel_bytes = ceil_div(num_groups, STREAMS) * m.round_bytes;
    m.panels = bytes(m.num_panels * m.panel_bytes, coding && coding != E4M3 ? 0xFF : 0xB7);
    m.bias = floats(m.num_panels * width);
    if (!coding) return m;
    int64_t count = 2 * m.num_panels * width * num_groups;
    Quantization *q = &m.quantization;
    *q = (Quantization){coding, coding < E2M1 ? 1 << (bits_of(coding) - 1) : 0, group, num_groups};
    q->factors[0] = (Factor){INT8, 1, bytes(count, 0xFF)};
    q->factors[1] = (Factor){FLOAT16, 2, numbers(count)};
    if (coding < E2M1) q->factors[2] = (Factor){FLOAT16, 1, numbers(count)};
    return m;
}

static void check_matrices(Coding coding, int group) {
    float *x = floats(ROWS * INPUTS), *out = floats(ROWS * INPUTS);
    Matrix m = random_matrix(coding, group, false, OUTPUTS, INPUTS);
    for (int rows = 1; rows <= ROWS; rows += 9) {
        KERNELS.linear(pool, &(Linear){&m, NULL, rows, x, NULL, out, OUTPUTS}, 1);
        print("linear", coding, out, rows * OUTPUTS);
    }
    KERNELS.embed(pool, &m, (int32_t[]){0, 74, 31}, 3, out);
    print("embed", coding, out, 3 * INPUTS);

    Expert experts[EXPERTS];
    for (int e = 0; e < EXPERTS; e++)
        experts[e] = (Expert){random_matrix(coding, group, true, OUTPUTS, INPUTS),
                              random_matrix(coding, group, false, INPUTS, OUTPUTS)};
    int32_t ids[ROWS * TOP_K];
    float weights[ROWS * TOP_K];
    KERNELS.route(pool, &(Routing){ROWS, EXPERTS, TOP_K, 2, 1, coding % 2, true, 1.5f,
                                   floats(ROWS * EXPERTS), floats(EXPERTS), ids, weights});
    KERNELS.mix_experts(pool,
                        &(Mixture){experts, SILU, EXPERTS, ROWS, TOP_K, x, ids, weights, out});
    print("experts", coding, out, ROWS * INPUTS);
}

// One long chunk, and then a lone token, which takes the path with two jobs.
static void check_attention(DType dtype, bool is_latent) {
    enum { LENGTH = 300, WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM };
    Cache cache = {dtype, 1, BLOCKS, BLOCK_SIZE, is_latent ? 1 : KV_HEADS, HEAD_DIM, 0, is_latent};
    cache.block_bytes = BLOCK_SIZE * cache.num_heads * slot_bytes(&cache);
    cache.pages = bytes(BLOCKS * cache.block_bytes, 0);
    int32_t table[BLOCKS];
    Row rows[LENGTH + 1];
    for (int i = 0; i < BLOCKS; i++) table[i] = i * 5 % BLOCKS;
    for (int i = 0; i <= LENGTH; i++) rows[i] = (Row){table, i};
    for (int first = 0, count = LENGTH; first <= LENGTH; first += count, count = 1) {
        Plan plan = {cache, count, 1, (int32_t[]){0, count}, rows + first};
        Norm norm = {floats(HEAD_DIM), 1e-6f};
        Attention job = {&plan, 0, HEADS, .window = 280, .num_pairs = 10, .scale = 0.3f};
        if (!is_latent) job.q_norm = job.k_norm = norm, job.sinks = floats(HEADS);
        job.rotations = floats(count * 20), job.qkv = floats(count * WIDTH);
        job.out = floats(count * WIDTH);
        KERNELS.attend(pool, &job);
        print(is_latent ? "latent" : "attention", dtype, job.out, count * HEADS * HEAD_DIM);
    }
}

// One sequence, whose state lies in two blocks and is saved after its last row.
static void check_recurrence(bool is_delta) {
    enum { KEY_DIM = 20, CHANNELS = 2 * KV_HEADS * KEY_DIM + HEADS * HEAD_DIM, TAPS = 4 };
    enum { WIDTH = CHANNELS + HEADS * (HEAD_DIM + 2), STATE = HEADS * KEY_DIM * HEAD_DIM };
    int32_t blocks[] = {1, 0}, starts[] = {0, ROWS}, length = ROWS + 1, last = ROWS - 1;
    States states = {(char *)floats(STATE), 2 * STATE, 0, 1, 1, 2, starts, &length, blocks, &last,
                     blocks};
    float *x = floats(ROWS * WIDTH), *qkv = floats(ROWS * CHANNELS), *out = floats(ROWS * WIDTH);
    KERNELS.convolve(pool, &(Convolution){states, TAPS, CHANNELS, WIDTH, true,
                                          floats(TAPS * CHANNELS), floats(CHANNELS), x, qkv});
    float rates[HEADS] = {0.1f, 0.2f, 0.5f, 1, 2, 4};
    Norm norm = {is_delta ? floats(HEAD_DIM) : NULL, 1e-6f};
    KERNELS.scan(pool, &(Recurrence){states, HEADS, KV_HEADS, KEY_DIM, HEAD_DIM, WIDTH, rates,
                                     floats(HEADS), is_delta ? NULL : floats(HEADS), 0, INFINITY,
                                     norm, qkv, x, out});
    print("recurrence", is_delta, out, ROWS * HEADS * HEAD_DIM);
}

int main(void) {
    pool = pool_new(3);
    for (Coding coding = DENSE; coding <= E4M3; coding++) {
        check_matrices(coding, SMALL_GROUP);
        if (coding != E4M3) check_matrices(coding, LARGE_GROUP);
    }
    for (DType dtype = BFLOAT16; dtype <= INT8; dtype++) check_attention(dtype, false);
    for (DType dtype = BFLOAT16; dtype < INT8; dtype++) check_attention(dtype, true);
    check_recurrence(true);
    check_recurrence(false);
}
