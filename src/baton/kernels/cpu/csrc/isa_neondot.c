// The kernels for 64-bit Arm with its dot product extension.

#define HAS_DOT 1
#include "isa_neon.c"
