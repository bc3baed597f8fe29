// The kernels for x86-64 with AVX-512 VNNI.

#define HAS_DOT 1
#include "isa_avx512.c"
