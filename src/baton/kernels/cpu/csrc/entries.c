#include "entries.h"

static Queries borrow_queries(Arrays *arrays, PyObject *object, int num_heads) {
    Queries q = {.num_rows = ANY, .num_heads = num_heads};
    int64_t columns = ANY;
    q.heads = borrow_matrix(arrays, object, FLOATS("queries"), &q.num_rows, &columns);
    if (require(arrays, num_heads > 0 && columns > 0 && columns % num_heads == 0,
                "The queries cannot be divided among %d heads.", num_heads))
        q.width = columns / num_heads;
    return q;
}

// Reads the tuple that _native.pyi calls _Entries. Returns how many entries a sequence can have.
static int64_t borrow_entries(Arrays *arrays, PyObject *tuple, Queries q, Entries *e) {
    PyObject *memory, *tables, *sequences;
    int dtype, per_block, entry_bytes, block_bytes;
    if (arrays->failed || !PyArg_Parse(tuple, "(OiiiiOO)", &memory, &dtype, &per_block,
                                       &entry_bytes, &block_bytes, &tables, &sequences)) {
        arrays->failed = true;
        return 0;
    }
    int64_t num_bytes = ANY, num_sequences = ANY;
    *e = (Entries){dtype, q.width, per_block, entry_bytes, block_bytes, ANY};
    e->memory = borrow_vector(arrays, memory, (Kind){"The cache", "B", 1, false}, &num_bytes);
    e->tables = borrow_matrix(arrays, tables, INTS("tables"), &num_sequences, &e->table_width);
    e->sequences = borrow_vector(arrays, sequences, INTS("sequences"), &q.num_rows);
    require(arrays, (unsigned)dtype <= FLOAT32, "Entries cannot have dtype %d.", dtype);
    require(arrays, per_block > 0 && block_bytes > 0 && entry_bytes >= q.width * size_of(dtype),
            "The entries are narrower than the queries.");
    int64_t last_start = num_bytes - CACHE_SLACK - e->per_block * e->entry_bytes;
    for (int64_t i = 0; !arrays->failed && i < num_sequences * e->table_width; i++)
        if (e->tables[i] < 0 || e->tables[i] * e->block_bytes > last_start)
            require(arrays, false, "The cache has no block %d.", e->tables[i]);
    for (int64_t row = 0; !arrays->failed && row < q.num_rows; row++)
        if (e->sequences[row] < 0 || e->sequences[row] >= num_sequences)
            require(arrays, false, "The batch has no sequence %d.", e->sequences[row]);
    return e->table_width * e->per_block;
}

static void require_at_most(Arrays *arrays, const int32_t *values, int64_t count, int64_t limit) {
    int32_t largest = -1;
    for (int64_t i = 0; !arrays->failed && i < count; i++) largest = max(largest, values[i]);
    require(arrays, largest <= limit, "The block table is too short for %d entries.", largest);
}

PyObject *choose_entries(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *queries, *weights, *keys, *counts, *ids;
    int num_heads;
    if (!PyArg_ParseTuple(args, "O&OiOOOO", to_context, &context, &queries, &num_heads, &weights,
                          &keys, &counts, &ids))
        return NULL;
    Arrays arrays = {0};
    Indexing job = {borrow_queries(&arrays, queries, num_heads), .top_k = ANY};
    int64_t capacity = borrow_entries(&arrays, keys, job.queries, &job.keys);
    int64_t *num_rows = &job.queries.num_rows;
    job.weights = borrow_matrix(&arrays, weights, FLOATS("weights"), num_rows, &job.queries.num_heads);
    job.counts = borrow_vector(&arrays, counts, INTS("counts"), num_rows);
    job.ids = borrow_matrix(&arrays, ids, (Kind){"ids", "il", 4, true}, num_rows, &job.top_k);
    require_at_most(&arrays, job.counts, *num_rows, capacity);
    bool had_memory = true;
    if (!arrays.failed)
        WITHOUT_GIL(context, had_memory = context->ops->choose_entries(context->pool, &job));
    return finish(&arrays, had_memory);
}

PyObject *attend_chosen(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *queries, *sources, *sinks, *out, *entries, *ids;
    int num_heads;
    float scale;
    if (!PyArg_ParseTuple(args, "O&OiO!fOO", to_context, &context, &queries, &num_heads,
                          &PyTuple_Type, &sources, &scale, &sinks, &out))
        return NULL;
    Arrays arrays = {0};
    SparseAttention job = {borrow_queries(&arrays, queries, num_heads), scale, PyTuple_Size(sources)};
    Queries *q = &job.queries;
    require(&arrays, job.num_sources <= MAX_SOURCES, "There are over %d sources.", MAX_SOURCES);
    for (int64_t i = 0; !arrays.failed && i < job.num_sources; i++) {
        Chosen *chosen = &job.sources[i];
        arrays.failed = !PyArg_Parse(PyTuple_GetItem(sources, i), "(OO)", &entries, &ids);
        int64_t capacity = borrow_entries(&arrays, entries, *q, &chosen->entries);
        chosen->count = ANY;
        chosen->ids = borrow_matrix(&arrays, ids, INTS("ids"), &q->num_rows, &chosen->count);
        require_at_most(&arrays, chosen->ids, q->num_rows * chosen->count, capacity - 1);
    }
    if (sinks != Py_None) job.sinks = borrow_vector(&arrays, sinks, FLOATS("sinks"), &q->num_heads);
    job.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &q->num_rows,
                            &(int64_t){q->num_heads * q->width});
    bool had_memory = true;
    if (!arrays.failed)
        WITHOUT_GIL(context, had_memory = context->ops->attend_chosen(context->pool, &job));
    return finish(&arrays, had_memory);
}
