#include "matrices.h"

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

// Gives a matrix of known shape its memory, from the Python function `allocate`.
static bool place_matrix(OwnedMatrix *owned, PyObject *allocate, bool writable) {
    Matrix *m = &owned->matrix;
    int64_t width = 2 * owned->ops->lanes;
    m->num_panels = ceil_div(m->num_outputs, m->gated ? width / 2 : width);
    m->strip_bytes = ceil_div(m->num_inputs, INPUTS_PER_ROUND) * 2 * width * size_of(m->dtype);
    int64_t weight_bytes = STREAMS * m->num_panels * m->strip_bytes;
    int64_t num_bytes = weight_bytes + m->num_panels * width * sizeof(float);
    PyObject *memory = PyObject_CallFunction(allocate, "L", (long long)num_bytes);
    if (!memory) return false;
    Kind bytes = {"memory", "B", 1, writable};
    m->panels = borrow_vector(&owned->memory, memory, bytes, &num_bytes);
    Py_DECREF(memory);
    if (m->panels) m->bias = (float *)(m->panels + weight_bytes);
    return m->panels != NULL;
}

// Tells the matrix before this one that this one follows it. Returns `capsule`, which may be NULL.
static PyObject *chain(Context *context, PyObject *capsule) {
    if (!capsule) return NULL;
    const Matrix *m = &((OwnedMatrix *)PyCapsule_GetPointer(capsule, MATRIX))->matrix;
    PyObject *previous = context->newest_matrix;
    context->newest_matrix = Py_NewRef(capsule);
    if (previous) {
        OwnedMatrix *owned = PyCapsule_GetPointer(previous, MATRIX);
        owned->matrix.next = (Forecast){m->panels, m->num_panels * m->strip_bytes, STREAMS};
        Py_DECREF(previous);
    }
    return capsule;
}

PyObject *pack(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *allocate, *weight_object, *up_object, *bias_object;
    int dtype;
    if (!PyArg_ParseTuple(args, "O&OiOOO", to_context, &context, &allocate, &dtype, &weight_object,
                          &up_object, &bias_object))
        return NULL;
    OwnedMatrix *owned;
    PyObject *capsule = new_matrix(context, &owned);
    if (!capsule) return NULL;
    Matrix *m = &owned->matrix;
    *m = (Matrix){
        .dtype = dtype, .gated = up_object != Py_None, .num_outputs = ANY, .num_inputs = ANY};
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
    if (!arrays.failed && place_matrix(owned, allocate, true))
        WITHOUT_GIL(context, context->ops->pack(context->pool, m, weight, up, bias));
    else
        Py_CLEAR(capsule);
    release(&arrays);
    return chain(context, capsule);
}

PyObject *adopt(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *find;
    int dtype, num_outputs, num_inputs, gated;
    if (!PyArg_ParseTuple(args, "O&Oiiip", to_context, &context, &find, &dtype, &num_outputs,
                          &num_inputs, &gated))
        return NULL;
    OwnedMatrix *owned;
    PyObject *capsule = new_matrix(context, &owned);
    if (!capsule) return NULL;
    owned->matrix = (Matrix){
        .dtype = dtype, .gated = gated, .num_outputs = num_outputs, .num_inputs = num_inputs};
    Arrays arrays = {0};
    require(&arrays, dtype >= BFLOAT16 && dtype <= FLOAT32, "There is no dtype %d.", dtype);
    require(&arrays, num_outputs > 0 && num_inputs > 0, "A weight cannot be empty.");
    if (arrays.failed || !place_matrix(owned, find, false)) Py_CLEAR(capsule);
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
                expert.gate_up.gated && expert.gate_up.num_inputs == hidden &&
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
