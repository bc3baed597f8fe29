// Packed weights as Python objects.

#pragma once

#include "context.h"

typedef struct {
    Matrix matrix;
    const Ops *ops;  // whose layout it has
    Arrays memory;   // Keeps the panels alive.
} OwnedMatrix;

typedef struct {
    const Ops *ops;      // whose layout they have
    PyObject *matrices;  // Keeps the panels alive.
    int64_t count;
    Expert *experts;
} OwnedExperts;

PyObject *pack(PyObject *module, PyObject *args);
PyObject *adopt(PyObject *module, PyObject *args);
PyObject *pack_experts(PyObject *module, PyObject *args);

// Converters for PyArg_ParseTuple's "O&".
int to_matrix(PyObject *object, void *matrix);
int to_experts(PyObject *object, void *experts);

// Fails unless weights that were packed for `ops` can run in this context.
void require_layout(Arrays *arrays, const Context *context, const Ops *ops);
