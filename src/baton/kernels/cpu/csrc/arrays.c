#include "arrays.h"

bool require(Arrays *arrays, bool condition, const char *format, ...) {
    if (!condition && !arrays->failed) {
        char message[200];
        va_list values;
        va_start(values, format);
        vsnprintf(message, sizeof message, format, values);
        va_end(values);
        PyErr_SetString(PyExc_ValueError, message);
        arrays->failed = true;
    }
    return !arrays->failed;
}

static void *borrow(Arrays *arrays, PyObject *object, Kind kind, int ndim, int64_t *sizes[]) {
    if (arrays->failed) return NULL;
    Py_buffer *view = &arrays->views[arrays->count];
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (kind.writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, view, flags) < 0) {
        arrays->failed = true;
        return NULL;
    }
    arrays->count++;
    bool is_kind = view->itemsize == kind.item_size && strchr(kind.formats, view->format[0]);
    require(arrays, is_kind, "%s has elements of type '%s'; it needs '%c'.", kind.name,
            view->format, kind.formats[0]);
    require(arrays, view->ndim == ndim, "%s has %d dimensions; it needs %d.", kind.name, view->ndim,
            ndim);
    for (int i = 0; i < ndim && !arrays->failed; i++) {
        if (*sizes[i] == ANY) *sizes[i] = view->shape[i];
        require(arrays, view->shape[i] == *sizes[i],
                "%s has size %zd in dimension %d; it needs %lld.", kind.name, view->shape[i], i,
                (long long)*sizes[i]);
    }
    return arrays->failed ? NULL : view->buf;
}

void *borrow_vector(Arrays *arrays, PyObject *object, Kind kind, int64_t *size) {
    return borrow(arrays, object, kind, 1, (int64_t *[]){size});
}

void *borrow_matrix(Arrays *arrays, PyObject *object, Kind kind, int64_t *rows, int64_t *columns) {
    return borrow(arrays, object, kind, 2, (int64_t *[]){rows, columns});
}

void release(Arrays *arrays) {
    while (arrays->count) PyBuffer_Release(&arrays->views[--arrays->count]);
}

Norm borrow_norm(Arrays *arrays, PyObject *weight, float eps, int64_t width) {
    if (weight == Py_None) return (Norm){NULL, 0};
    return (Norm){borrow_vector(arrays, weight, FLOATS("The norm"), &width), eps};
}

PyObject *finish(Arrays *arrays, bool had_memory) {
    release(arrays);
    if (arrays->failed) return NULL;
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}
