// The kernels for x86-64 with AVX-VNNI.

#include "target.h"

#if COMPILES_AVX_VNNI
#define HAS_DOT 1
#include "isa_avx2.c"
#endif
