// Compiles a stretch of a file for more instructions than the compiler's flags allow.

#pragma once

#define PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

// Older compilers lack these instructions, and then build the other kernels.
#define COMPILES_AVX_VNNI (__clang_major__ >= 12 || __GNUC__ >= 11)
