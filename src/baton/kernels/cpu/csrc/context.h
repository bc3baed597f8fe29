// The threads of one back end, and its choice of instruction set.

#pragma once

#include "arrays.h"

typedef struct {
    const Ops *ops;
    Pool *pool;
    PyObject *newest_matrix;  // or NULL
} Context;

#define WITHOUT_GIL(context, statement)                                                            \
    do {                                                                                           \
        PyThreadState *state = PyEval_SaveThread();                                                \
        pool_lock((context)->pool);                                                                \
        statement;                                                                                 \
        pool_unlock((context)->pool);                                                              \
        PyEval_RestoreThread(state);                                                               \
    } while (0)

PyObject *instruction_sets(PyObject *module, PyObject *args);
PyObject *new_context(PyObject *module, PyObject *args);
PyObject *share_cores(PyObject *module, PyObject *args);
PyObject *claim_cores(PyObject *module, PyObject *args);
PyObject *withheld_seconds(PyObject *module, PyObject *args);

// A converter for PyArg_ParseTuple's "O&".
int to_context(PyObject *object, void *context);
