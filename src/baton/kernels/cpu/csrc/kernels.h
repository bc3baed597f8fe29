// All the kernels, in the order in which they build on each other. Each isa_*.c compiles them once,
// after defining LANES, TILE_ROWS and the primitives that vector.h declares.

#pragma once

#include "maths.h"
#include "codes.h"
#include "panels.h"
#include "rowwise.h"
#include "dense.h"
#include "quantized.h"
#include "linear.h"
#include "routing.h"
#include "experts.h"
#include "kv_write.h"
#include "attention_tiles.h"
#include "softmax.h"
#include "latent.h"
#include "attention.h"
#include "sparse.h"
#include "states.h"
#include "convolution.h"
#include "scan.h"
#include "sample.h"

#define OPS(name)                                                                                  \
    {name,  LANES,       pack,   embed,  run_normalization, run_linears, run_gating,               \
     route, mix_experts, attend, sample, run_sigmoid,       convolve,    scan,                     \
     choose_entries, attend_chosen}
