// All the kernels, in the order in which they build on each other. Each isa_*.c compiles them once,
// after defining LANES, TILE_ROWS and the primitives that vector.h declares.

#pragma once

#include "maths.h"
#include "panels.h"
#include "linear.h"
#include "kv_write.h"
#include "attention_tiles.h"
#include "attention.h"
#include "sample.h"

#define OPS(name)                                                                                  \
    { name, LANES, pack, embed, run_linear, attend, sample }
