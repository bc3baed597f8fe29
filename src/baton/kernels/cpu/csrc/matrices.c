#include "matrices.h"

enum {
    MAX_COLUMNS = 1 << 24,  // With this, no size overflows.
    MAX_EXPERTS = 1 << 14,  // A job keeps a number for each on the stack.
};

static const char MATRIX[] = "baton.Matrix", EXPERTS[] = "baton.Experts";

void require_layout(Arrays *arrays, const Context *context, const Ops *ops) {
    require(arrays, ops == context->ops, "The matrix was packed for %s, not for %s.", ops->name,
            context->ops->name);
}

int to_matrix(PyObject *object, void *matrix) {
    return (*(OwnedMatrix **)matrix = PyCapsule_GetPointer(object, MATRIX)) != NULL;
}

static void free_matrix(PyObject *capsule) {
    OwnedMatrix *owned = PyCapsule_GetPointer(capsule, MATRIX);
    release(&owned->memory);
    PyMem_Free(owned);
}

static PyObject *new_matrix(const Context *context, OwnedMatrix **owned) {
    *owned = PyMem_Calloc(1, sizeof **owned);
    PyObject *capsule = *owned ? PyCapsule_New(*owned, MATRIX, free_matrix) : NULL;
    if (!capsule) {
        PyMem_Free(*owned);
        return PyErr_NoMemory();
    }
    (*owned)->ops = context->ops;
    return capsule;
}

// The next section of a matrix's memory, from the Python function `allocate`; NULL on failure.
static void *find_section(OwnedMatrix *owned, PyObject *allocate, int64_t num_bytes,
                          bool writable) {
    if (owned->memory.failed) return NULL;
    PyObject *memory = PyObject_CallFunction(allocate, "L", (long long)num_bytes);
    owned->memory.failed = !memory;
    Kind bytes = {"memory", "B", 1, writable};
    void *section = borrow_vector(&owned->memory, memory, bytes, &num_bytes);
    Py_XDECREF(memory);
    return section;
}

// Gives a matrix of known shape its sections: panels, bias, and any factors and order.
static bool place_matrix(OwnedMatrix *owned, PyObject *allocate, bool has_order, bool writable) {
    Matrix *m = &owned->matrix;
    Quantization *q = &m->quantization;
    int64_t width = 2 * owned->ops->lanes, num_columns = (int64_t)q->num_groups * q->group_size;
    m->num_panels = ceil_div(m->num_outputs, m->gated ? width / 2 : width);
    bool is_dense = q->coding == DENSE;
    int64_t num_rounds = ceil_div(is_dense ? ceil_div(m->num_inputs, 2) : q->num_groups, STREAMS);
    int64_t group_bytes = is_dense ? 2 * width * size_of(m->dtype)
                                   : q->group_size * width * bits_of(q->coding) / 8;
    m->round_bytes = m->streams_apart ? group_bytes : STREAMS * group_bytes;
    m->panel_bytes = num_rounds * m->round_bytes;
    m->stream_bytes = m->streams_apart ? m->num_panels * m->panel_bytes : group_bytes;
    int64_t num_outputs = m->num_panels * width;
    int64_t num_bytes = STREAMS * m->num_panels * num_rounds * group_bytes;
    m->panels = find_section(owned, allocate, num_bytes, writable);
    m->bias = find_section(owned, allocate, num_outputs * sizeof(float), writable);
    for (Factor *factor = q->factors; factor < q->factors + NUM_FACTORS; factor++) {
        int64_t count = factor->period ? num_outputs * ceil_div(q->num_groups, factor->period) : 0;
        if (count)
            factor->values = find_section(owned, allocate, count * size_of(factor->dtype), false);
    }
    if (has_order) q->order = find_section(owned, allocate, num_columns * sizeof(int32_t), false);
    for (int64_t i = 0; q->order && i < num_columns; i++)
        require(&owned->memory, q->order[i] >= -1 && q->order[i] < m->num_inputs,
                "The matrix has no input %d.", q->order[i]);
    return !owned->memory.failed;
}

// Reads and checks the tuple that _native.pyi calls _Quantization.
static bool read_quantization(Matrix *m, PyObject *tuple, int *has_order) {
    Quantization *q = &m->quantization;
    Factor *f = q->factors;
    if (!PyArg_Parse(tuple, "(iiiip((ii)(ii)(ii)(ii)))", &q->coding, &q->zero, &q->group_size,
                     &q->num_groups, has_order, &f[0].dtype, &f[0].period, &f[1].dtype,
                     &f[1].period, &f[2].dtype, &f[2].period, &f[3].dtype, &f[3].period))
        return false;
    Arrays arrays = {0};
    require(&arrays, q->coding > DENSE && q->coding <= E4M3, "There is no coding %d.", q->coding);
    require(&arrays, q->zero >= 0 && q->zero < 256, "A code cannot be %d.", q->zero);
    require(&arrays,
            q->group_size == SMALL_GROUP || (q->group_size == LARGE_GROUP && q->coding != E4M3),
            "The kernels have no groups of %d for coding %d.", q->group_size, q->coding);
    int64_t num_columns = (int64_t)q->num_groups * q->group_size;
    require(&arrays, num_columns >= m->num_inputs && num_columns <= MAX_COLUMNS,
            "%d groups cannot hold %lld inputs.", q->num_groups, (long long)m->num_inputs);
    for (int i = 0; i < NUM_FACTORS; i++)
        require(&arrays, (unsigned)f[i].dtype <= FLOAT8 && f[i].period >= 0,
                "A factor cannot have dtype %d and period %d.", f[i].dtype, f[i].period);
    require(&arrays, q->coding < E2M1 || !f[2].period, "Only integer codes take offsets.");
    return !arrays.failed;
}

// Tells the matrix before this one that this one follows it. Returns `capsule`, which may be NULL.
static PyObject *chain(Context *context, PyObject *capsule) {
    if (!capsule) return NULL;
    const Matrix *m = &((OwnedMatrix *)PyCapsule_GetPointer(capsule, MATRIX))->matrix;
    PyObject *previous = context->newest_matrix;
    context->newest_matrix = Py_NewRef(capsule);
    if (previous) {
        OwnedMatrix *owned = PyCapsule_GetPointer(previous, MATRIX);
        owned->matrix.next =
            (Forecast){m->panels, m->num_panels * m->panel_bytes, m->streams_apart ? STREAMS : 1};
        Py_DECREF(previous);
    }
    return capsule;
}

PyObject *pack(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *allocate, *weight_object, *up_object, *bias_object;
    int dtype, apart;
    if (!PyArg_ParseTuple(args, "O&OpiOOO", to_context, &context, &allocate, &apart, &dtype,
                          &weight_object, &up_object, &bias_object))
        return NULL;
    OwnedMatrix *owned;
    PyObject *capsule = new_matrix(context, &owned);
    if (!capsule) return NULL;
    Matrix *m = &owned->matrix;
    *m = (Matrix){
        .dtype = dtype, .gated = up_object != Py_None, .num_outputs = ANY, .num_inputs = ANY};
    m->streams_apart = apart;
    Arrays arrays = {0};
    require(&arrays, dtype >= BFLOAT16 && dtype <= FLOAT32, "There is no dtype %d.", dtype);
    Kind bits = {"weight", dtype == FLOAT32 ? "f" : "h", size_of(dtype), false};
    const void *weight, *up = NULL, *bias = NULL;
    weight = borrow_matrix(&arrays, weight_object, bits, &m->num_outputs, &m->num_inputs);
    if (m->gated) up = borrow_matrix(&arrays, up_object, bits, &m->num_outputs, &m->num_inputs);
    int64_t bias_size = m->num_outputs * (m->gated ? 2 : 1);
    if (bias_object != Py_None)
        bias = borrow_vector(&arrays, bias_object, FLOATS("bias"), &bias_size);
    require(&arrays, m->num_outputs > 0 && m->num_inputs > 0, "A weight cannot be empty.");
    if (!arrays.failed && place_matrix(owned, allocate, false, true))
        WITHOUT_GIL(context, context->ops->pack(context->pool, m, weight, up, bias));
    else
        Py_CLEAR(capsule);
    release(&arrays);
    return chain(context, capsule);
}

PyObject *adopt(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *find, *quantization;
    int dtype, num_outputs, num_inputs, gated, apart, has_order = false;
    if (!PyArg_ParseTuple(args, "O&OpiiipO", to_context, &context, &find, &apart, &dtype,
                          &num_outputs, &num_inputs, &gated, &quantization))
        return NULL;
    OwnedMatrix *owned;
    PyObject *capsule = new_matrix(context, &owned);
    if (!capsule) return NULL;
    owned->matrix = (Matrix){
        .dtype = dtype, .gated = gated, .num_outputs = num_outputs, .num_inputs = num_inputs};
    owned->matrix.streams_apart = apart;
    Arrays arrays = {0};
    require(&arrays, dtype >= BFLOAT16 && dtype <= FLOAT32, "There is no dtype %d.", dtype);
    require(&arrays, num_outputs > 0 && num_inputs > 0, "A weight cannot be empty.");
    if (!arrays.failed && quantization != Py_None)
        arrays.failed = !read_quantization(&owned->matrix, quantization, &has_order);
    if (arrays.failed || !place_matrix(owned, find, has_order, false)) Py_CLEAR(capsule);
    return chain(context, capsule);
}

int to_experts(PyObject *object, void *experts) {
    return (*(OwnedExperts **)experts = PyCapsule_GetPointer(object, EXPERTS)) != NULL;
}

static void free_experts(PyObject *capsule) {
    OwnedExperts *owned = PyCapsule_GetPointer(capsule, EXPERTS);
    Py_DECREF(owned->matrices);
    PyMem_Free(owned->experts);
    PyMem_Free(owned);
}

static bool fill_experts(OwnedExperts *owned, const Context *context) {
    if (!owned->experts) return PyErr_NoMemory();
    Arrays arrays = {0};
    for (int64_t e = 0; e < owned->count && !arrays.failed; e++) {
        OwnedMatrix *gate_up, *down;
        if (!to_matrix(PyTuple_GetItem(owned->matrices, 2 * e), &gate_up) ||
            !to_matrix(PyTuple_GetItem(owned->matrices, 2 * e + 1), &down))
            return false;
        require_layout(&arrays, context, gate_up->ops);
        require_layout(&arrays, context, down->ops);
        Expert expert = owned->experts[e] = (Expert){gate_up->matrix, down->matrix};
        int64_t hidden = owned->experts->down.num_outputs, width = owned->experts->down.num_inputs;
        require(&arrays,
                expert.gate_up.gated == owned->experts->gate_up.gated &&
                    expert.gate_up.num_inputs == hidden &&
                    expert.gate_up.num_outputs == width && !expert.down.gated &&
                    expert.down.num_inputs == width && expert.down.num_outputs == hidden,
                "The matrices of expert %lld do not fit.", (long long)e);
    }
    return !arrays.failed;
}

PyObject *pack_experts(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *matrices;
    if (!PyArg_ParseTuple(args, "O&O!", to_context, &context, &PyTuple_Type, &matrices))
        return NULL;
    int64_t count = PyTuple_Size(matrices) / 2;
    if (!count) return PyErr_Format(PyExc_ValueError, "There are no experts.");
    if (count > MAX_EXPERTS) return PyErr_Format(PyExc_ValueError, "There are too many experts.");
    OwnedExperts *owned = PyMem_Malloc(sizeof *owned);
    PyObject *capsule = owned ? PyCapsule_New(owned, EXPERTS, free_experts) : NULL;
    if (!capsule) {
        PyMem_Free(owned);
        return PyErr_NoMemory();
    }
    *owned = (OwnedExperts){context->ops, Py_NewRef(matrices), count, PyMem_New(Expert, count)};
    if (!fill_experts(owned, context)) Py_CLEAR(capsule);
    return capsule;
}
