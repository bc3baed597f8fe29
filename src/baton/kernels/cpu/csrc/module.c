// The Python module: it checks arguments, lets go of the GIL and calls the kernels. _native.pyi
// describes each function.

#include "arrays.h"
#include "plan.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { MAX_THREADS = 1024, MAX_INSTRUCTION_SETS = 3 };

static const char CONTEXT[] = "baton.Context", MATRIX[] = "baton.Matrix";

typedef struct {
    const Ops *ops;
    Pool *pool;
} Context;

typedef struct {
    Matrix matrix;
    const Ops *ops;  // whose layout it has
    Arrays memory;   // Keeps the panels alive.
} OwnedMatrix;

#define WITHOUT_GIL(context, statement)                                                            \
    do {                                                                                           \
        PyThreadState *state = PyEval_SaveThread();                                                \
        pool_lock((context)->pool);                                                                \
        statement;                                                                                 \
        pool_unlock((context)->pool);                                                              \
        PyEval_RestoreThread(state);                                                               \
    } while (0)

// Ends a call that returns nothing.
static PyObject *finish(Arrays *arrays, bool had_memory) {
    release(arrays);
    if (arrays->failed) return NULL;
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

// Lists what this processor can run, fastest first.
static int find_ops(const Ops *found[MAX_INSTRUCTION_SETS]) {
    int count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f")) found[count++] = &avx512_ops;
        found[count++] = &avx2_ops;
    }
#elif defined(__aarch64__)
    found[count++] = &neon_ops;
#endif
    found[count++] = &generic_ops;
    return count;
}

static PyObject *instruction_sets(PyObject *module, PyObject *args) {
    const Ops *found[MAX_INSTRUCTION_SETS];
    int count = find_ops(found);
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static int to_context(PyObject *object, void *context) {
    return (*(Context **)context = PyCapsule_GetPointer(object, CONTEXT)) != NULL;
}

static void free_context(PyObject *capsule) {
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (context->pool) pool_free(context->pool);
    PyMem_Free(context);
}

static PyObject *new_context(PyObject *module, PyObject *args) {
    const char *name;
    int num_threads;
    if (!PyArg_ParseTuple(args, "si", &name, &num_threads)) return NULL;
    const Ops *found[MAX_INSTRUCTION_SETS], *ops = NULL;
    for (int i = 0, count = find_ops(found); i < count; i++)
        if (strcmp(found[i]->name, name) == 0) ops = found[i];
    if (!ops) return PyErr_Format(PyExc_ValueError, "This processor cannot run %s kernels.", name);
    if (num_threads < 1 || num_threads > MAX_THREADS)
        return PyErr_Format(PyExc_ValueError, "The kernels need 1 to %d threads, not %d.",
                            MAX_THREADS, num_threads);
    Context *context = PyMem_Calloc(1, sizeof *context);
    PyObject *capsule = context ? PyCapsule_New(context, CONTEXT, free_context) : NULL;
    if (!capsule) {
        PyMem_Free(context);
        return PyErr_NoMemory();
    }
    *context = (Context){ops, pool_new(num_threads)};
    if (!context->pool) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(capsule);
    }
    return capsule;
}

static int to_matrix(PyObject *object, void *matrix) {
    return (*(OwnedMatrix **)matrix = PyCapsule_GetPointer(object, MATRIX)) != NULL;
}

static void free_matrix(PyObject *capsule) {
    OwnedMatrix *owned = PyCapsule_GetPointer(capsule, MATRIX);
    release(&owned->memory);
    PyMem_Free(owned);
}

// Gives a matrix of known shape its memory, from the Python function `allocate`.
static bool place_matrix(OwnedMatrix *owned, PyObject *allocate) {
    Matrix *m = &owned->matrix;
    int64_t width = 2 * owned->ops->lanes;
    m->num_panels = ceil_div(m->num_outputs, m->gated ? width / 2 : width);
    m->strip_bytes = ceil_div(m->num_inputs, INPUTS_PER_ROUND) * 2 * width * size_of(m->dtype);
    int64_t weight_bytes = STREAMS * m->num_panels * m->strip_bytes;
    int64_t num_bytes = weight_bytes + m->num_panels * width * sizeof(float);
    PyObject *memory = PyObject_CallFunction(allocate, "L", (long long)num_bytes);
    if (!memory) return false;
    m->panels = borrow_vector(&owned->memory, memory, (Kind){"memory", "B", 1, true}, &num_bytes);
    Py_DECREF(memory);
    if (m->panels) m->bias = (float *)(m->panels + weight_bytes);
    return m->panels != NULL;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *allocate, *weight_object, *up_object, *bias_object;
    int dtype;
    if (!PyArg_ParseTuple(args, "O&OiOOO", to_context, &context, &allocate, &dtype, &weight_object,
                          &up_object, &bias_object))
        return NULL;
    OwnedMatrix *owned = PyMem_Calloc(1, sizeof *owned);
    PyObject *capsule = owned ? PyCapsule_New(owned, MATRIX, free_matrix) : NULL;
    if (!capsule) {
        PyMem_Free(owned);
        return PyErr_NoMemory();
    }
    owned->ops = context->ops;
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
    if (!arrays.failed && place_matrix(owned, allocate))
        WITHOUT_GIL(context, context->ops->pack(context->pool, m, weight, up, bias));
    else
        Py_CLEAR(capsule);
    release(&arrays);
    return capsule;
}

static const Matrix *use_matrix(Arrays *arrays, const Context *context, const OwnedMatrix *owned) {
    require(arrays, owned->ops == context->ops, "The matrix was packed for %s, not for %s.",
            owned->ops->name, context->ops->name);
    return &owned->matrix;
}

static Norm borrow_norm(Arrays *arrays, PyObject *weight, float eps, int64_t width) {
    if (weight == Py_None) return (Norm){NULL, 0};
    return (Norm){borrow_vector(arrays, weight, FLOATS("The norm"), &width), eps};
}

static PyObject *embed(PyObject *module, PyObject *args) {
    Context *context;
    OwnedMatrix *owned;
    PyObject *tokens_object, *out_object;
    if (!PyArg_ParseTuple(args, "O&O&OO", to_context, &context, to_matrix, &owned, &tokens_object,
                          &out_object))
        return NULL;
    Arrays arrays = {0};
    const Matrix *table = use_matrix(&arrays, context, owned);
    int64_t num_rows = ANY, width = table->num_inputs;
    const int32_t *tokens = borrow_vector(&arrays, tokens_object, INTS("tokens"), &num_rows);
    float *out = borrow_matrix(&arrays, out_object, OUT_FLOATS("out"), &num_rows, &width);
    require(&arrays, !table->gated, "A gated matrix is not a table.");
    for (int64_t i = 0; i < num_rows && !arrays.failed; i++)
        require(&arrays, tokens[i] >= 0 && tokens[i] < table->num_outputs,
                "The vocabulary has no token %d.", tokens[i]);
    if (!arrays.failed)
        WITHOUT_GIL(context, context->ops->embed(context->pool, table, tokens, num_rows, out));
    return finish(&arrays, true);
}

static PyObject *linear(PyObject *module, PyObject *args) {
    Context *context;
    OwnedMatrix *owned;
    PyObject *x, *norm, *out, *extra = Py_None;
    float eps;
    int accumulate;
    if (!PyArg_ParseTuple(args, "O&O&OOfOp|O", to_context, &context, to_matrix, &owned, &x, &norm,
                          &eps, &out, &accumulate, &extra))
        return NULL;
    Arrays arrays = {0};
    Linear job = {
        .matrix = use_matrix(&arrays, context, owned), .accumulate = accumulate, .num_rows = ANY};
    int64_t num_inputs = job.matrix->num_inputs, num_outputs = job.matrix->num_outputs;
    job.x = borrow_matrix(&arrays, x, FLOATS("x"), &job.num_rows, &num_inputs);
    job.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &job.num_rows, &num_outputs);
    job.norm = borrow_norm(&arrays, norm, eps, num_inputs);
    if (extra != Py_None) {
        int64_t width = 2 * num_outputs;
        require(&arrays, job.matrix->gated, "Only a gated matrix takes extra.");
        job.extra = borrow_matrix(&arrays, extra, FLOATS("extra"), &job.num_rows, &width);
    }
    if (!arrays.failed && !job.norm.weight)  // With a norm, the product reads a copy of x.
        require(&arrays,
                job.x + job.num_rows * num_inputs <= job.out ||
                    job.out + job.num_rows * num_outputs <= job.x,
                "x and out overlap.");
    bool had_memory = true;
    if (!arrays.failed)
        WITHOUT_GIL(context, had_memory = context->ops->linear(context->pool, &job));
    return finish(&arrays, had_memory);
}

static PyObject *attend(PyObject *module, PyObject *args) {
    Context *context;
    const Plan *plan;
    PyObject *qkv, *q_norm, *k_norm, *out;
    int layer, num_heads, num_kv_heads, head_dim;
    long long window;
    float q_eps, k_eps;
    if (!PyArg_ParseTuple(args, "O&O&iiiiLOfOfOO", to_context, &context, to_plan, &plan, &layer,
                          &num_heads, &num_kv_heads, &head_dim, &window, &q_norm, &q_eps, &k_norm,
                          &k_eps, &qkv, &out))
        return NULL;
    const Cache *cache = &plan->cache;
    Arrays arrays = {0};
    require(&arrays, layer >= 0 && layer < cache->num_layers, "The cache has no layer %d.", layer);
    require(&arrays, num_kv_heads == cache->num_heads && head_dim == cache->head_dim,
            "The cache was not made for %d KV heads of %d elements.", num_kv_heads, head_dim);
    require(&arrays, num_heads > 0 && num_heads % cache->num_heads == 0,
            "%d heads cannot share %d KV heads.", num_heads, num_kv_heads);
    require(&arrays, window > 0, "The window (%lld) must be positive.", window);
    Attention job = {.plan = plan, .layer = layer, .num_heads = num_heads, .window = window};
    int64_t num_rows = plan->num_rows, q_width = num_heads * cache->head_dim;
    int64_t qkv_width = q_width + 2 * cache->num_heads * cache->head_dim;
    job.q_norm = borrow_norm(&arrays, q_norm, q_eps, head_dim);
    job.k_norm = borrow_norm(&arrays, k_norm, k_eps, head_dim);
    job.qkv = borrow_matrix(&arrays, qkv, OUT_FLOATS("qkv"), &num_rows, &qkv_width);
    job.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &num_rows, &q_width);
    bool had_memory = true;
    if (!arrays.failed)
        WITHOUT_GIL(context, had_memory = context->ops->attend(context->pool, &job));
    return finish(&arrays, had_memory);
}

static PyObject *sample(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *logits, *temperature, *top_k, *top_p, *keys, *out;
    if (!PyArg_ParseTuple(args, "O&OOOOOO", to_context, &context, &logits, &temperature, &top_k,
                          &top_p, &keys, &out))
        return NULL;
    Arrays arrays = {0};
    Draws job = {.num_rows = ANY, .vocab_size = ANY};
    int64_t *num_rows = &job.num_rows;
    job.logits = borrow_matrix(&arrays, logits, FLOATS("logits"), num_rows, &job.vocab_size);
    job.temperature = borrow_vector(&arrays, temperature, FLOATS("temperature"), num_rows);
    job.top_k = borrow_vector(&arrays, top_k, INTS("top_k"), num_rows);
    job.top_p = borrow_vector(&arrays, top_p, FLOATS("top_p"), num_rows);
    job.keys =
        borrow_matrix(&arrays, keys, (Kind){"keys", "IL", 4, false}, num_rows, &(int64_t){2});
    job.tokens = borrow_vector(&arrays, out, (Kind){"out", "ql", 8, true}, num_rows);
    require(&arrays, job.vocab_size > 0, "The vocabulary cannot be empty.");
    for (int64_t i = 0; i < job.num_rows && !arrays.failed; i++)
        require(&arrays, job.temperature[i] >= 0 && job.top_k[i] > 0 && job.top_p[i] > 0,
                "Cannot sample with temperature %g, top_k %d and top_p %g.", job.temperature[i],
                job.top_k[i], job.top_p[i]);
    bool had_memory = true;
    if (!arrays.failed)
        WITHOUT_GIL(context, had_memory = context->ops->sample(context->pool, &job));
    return finish(&arrays, had_memory);
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"new_context", new_context, METH_VARARGS, NULL},
    {"new_plan", new_plan, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"embed", embed, METH_VARARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddIntMacro(module, BFLOAT16) || PyModule_AddIntMacro(module, FLOAT16) ||
         PyModule_AddIntMacro(module, FLOAT32) || PyModule_AddIntMacro(module, CACHE_SLACK)))
        Py_CLEAR(module);
    return module;
}
