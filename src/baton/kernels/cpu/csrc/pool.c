// A job is dealt out in equal shares, so that each thread streams through its own stretch of
// memory. A thread that runs out of work steals from the back of another's share. So the
// caller waits for items in progress, and never for a thread that is asleep or has no core.
//
// A pool that shares its cores with other processes has a thread for every core, and uses as many
// as the board grants. The caller asks again between items, so a core changes hands in mid-job.

#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "board.h"

enum {
    LINE = 128,  // Keeps counters apart even where cache lines are fetched in pairs.
    PREFETCH_BYTES = 256 << 10,  // for each thread; it must fit into the second-level cache
    PREFETCH_STEP = 512,         // of each stream, between two looks for a job
    CLAIM_EVERY_NS = 50 * 1000,
    SPIN_NS = 10 * 1000,
    SLEEP_AFTER_NS = 200 * 1000,  // Longer than Python takes between two kernels of a step.
};

// A count that other threads can wait on.
typedef struct {
    _Alignas(LINE) _Atomic uint64_t value;
    _Atomic int num_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t raised;
} Counter;

typedef struct {
    _Alignas(LINE) _Atomic uint64_t share;  // Unclaimed items: first << 32 | end.
    Pool *pool;
    pthread_t id;
} Thread;

struct Pool {
    Counter jobs_posted;
    Counter items_done;  // Over all jobs.
    Counter raises;      // of num_active
    Task task;
    const void *job;
    Thread *threads;  // threads[0] is the calling thread.
    int num_threads;
    _Atomic int num_active;  // The threads from this one on sleep.
    _Atomic bool closing;
    _Alignas(LINE) const char *_Atomic next_start;  // These three are the forecast.
    _Atomic int64_t next_stream_bytes, next_num_streams;
    _Alignas(LINE) pthread_mutex_t caller;
    void *scratch[NUM_SCRATCH_USES];
    size_t scratch_bytes[NUM_SCRATCH_USES];
    Board board;
    int weight;
    int64_t claimed_ns, withheld_ns;  // `withheld_ns` is summed over the threads.
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void counter_init(Counter *counter) {
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->raised, NULL);
}

static void counter_destroy(Counter *counter) {
    pthread_mutex_destroy(&counter->mutex);
    pthread_cond_destroy(&counter->raised);
}

static void counter_add(Counter *counter, uint64_t amount) {
    counter->value += amount;
    if (counter->num_sleepers == 0) return;
    // A sleeper that missed the new value holds the mutex until it waits.
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_broadcast(&counter->raised);
}

static void counter_sleep(Counter *counter, uint64_t target) {
    pthread_mutex_lock(&counter->mutex);
    counter->num_sleepers++;
    while (counter->value < target) pthread_cond_wait(&counter->raised, &counter->mutex);
    counter->num_sleepers--;
    pthread_mutex_unlock(&counter->mutex);
}

// Spins, then offers its core to whoever wants it, then sleeps.
static void counter_await(Counter *counter, uint64_t target) {
    if (counter->value >= target) return;
    for (int64_t start = now_ns(), waited = 0; waited < SLEEP_AFTER_NS; waited = now_ns() - start) {
        if (waited < SPIN_NS)
            relax();
        else
            sched_yield();
        if (counter->value >= target) return;
    }
    counter_sleep(counter, target);
}

// For the caller: renews the pool's claim, and sleeps for as long as it is granted no core.
static void await_cores(Pool *pool) {
    if (!pool->board.claims) return;
    for (;;) {
        int64_t now = now_ns(), elapsed = now - pool->claimed_ns;
        int num_active = pool->num_active;
        if (num_active && elapsed < CLAIM_EVERY_NS) return;
        pool->withheld_ns += elapsed * (pool->num_threads - num_active);
        pool->claimed_ns = now;
        Grant grant = board_claim(&pool->board, pool->num_threads, pool->weight, now);
        if (grant.num_cores != num_active) pool->num_active = grant.num_cores;
        if (grant.num_cores > num_active && grant.num_cores > 1) counter_add(&pool->raises, 1);
        if (grant.num_cores) return;
        nanosleep(&(struct timespec){0, grant.wait_ns}, NULL);
    }
}

static bool may_work(Pool *pool, int thread) {
    if (thread == 0) await_cores(pool);
    return thread < pool->num_active;
}

// Returns an item of the share, or -1 if it is empty.
static int64_t claim(Thread *owner, bool from_front) {
    uint64_t share = owner->share;
    for (;;) {
        uint64_t first = share >> 32, end = (uint32_t)share;
        if (first == end) return -1;
        uint64_t rest = from_front ? share + ((uint64_t)1 << 32) : share - 1;
        if (atomic_compare_exchange_weak(&owner->share, &share, rest))
            return from_front ? first : end - 1;
    }
}

static void work(Pool *pool, int thread) {
    uint64_t num_done = 0;
    for (int i = 0; i < pool->num_threads; i++) {
        Thread *owner = &pool->threads[(thread + i) % pool->num_threads];
        // The job is read after the claim, which keeps it alive: a late thread may have been woken
        // for an earlier one.
        for (int64_t item; may_work(pool, thread) && (item = claim(owner, i == 0)) >= 0; num_done++)
            pool->task(pool->job, item, thread);
    }
    if (num_done) counter_add(&pool->items_done, num_done);
}

// Memory would otherwise stand idle while the caller runs Python between two jobs. `from` and
// `offset` carry the progress across the jobs that come between a forecast and its own job.
static void prefetch_until_job(Pool *pool, int thread, uint64_t num_seen, uintptr_t *from,
                               int64_t *offset) {
    int64_t stream_bytes = pool->next_stream_bytes, num_streams = pool->next_num_streams;
    int num_active = pool->num_active;
    if (thread >= num_active) return;
    int64_t share_bytes = stream_bytes / num_active;
    uintptr_t start = (uintptr_t)pool->next_start + thread * share_bytes;
    if (start != *from) *from = start, *offset = 0;
    for (; *offset < share_bytes; *offset += PREFETCH_STEP) {
        if (*offset * num_streams >= PREFETCH_BYTES || pool->jobs_posted.value > num_seen) return;
        for (int64_t stream = 0; stream < num_streams; stream++)
            for (int i = 0; i < PREFETCH_STEP; i += 64)
                __builtin_prefetch((void *)(start + stream * stream_bytes + *offset + i), 0, 2);
    }
}

static void *serve(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    int thread = (int)(self - pool->threads);
    uintptr_t from = 0;
    int64_t offset = 0;
    for (uint64_t num_seen = 0;;) {
        uint64_t num_raises = pool->raises.value;
        if (thread < pool->num_active || pool->closing) {
            prefetch_until_job(pool, thread, num_seen, &from, &offset);
            counter_await(&pool->jobs_posted, num_seen + 1);
        } else {
            counter_sleep(&pool->raises, num_raises + 1);
        }
        num_seen = pool->jobs_posted.value;
        if (pool->closing) return NULL;
        work(pool, thread);
    }
}

void pool_run(Pool *pool, Task task, const void *job, int64_t num_items) {
    if (num_items <= 1 || pool->num_threads == 1) {
        for (int64_t item = 0; item < num_items && may_work(pool, 0); item++) task(job, item, 0);
        return;
    }
    await_cores(pool);
    uint64_t target = pool->items_done.value + num_items;
    pool->task = task;
    pool->job = job;
    for (int i = 0, num_active = pool->num_active; i < num_active; i++) {
        uint64_t first = num_items * i / num_active, end = num_items * (i + 1) / num_active;
        atomic_store_explicit(&pool->threads[i].share, first << 32 | end, memory_order_release);
    }
    counter_add(&pool->jobs_posted, 1);
    work(pool, 0);
    counter_await(&pool->items_done, target);
}

void pool_forecast(Pool *pool, Forecast forecast) {
    atomic_store_explicit(&pool->next_start, forecast.start, memory_order_relaxed);
    atomic_store_explicit(&pool->next_stream_bytes, forecast.stream_bytes, memory_order_relaxed);
    atomic_store_explicit(&pool->next_num_streams, forecast.num_streams, memory_order_relaxed);
}

bool pool_share(Pool *pool, int fd, int num_workers, int own) {
    board_close(&pool->board);
    pool_begin_step(pool, POOL_UNIT_WEIGHT);
    return board_open(&pool->board, fd, num_workers, own);
}

void pool_begin_step(Pool *pool, int weight) {
    pool->weight = weight;
    pool->claimed_ns = now_ns() - CLAIM_EVERY_NS;
    pool->withheld_ns = 0;
}

double pool_withheld_s(const Pool *pool) { return 1e-9 * pool->withheld_ns / pool->num_threads; }

static void *allocate(size_t num_bytes) {
    void *memory;
    return posix_memalign(&memory, LINE, num_bytes) ? NULL : memory;
}

// On failure, num_threads is left at the number that run.
static int start_threads(Pool *pool) {
    // Threads inherit the mask, and signals must reach the ones that Python knows.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = 0;
    for (int i = 1; i < pool->num_threads; i++) {
        pool->threads[i].pool = pool;
        error = pthread_create(&pool->threads[i].id, NULL, serve, &pool->threads[i]);
        if (error) pool->num_threads = i;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

Pool *pool_new(int num_threads) {
    size_t num_bytes = sizeof(Pool) + num_threads * sizeof(Thread);
    Pool *pool = allocate(num_bytes);
    if (!pool) {
        errno = ENOMEM;
        return NULL;
    }
    memset(pool, 0, num_bytes);
    pool->threads = (Thread *)(pool + 1);
    pool->num_active = pool->num_threads = num_threads;
    counter_init(&pool->raises);
    counter_init(&pool->jobs_posted);
    counter_init(&pool->items_done);
    pthread_mutex_init(&pool->caller, NULL);
    int error = start_threads(pool);
    if (error) {
        pool_free(pool);
        errno = error;
        return NULL;
    }
    return pool;
}

void pool_free(Pool *pool) {
    pool->closing = true;
    counter_add(&pool->jobs_posted, 1);
    counter_add(&pool->raises, 1);
    for (int i = 1; i < pool->num_threads; i++) pthread_join(pool->threads[i].id, NULL);
    board_close(&pool->board);
    counter_destroy(&pool->raises);
    counter_destroy(&pool->jobs_posted);
    counter_destroy(&pool->items_done);
    pthread_mutex_destroy(&pool->caller);
    for (int use = 0; use < NUM_SCRATCH_USES; use++) free(pool->scratch[use]);
    free(pool);
}

int pool_size(const Pool *pool) { return pool->num_threads; }
void pool_lock(Pool *pool) { pthread_mutex_lock(&pool->caller); }
void pool_unlock(Pool *pool) { pthread_mutex_unlock(&pool->caller); }

void *pool_scratch(Pool *pool, ScratchUse use, size_t num_bytes) {
    if (!pool->scratch[use] || num_bytes > pool->scratch_bytes[use]) {
        free(pool->scratch[use]);
        pool->scratch_bytes[use] = num_bytes + LINE;
        pool->scratch[use] = allocate(pool->scratch_bytes[use]);
    }
    return pool->scratch[use];
}
