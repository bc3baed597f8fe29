// The threads of one back end, and its choice of instruction set.

#include "context.h"

#include <errno.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "target.h"

enum { MAX_THREADS = 1024, WEIGHT_RANGE = 64, MAX_INSTRUCTION_SETS = 5 };

static const char CONTEXT[] = "baton.Context";

// Lists what this processor can run, fastest first.
static int find_ops(const Ops *found[MAX_INSTRUCTION_SETS]) {
    int count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
            if (__builtin_cpu_supports("avx512vnni")) found[count++] = &avx512vnni_ops;
            found[count++] = &avx512_ops;
        }
#if COMPILES_AVX_VNNI
        if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI))
            found[count++] = &avx2vnni_ops;
#endif
        found[count++] = &avx2_ops;
    }
#elif defined(__aarch64__)
#if defined(__APPLE__)
    found[count++] = &neondot_ops;
#elif defined(HWCAP_ASIMDDP)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &neondot_ops;
#endif
    found[count++] = &neon_ops;
#endif
    found[count++] = &generic_ops;
    return count;
}

PyObject *instruction_sets(PyObject *module, PyObject *args) {
    const Ops *found[MAX_INSTRUCTION_SETS];
    int count = find_ops(found);
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(found[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

int to_context(PyObject *object, void *context) {
    return (*(Context **)context = PyCapsule_GetPointer(object, CONTEXT)) != NULL;
}

static void free_context(PyObject *capsule) {
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (context->pool) pool_free(context->pool);
    Py_XDECREF(context->newest_matrix);
    PyMem_Free(context);
}

PyObject *new_context(PyObject *module, PyObject *args) {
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

PyObject *share_cores(PyObject *module, PyObject *args) {
    Context *context;
    int fd, num_workers, own;
    if (!PyArg_ParseTuple(args, "O&iii", to_context, &context, &fd, &num_workers, &own))
        return NULL;
    if (own < 0 || own >= num_workers)
        return PyErr_Format(PyExc_ValueError, "There is no worker %d among %d.", own, num_workers);
    int error;
    WITHOUT_GIL(context, error = pool_share(context->pool, fd, num_workers, own) ? 0 : errno);
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

PyObject *claim_cores(PyObject *module, PyObject *args) {
    Context *context;
    double weight;
    if (!PyArg_ParseTuple(args, "O&d", to_context, &context, &weight)) return NULL;
    if (!(weight >= 1.0 / WEIGHT_RANGE && weight <= WEIGHT_RANGE))
        return PyErr_Format(PyExc_ValueError, "A weight must be 1/%d to %d.", WEIGHT_RANGE,
                            WEIGHT_RANGE);
    WITHOUT_GIL(context, pool_begin_step(context->pool, (int)(weight * POOL_UNIT_WEIGHT + 0.5)));
    Py_RETURN_NONE;
}

PyObject *withheld_seconds(PyObject *module, PyObject *args) {
    Context *context;
    if (!PyArg_ParseTuple(args, "O&", to_context, &context)) return NULL;
    double seconds;
    WITHOUT_GIL(context, seconds = pool_withheld_s(context->pool));
    return PyFloat_FromDouble(seconds);
}
