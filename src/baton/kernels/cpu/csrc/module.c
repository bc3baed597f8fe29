// The Python module: it checks arguments, lets go of the GIL and calls the kernels. _native.pyi
// describes each function.

#include "entries.h"
#include "matrices.h"
#include "plan.h"
#include "recurrent.h"

enum { MAX_HEADS = 1024 };

static const Matrix *use_matrix(Arrays *arrays, const Context *context, const OwnedMatrix *owned) {
    require_layout(arrays, context, owned->ops);
    return &owned->matrix;
}

static int to_activation(PyObject *object, void *activation) {
    Activation *a = activation;
    return PyArg_Parse(object, "(ffff)", &a->alpha, &a->beta, &a->offset, &a->limit);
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

static PyObject *normalize(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *x, *addend, *weight, *out;
    float eps;
    if (!PyArg_ParseTuple(args, "O&OOOfO", to_context, &context, &x, &addend, &weight, &eps, &out))
        return NULL;
    Arrays arrays = {0};
    Normalization job = {.num_rows = ANY, .width = ANY};
    job.x = borrow_matrix(&arrays, x, OUT_FLOATS("x"), &job.num_rows, &job.width);
    job.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &job.num_rows, &job.width);
    job.norm = (Norm){borrow_vector(&arrays, weight, FLOATS("The norm"), &job.width), eps};
    if (addend != Py_None)
        job.addend = borrow_matrix(&arrays, addend, FLOATS("addend"), &job.num_rows, &job.width);
    if (!arrays.failed) WITHOUT_GIL(context, context->ops->normalize(context->pool, &job));
    return finish(&arrays, true);
}

static PyObject *linear(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *parts, *x_object, *terms, *out_object;
    Activation activation;
    if (!PyArg_ParseTuple(args, "O&O!OOO", to_context, &context, &PyTuple_Type, &parts, &x_object,
                          &terms, &out_object) ||
        (terms != Py_None && !to_activation(terms, &activation)))
        return NULL;
    Arrays arrays = {0};
    Linear jobs[MAX_PARTS];
    int64_t count = PyTuple_Size(parts), first_outputs[MAX_PARTS];
    int64_t num_rows = ANY, num_inputs = ANY, width = 0;
    require(&arrays, count > 0 && count <= MAX_PARTS, "A matrix has 1 to %d parts.", MAX_PARTS);
    for (int64_t i = 0; i < count && !arrays.failed; i++) {
        OwnedMatrix *owned;
        if (!to_matrix(PyTuple_GetItem(parts, i), &owned)) return NULL;
        const Matrix *m = use_matrix(&arrays, context, owned);
        jobs[i] = (Linear){m, terms == Py_None ? NULL : &activation};
        require(&arrays, i == 0 || m->num_inputs == num_inputs, "The parts' inputs differ.");
        num_inputs = m->num_inputs, first_outputs[i] = width;
        width += m->num_outputs * (m->gated && terms == Py_None ? 2 : 1);
    }
    const float *x = borrow_matrix(&arrays, x_object, FLOATS("x"), &num_rows, &num_inputs);
    float *out = borrow_matrix(&arrays, out_object, OUT_FLOATS("out"), &num_rows, &width);
    if (!arrays.failed)
        require(&arrays, x + num_rows * num_inputs <= out || out + num_rows * width <= x,
                "x and out overlap.");
    bool had_memory = true;
    if (!arrays.failed) {
        for (int64_t i = 0; i < count; i++)
            jobs[i] = (Linear){jobs[i].matrix, jobs[i].activation,     num_rows, x,
                               NULL,           out + first_outputs[i], width};
        WITHOUT_GIL(context, had_memory = context->ops->linear(context->pool, jobs, count));
    }
    return finish(&arrays, had_memory);
}

// Each head gets a view of its panels, and all the views are multiplied in one job.
static bool multiply_heads(Context *context, const Matrix *whole, int64_t num_heads,
                           int64_t num_rows, const float *x, float *out) {
    Matrix *views = PyMem_New(Matrix, num_heads);
    Linear *jobs = PyMem_New(Linear, num_heads);
    int32_t *sources = PyMem_New(int32_t, num_rows);
    bool had_memory = views && jobs && sources;
    for (int64_t row = 0; had_memory && row < num_rows; row++) sources[row] = row * num_heads;
    for (int64_t head = 0; had_memory && head < num_heads; head++) {
        Matrix *m = memcpy(&views[head], whole, sizeof *whole);
        m->num_outputs /= num_heads, m->num_panels /= num_heads;
        m->panels += head * m->num_panels * m->panel_bytes, m->bias += head * m->num_outputs;
        jobs[head] = (Linear){m,       NULL, num_rows, x + head * m->num_inputs,
                              sources, out + head * m->num_outputs, whole->num_outputs};
    }
    if (had_memory)
        WITHOUT_GIL(context, had_memory = context->ops->linear(context->pool, jobs, num_heads));
    PyMem_Free(views), PyMem_Free(jobs), PyMem_Free(sources);
    return had_memory;
}

static PyObject *linear_by_head(PyObject *module, PyObject *args) {
    Context *context;
    OwnedMatrix *owned;
    PyObject *x_object, *out_object;
    int num_heads;
    if (!PyArg_ParseTuple(args, "O&O&iOO", to_context, &context, to_matrix, &owned, &num_heads,
                          &x_object, &out_object))
        return NULL;
    Arrays arrays = {0};
    const Matrix *m = use_matrix(&arrays, context, owned);
    require(&arrays,
            m->quantization.coding == DENSE && !m->gated && num_heads > 0 &&
                num_heads <= MAX_HEADS && m->num_outputs % (num_heads * 2 * context->ops->lanes) == 0,
            "The matrix cannot be divided among %d heads.", num_heads);
    int64_t num_rows = ANY, num_inputs = num_heads * m->num_inputs, width = m->num_outputs;
    const float *x = borrow_matrix(&arrays, x_object, FLOATS("x"), &num_rows, &num_inputs);
    float *out = borrow_matrix(&arrays, out_object, OUT_FLOATS("out"), &num_rows, &width);
    return finish(&arrays, arrays.failed || multiply_heads(context, m, num_heads, num_rows, x, out));
}

static PyObject *sigmoid(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *object;
    if (!PyArg_ParseTuple(args, "O&O", to_context, &context, &object)) return NULL;
    Arrays arrays = {0};
    int64_t count = ANY;
    float *x = borrow_vector(&arrays, object, OUT_FLOATS("x"), &count);
    if (!arrays.failed) WITHOUT_GIL(context, context->ops->sigmoid(context->pool, x, count));
    return finish(&arrays, true);
}

static PyObject *activate(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *gate_up, *out;
    Gating job = {.num_rows = ANY, .width = ANY};
    if (!PyArg_ParseTuple(args, "O&OO&O", to_context, &context, &gate_up, to_activation,
                          &job.activation, &out))
        return NULL;
    Arrays arrays = {0};
    job.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &job.num_rows, &job.width);
    job.gate_up = borrow_matrix(&arrays, gate_up, FLOATS("gate_up"), &job.num_rows,
                                &(int64_t){2 * job.width});
    if (!arrays.failed) WITHOUT_GIL(context, context->ops->activate(context->pool, &job));
    return finish(&arrays, true);
}

static PyObject *route(PyObject *module, PyObject *args) {
    Context *context;
    PyObject *logits, *bias, *ids, *weights;
    int scoring, renormalize, num_groups, top_groups;
    float scale;
    if (!PyArg_ParseTuple(args, "O&OOipfiiOO", to_context, &context, &logits, &bias, &scoring,
                          &renormalize, &scale, &num_groups, &top_groups, &ids, &weights))
        return NULL;
    Arrays arrays = {0};
    Routing job = {ANY, ANY, ANY, num_groups, top_groups, scoring, renormalize, scale};
    job.logits = borrow_matrix(&arrays, logits, FLOATS("logits"), &job.num_rows, &job.num_experts);
    job.ids = borrow_matrix(&arrays, ids, (Kind){"ids", "il", 4, true}, &job.num_rows, &job.top_k);
    job.weights = borrow_matrix(&arrays, weights, OUT_FLOATS("weights"), &job.num_rows, &job.top_k);
    if (bias != Py_None) job.bias = borrow_vector(&arrays, bias, FLOATS("bias"), &job.num_experts);
    require(&arrays,
            0 < top_groups && top_groups <= num_groups && job.num_experts % num_groups == 0 &&
                0 < job.top_k && job.top_k <= job.num_experts / num_groups * top_groups,
            "Cannot choose %lld of %lld experts from %d of %d groups.", (long long)job.top_k,
            (long long)job.num_experts, top_groups, num_groups);
    bool had_memory = true;
    if (!arrays.failed) WITHOUT_GIL(context, had_memory = context->ops->route(context->pool, &job));
    return finish(&arrays, had_memory);
}

static PyObject *mix_experts(PyObject *module, PyObject *args) {
    Context *context;
    OwnedExperts *owned;
    PyObject *x, *ids, *weights, *out;
    Activation activation;
    if (!PyArg_ParseTuple(args, "O&O&OO&OOO", to_context, &context, to_experts, &owned, &x,
                          to_activation, &activation, &ids, &weights, &out))
        return NULL;
    Arrays arrays = {0};
    require_layout(&arrays, context, owned->ops);
    Mixture job = {owned->experts, activation, owned->count, .num_rows = ANY, .top_k = ANY};
    int64_t hidden = job.experts->down.num_outputs;
    job.x = borrow_matrix(&arrays, x, FLOATS("x"), &job.num_rows, &hidden);
    job.ids = borrow_matrix(&arrays, ids, INTS("ids"), &job.num_rows, &job.top_k);
    job.weights = borrow_matrix(&arrays, weights, FLOATS("weights"), &job.num_rows, &job.top_k);
    job.out = borrow_matrix(&arrays, out, OUT_FLOATS("out"), &job.num_rows, &hidden);
    for (int64_t i = 0; !arrays.failed && i < job.num_rows * job.top_k; i++)
        require(&arrays, job.ids[i] >= 0 && job.ids[i] < job.num_experts, "There is no expert %d.",
                job.ids[i]);
    bool had_memory = true;
    if (!arrays.failed)
        WITHOUT_GIL(context, had_memory = context->ops->mix_experts(context->pool, &job));
    return finish(&arrays, had_memory);
}

static PyObject *cos_sin(PyObject *module, PyObject *args) {
    PyObject *angles_object, *out_object;
    if (!PyArg_ParseTuple(args, "OO", &angles_object, &out_object)) return NULL;
    Arrays arrays = {0};
    int64_t num_rows = ANY, count = ANY;
    const float *angles =
        borrow_matrix(&arrays, angles_object, FLOATS("angles"), &num_rows, &count);
    float *out =
        borrow_matrix(&arrays, out_object, OUT_FLOATS("out"), &num_rows, &(int64_t){2 * count});
    for (int64_t row = 0; row < num_rows && !arrays.failed; row++) {
        for (int64_t i = 0; i < count; i++) {
            // In double precision, so that C libraries all but never differ after rounding.
            double angle = angles[row * count + i];
            out[2 * row * count + i] = cos(angle);
            out[(2 * row + 1) * count + i] = sin(angle);
        }
    }
    return finish(&arrays, true);
}

static PyObject *attend(PyObject *module, PyObject *args) {
    Context *context;
    const Plan *plan;
    PyObject *qkv, *q_norm, *k_norm, *sinks, *rotations, *out;
    int layer, num_heads, num_kv_heads, head_dim, writes;
    long long window;
    float scale, soft_cap, q_eps, k_eps;
    if (!PyArg_ParseTuple(args, "O&O&iiiiffLOfOfOpOOO", to_context, &context, to_plan, &plan,
                          &layer, &num_heads, &num_kv_heads, &head_dim, &scale, &soft_cap, &window,
                          &q_norm, &q_eps, &k_norm, &k_eps, &sinks, &writes, &rotations, &qkv,
                          &out))
        return NULL;
    const Cache *cache = &plan->cache;
    Arrays arrays = {0};
    require(&arrays, layer >= 0 && layer < cache->num_layers, "The cache has no layer %d.", layer);
    require(&arrays, num_kv_heads == cache->num_heads && head_dim == cache->head_dim,
            "The cache was not made for %d KV heads of %d elements.", num_kv_heads, head_dim);
    require(&arrays, num_heads > 0 && num_heads % cache->num_heads == 0,
            "%d heads cannot share %d KV heads.", num_heads, num_kv_heads);
    require(&arrays, window > 0, "The window (%lld) must be positive.", window);
    require(&arrays, !cache->is_latent || window > INT32_MAX, "A latent cache has no window.");
    Attention job = {plan, layer, num_heads, window, .scale = scale, .only_reads = !writes};
    job.soft_cap = soft_cap;
    int64_t num_rows = plan->num_rows, q_width = num_heads * cache->head_dim;
    int64_t qkv_width = heads_per_row(&job) * cache->head_dim;
    job.q_norm = borrow_norm(&arrays, q_norm, q_eps, head_dim);
    job.k_norm = borrow_norm(&arrays, k_norm, k_eps, head_dim);
    if (sinks != Py_None)
        job.sinks = borrow_vector(&arrays, sinks, FLOATS("sinks"), &job.num_heads);
    if (rotations != Py_None) {
        int64_t width = ANY;
        job.rotations = borrow_matrix(&arrays, rotations, FLOATS("rotation"), &num_rows, &width);
        require(&arrays, width % 2 == 0 && width <= head_dim,
                "%lld elements of a head of %d cannot turn.", (long long)width, head_dim);
        job.num_pairs = width / 2;
    }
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
    SamplingParams job = {.num_rows = ANY, .vocab_size = ANY};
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

static PyObject *count_lanes(PyObject *module, PyObject *args) {
    Context *context;
    if (!PyArg_ParseTuple(args, "O&", to_context, &context)) return NULL;
    return PyLong_FromLong(context->ops->lanes);
}

// Zen 5 reads fastest in one place. Zen 3, which lacks AVX-512, is faster in several.
static PyObject *likes_streams_apart(PyObject *module, PyObject *args) {
#if defined(__x86_64__)
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f")) Py_RETURN_FALSE;
#endif
    Py_RETURN_TRUE;
}

static PyMethodDef functions[] = {
    {"likes_streams_apart", likes_streams_apart, METH_NOARGS, NULL},
    {"count_lanes", count_lanes, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"new_context", new_context, METH_VARARGS, NULL},
    {"share_cores", share_cores, METH_VARARGS, NULL},
    {"claim_cores", claim_cores, METH_VARARGS, NULL},
    {"withheld_seconds", withheld_seconds, METH_VARARGS, NULL},
    {"new_plan", new_plan, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"adopt", adopt, METH_VARARGS, NULL},
    {"pack_experts", pack_experts, METH_VARARGS, NULL},
    {"embed", embed, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"linear_by_head", linear_by_head, METH_VARARGS, NULL},
    {"sigmoid", sigmoid, METH_VARARGS, NULL},
    {"convolve", convolve, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {"activate", activate, METH_VARARGS, NULL},
    {"route", route, METH_VARARGS, NULL},
    {"mix_experts", mix_experts, METH_VARARGS, NULL},
    {"cos_sin", cos_sin, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"choose_entries", choose_entries, METH_VARARGS, NULL},
    {"attend_chosen", attend_chosen, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
#define EXPORT(name) PyModule_AddIntConstant(module, #name, name)
    if (module && (EXPORT(BFLOAT16) || EXPORT(FLOAT16) || EXPORT(FLOAT32) || EXPORT(INT8) ||
                   EXPORT(FLOAT8) || EXPORT(UINT4) || EXPORT(UINT5) || EXPORT(UINT6) ||
                   EXPORT(UINT8) || EXPORT(E2M1) || EXPORT(E4M3) || EXPORT(STREAMS) ||
                   EXPORT(CACHE_SLACK)))
        Py_CLEAR(module);
    return module;
}
