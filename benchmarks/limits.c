// Measures what all cores of an x86-64 machine with AVX-512 VNNI can do at most.
//
//     cc -O2 -march=native -fopenmp benchmarks/limits.c -o limits && ./limits

#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { CHAINS = 12, ROUNDS = 20000000, TRIES = 7 };
static const long BYTES = 2L << 30;
static char *memory;

#define KEEP(value) __asm__ volatile("" : "+v"(value))
#define UNROLLED _Pragma("GCC unroll 16")

// Each of these returns the bytes or the multiply-adds that one thread has done.
static double read_memory(void) {
    long share = BYTES / omp_get_num_threads() / 64 * 64;
    const char *own = memory + omp_get_thread_num() * share;
    __m512i sum = {0};
    for (long at = 0; at < share; at += 64) {
        __builtin_prefetch(own + at + 4096, 0, 2);
        sum += _mm512_load_si512(own + at);
    }
    KEEP(sum);
    return share;
}

static double multiply_floats(void) {
    __m512 sums[CHAINS] = {0}, x = _mm512_set1_ps(0.5f);
    for (long round = 0; round < ROUNDS; round++) UNROLLED for (int i = 0; i < CHAINS; i++) {
        sums[i] = _mm512_fmadd_ps(x, x, sums[i]);
        KEEP(sums[i]);
    }
    return 16.0 * CHAINS * ROUNDS;
}

static double multiply_bytes(void) {
    __m512i sums[CHAINS] = {0}, x = _mm512_set1_epi8(3);
    for (long round = 0; round < ROUNDS; round++) UNROLLED for (int i = 0; i < CHAINS; i++)
        __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(x));
    return 64.0 * CHAINS * ROUNDS;
}

static void measure(const char *unit, double (*work)(void)) {
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double total = 0, began = omp_get_wtime();
#pragma omp parallel reduction(+ : total)
        total += work();
        double rate = total / (omp_get_wtime() - began);
        best = rate > best ? rate : best;
    }
    printf("%.1f %s\n", best / 1e9, unit);
}

int main(void) {
    memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    measure("GB/s from memory", read_memory);
    measure("billion multiply-adds a second in float32", multiply_floats);
    measure("billion multiply-adds a second in int8", multiply_bytes);
}
