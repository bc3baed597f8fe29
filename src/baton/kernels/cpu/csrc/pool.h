// The threads of one back end, and their scratch memory.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Pool Pool;

// Does one item of a job. `thread` is below pool_size(), for indexing scratch memory.
typedef void (*Task)(const void *job, int64_t item, int thread);

// `num_threads` counts the caller of pool_run. Returns NULL and sets errno on failure.
Pool *pool_new(int num_threads);
void pool_free(Pool *pool);
int pool_size(const Pool *pool);

// A pool serves one caller at a time: hold its lock around the functions that follow.
void pool_lock(Pool *pool);
void pool_unlock(Pool *pool);

enum { POOL_UNIT_WEIGHT = 256 };

// From now on, divide the pool's cores with the other workers that have the file `fd`. Returns
// false and sets errno on failure.
bool pool_share(Pool *pool, int fd, int num_workers, int own);

// Sets the weight of the pool's claim to shared cores, and sets `pool_withheld_s` back to 0.
void pool_begin_step(Pool *pool, int weight);

// The time lost to other workers, in seconds of all the pool's cores.
double pool_withheld_s(const Pool *pool);

// Does items 0 to num_items - 1, fewer than 2^32. A thread mostly gets consecutive ones, in order.
void pool_run(Pool *pool, Task task, const void *job, int64_t num_items);

// Memory that a later job will probably read: equal streams, of which each thread gets its share.
typedef struct {
    const char *start;
    int64_t stream_bytes, num_streams;
} Forecast;

// Until the next forecast, idle threads prefetch the start of their shares. It need not stay valid.
void pool_forecast(Pool *pool, Forecast forecast);

// A job may hold scratch memory while it runs matrix products, which need their own.
typedef enum { FOR_JOB, FOR_BANDS, NUM_SCRATCH_USES } ScratchUse;

// Memory aligned to a cache line and valid until the next call for that use; NULL if there is none.
void *pool_scratch(Pool *pool, ScratchUse use, size_t num_bytes);
