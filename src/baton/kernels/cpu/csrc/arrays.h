// Borrowing the memory of Python's arguments, with their types and shapes checked.

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ops.h"

// The buffers that one call has borrowed. After the first failure, which sets a Python exception,
// borrow and require do nothing, so a function states all it needs and then checks `failed` once.
typedef struct {
    Py_buffer views[16];
    int count;
    bool failed;
} Arrays;

// What an array must be like.
typedef struct {
    const char *name;     // for errors
    const char *formats;  // the struct module's codes that will do
    int64_t item_size;
    bool writable;
} Kind;

#define FLOATS(name) ((Kind){name, "f", 4, false})
#define OUT_FLOATS(name) ((Kind){name, "f", 4, true})
#define INTS(name) ((Kind){name, "il", 4, false})

enum { ANY = -1 };

// The memory of a contiguous array, or NULL. A size that is ANY is filled in; any other must match.
void *borrow_vector(Arrays *arrays, PyObject *object, Kind kind, int64_t *size);
void *borrow_matrix(Arrays *arrays, PyObject *object, Kind kind, int64_t *rows, int64_t *columns);

// Fails with a ValueError unless `condition` holds. Returns whether all is well so far.
bool require(Arrays *arrays, bool condition, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

void release(Arrays *arrays);

// A norm without a weight for None.
Norm borrow_norm(Arrays *arrays, PyObject *weight, float eps, int64_t width);

// Ends a call that returns nothing.
PyObject *finish(Arrays *arrays, bool had_memory);
