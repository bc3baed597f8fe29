#include "plan.h"

static const char CAPSULE[] = "baton.Plan";

typedef struct {
    Plan plan;
    int32_t *block_tables;
    Arrays cache;  // Keeps the pages alive.
} OwnedPlan;

typedef struct {
    int64_t num_sequences, table_width;
    const int32_t *row_starts, *lengths, *block_tables;
} Batch;

int to_plan(PyObject *object, void *plan) {
    OwnedPlan *owned = PyCapsule_GetPointer(object, CAPSULE);
    if (owned) *(const Plan **)plan = &owned->plan;
    return owned != NULL;
}

static void free_plan(OwnedPlan *owned) {
    release(&owned->cache);
    PyMem_Free(owned->block_tables);
    PyMem_Free(owned->plan.row_starts);
    PyMem_Free(owned->plan.rows);
    PyMem_Free(owned);
}

static void free_capsule(PyObject *capsule) { free_plan(PyCapsule_GetPointer(capsule, CAPSULE)); }

static bool borrow_cache(Arrays *arrays, PyObject *memory, const int shape[5], Cache *cache) {
    DType most = cache->is_latent ? FLOAT32 : INT8;
    require(arrays, (unsigned)cache->dtype <= most, "The cache cannot have dtype %d.", cache->dtype);
    int64_t needed = slot_bytes(cache), num_bytes = ANY, before_last;
    for (int i = 0; i < 5; i++)
        require(arrays,
                shape[i] > 0 && (i == 1 || i == 4 || !__builtin_mul_overflow(needed, shape[i], &needed)),
                "A cache cannot have size %d in dimension %d.", shape[i], i);
    require(arrays, cache->head_dim % 2 == 0, "head_dim (%d) must be even.", shape[4]);
    cache->pages = borrow_vector(arrays, memory, (Kind){"The cache", "B", 1, true}, &num_bytes);
    return require(arrays,
                   cache->block_bytes >= needed &&
                       !__builtin_mul_overflow(cache->block_bytes, shape[1] - 1, &before_last) &&
                       num_bytes - CACHE_SLACK - needed >= before_last,
                   "The cache's memory is too small.");
}

static bool check_batch(Arrays *arrays, const Batch *batch, const Cache *cache) {
    require(arrays, batch->row_starts[0] == 0, "row_starts must begin with 0.");
    for (int64_t i = 0; i < batch->num_sequences && !arrays->failed; i++) {
        int32_t length = batch->lengths[i];
        long long num_rows = (long long)batch->row_starts[i + 1] - batch->row_starts[i];
        int64_t num_blocks = ceil_div(length, cache->block_size);
        require(arrays, num_rows >= 0 && num_rows <= length,
                "A sequence of %d tokens cannot have %lld rows.", length, num_rows);
        require(arrays, num_blocks <= batch->table_width,
                "The block table is too short for a sequence of %d tokens.", length);
        for (int64_t j = 0; j < num_blocks && !arrays->failed; j++) {
            int32_t block = batch->block_tables[i * batch->table_width + j];
            require(arrays, block >= 0 && block < cache->num_blocks, "The cache has no block %d.",
                    block);
        }
    }
    return !arrays->failed;
}

static void *copy_ints(const int32_t *ints, int64_t count) {
    void *copy = PyMem_New(int32_t, count);
    return copy ? memcpy(copy, ints, count * sizeof(int32_t)) : NULL;
}

static bool fill_plan(OwnedPlan *owned, const Batch *batch) {
    Plan *plan = &owned->plan;
    plan->num_sequences = batch->num_sequences;
    plan->num_rows = batch->row_starts[batch->num_sequences];
    plan->row_starts = copy_ints(batch->row_starts, batch->num_sequences + 1);
    plan->rows = PyMem_New(Row, plan->num_rows);
    owned->block_tables = copy_ints(batch->block_tables, batch->num_sequences * batch->table_width);
    if (!plan->row_starts || !plan->rows || !owned->block_tables) {
        PyErr_NoMemory();
        return false;
    }
    for (int64_t i = 0; i < plan->num_sequences; i++) {
        for (int64_t row = plan->row_starts[i]; row < plan->row_starts[i + 1]; row++) {
            int64_t position = batch->lengths[i] - (plan->row_starts[i + 1] - row);
            plan->rows[row] = (Row){owned->block_tables + i * batch->table_width, position};
        }
    }
    return true;
}

PyObject *new_plan(PyObject *module, PyObject *args) {
    PyObject *memory, *row_starts, *lengths, *block_tables, *capsule = NULL;
    int dtype, shape[5], is_latent;
    long long block_bytes;
    if (!PyArg_ParseTuple(args, "Oi(iiiii)LpOOO", &memory, &dtype, &shape[0], &shape[1], &shape[2],
                          &shape[3], &shape[4], &block_bytes, &is_latent, &row_starts, &lengths,
                          &block_tables))
        return NULL;
    OwnedPlan *owned = PyMem_Calloc(1, sizeof *owned);
    if (!owned) return PyErr_NoMemory();
    Cache *cache = &owned->plan.cache;
    *cache =
        (Cache){dtype, shape[0], shape[1], shape[2], shape[3], shape[4], block_bytes, is_latent};
    Arrays arrays = {.failed = !borrow_cache(&owned->cache, memory, shape, cache)};
    Batch batch = {.num_sequences = ANY, .table_width = ANY};
    batch.lengths = borrow_vector(&arrays, lengths, INTS("lengths"), &batch.num_sequences);
    batch.row_starts =
        borrow_vector(&arrays, row_starts, INTS("row_starts"), &(int64_t){batch.num_sequences + 1});
    batch.block_tables = borrow_matrix(&arrays, block_tables, INTS("block_tables"),
                                       &batch.num_sequences, &batch.table_width);
    if (!arrays.failed && check_batch(&arrays, &batch, cache) && fill_plan(owned, &batch))
        capsule = PyCapsule_New(owned, CAPSULE, free_capsule);
    release(&arrays);
    if (!capsule) free_plan(owned);
    return capsule;
}
