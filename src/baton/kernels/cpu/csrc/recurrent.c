#include "recurrent.h"

enum { MAX_SIZE = 1 << 16 };  // of each dimension of a head's state

static const int32_t *borrow_tables(Arrays *arrays, PyObject *object, int64_t count, States *states,
                                    int64_t num_blocks) {
    const int32_t *blocks =
        borrow_matrix(arrays, object, INTS("A state's table"), &count, &states->table_width);
    for (int64_t i = 0; !arrays->failed && i < count * states->table_width; i++)
        if (blocks[i] < 0 || blocks[i] >= num_blocks)
            require(arrays, false, "The pool has no block %d.", blocks[i]);
    return blocks;
}

// Reads the tuple that _native.pyi calls _States, for a kernel whose state has so many floats.
// Returns the number of rows.
static int64_t borrow_states(Arrays *arrays, PyObject *tuple, int64_t num_floats, States *s) {
    PyObject *pool, *row_starts, *lengths, *sources, *rows, *targets;
    long long offset;
    if (arrays->failed || !PyArg_Parse(tuple, "(OLOOOOO)", &pool, &offset, &row_starts, &lengths,
                                       &sources, &rows, &targets)) {
        arrays->failed = true;
        return 0;
    }
    int64_t num_blocks = ANY;
    *s = (States){NULL, ANY, offset, ANY, ANY, ANY};
    s->pool =
        borrow_matrix(arrays, pool, (Kind){"The pool", "B", 1, true}, &num_blocks, &s->block_bytes);
    s->lengths = borrow_vector(arrays, lengths, INTS("lengths"), &s->num_sequences);
    s->row_starts =
        borrow_vector(arrays, row_starts, INTS("row_starts"), &(int64_t){s->num_sequences + 1});
    s->rows = borrow_vector(arrays, rows, INTS("state_rows"), &s->num_saves);
    s->sources = borrow_tables(arrays, sources, s->num_sequences, s, num_blocks);
    s->targets = borrow_tables(arrays, targets, s->num_saves, s, num_blocks);
    if (arrays->failed) return 0;
    require(arrays, offset >= 0 && offset <= s->table_width * s->block_bytes - 4 * num_floats,
            "The state's blocks are too few.");
    require(arrays, s->row_starts[0] == 0, "row_starts must begin with 0.");
    for (int64_t i = 0; i < s->num_sequences; i++)
        require(arrays, s->row_starts[i] <= s->row_starts[i + 1], "row_starts must not fall.");
    for (int64_t i = 1; i < s->num_saves; i++)
        require(arrays, s->rows[i - 1] <= s->rows[i], "state_rows must not fall.");
    return arrays->failed ? 0 : s->row_starts[s->num_sequences];
}

PyObject *convolve(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *states, *weight, *bias, *x, *out;
    int has_silu;
    if (!PyArg_ParseTuple(args, "O&OOOpOO", to_context, &context, &states, &weight, &bias,
                          &has_silu, &x, &out))
        return NULL;
    Arrays arrays = {0};
    Convolution c = {.num_taps = ANY, .num_channels = ANY, .width = ANY, .has_silu = has_silu};
    c.weight = borrow_matrix(&arrays, weight, FLOATS("weight"), &c.num_taps, &c.num_channels);
    c.bias = borrow_vector(&arrays, bias, FLOATS("bias"), &c.num_channels);
    require(&arrays, c.num_taps > 1 && c.num_taps <= MAX_TAPS, "A convolution has 2 to %d taps.",
            MAX_TAPS);
    int64_t num_rows = borrow_states(&arrays, states, c.num_channels * (c.num_taps - 1), &c.states);
    c.x = borrow_matrix(&arrays, x, FLOATS("x"), &num_rows, &c.width);
    c.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &num_rows, &c.num_channels);
    require(&arrays, c.width >= c.num_channels, "x has too few columns.");
    if (!arrays.failed) WITHOUT_GIL(context, context->ops->convolve(context->pool, &c));
    return finish(&arrays, true);
}

PyObject *scan(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *states, *rate, *step_bias, *skip, *gain, *qkv, *x, *out;
    int sizes[4];
    float eps;
    Recurrence r = {.width = ANY};
    if (!PyArg_ParseTuple(args, "O&O(iiii)OO(ff)O(Of)OOO", to_context, &context, &states, &sizes[0],
                          &sizes[1], &sizes[2], &sizes[3], &rate, &step_bias, &r.least_step,
                          &r.most_step, &skip, &gain, &eps, &qkv, &x, &out))
        return NULL;
    for (int i = 0; i < 4; i++)
        if (sizes[i] < 1 || sizes[i] > MAX_SIZE || (i == 1 && sizes[0] % sizes[1]))
            return PyErr_Format(PyExc_ValueError, "A recurrence cannot have size %d.", sizes[i]);
    r.num_heads = sizes[0], r.num_key_heads = sizes[1];
    r.key_dim = sizes[2], r.value_dim = sizes[3];
    Arrays arrays = {0};
    int64_t value_width = r.num_heads * r.value_dim;
    int64_t qkv_width = 2 * r.num_key_heads * r.key_dim + value_width;
    int64_t num_rows = borrow_states(&arrays, states, r.key_dim * value_width, &r.states);
    r.rate = borrow_vector(&arrays, rate, FLOATS("rate"), &r.num_heads);
    r.step_bias = borrow_vector(&arrays, step_bias, FLOATS("step_bias"), &r.num_heads);
    if (skip != Py_None) r.skip = borrow_vector(&arrays, skip, FLOATS("skip"), &r.num_heads);
    r.norm = borrow_norm(&arrays, gain, eps, r.value_dim);
    r.qkv = borrow_matrix(&arrays, qkv, FLOATS("qkv"), &num_rows, &qkv_width);
    r.x = borrow_matrix(&arrays, x, FLOATS("x"), &num_rows, &r.width);
    r.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &num_rows, &value_width);
    require(&arrays, r.width >= value_width + r.num_heads * (r.norm.weight ? 2 : 1),
            "x has too few columns.");
    bool had_memory = true;
    if (!arrays.failed) WITHOUT_GIL(context, had_memory = context->ops->scan(context->pool, &r));
    return finish(&arrays, had_memory);
}
