// A step's batch, checked and copied once so that every layer can trust it.

#pragma once

#include "arrays.h"

PyObject *new_plan(PyObject *module, PyObject *args);

// A converter for PyArg_ParseTuple, to a `const Plan *`.
int to_plan(PyObject *object, void *plan);
