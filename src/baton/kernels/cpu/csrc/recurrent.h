// The module's functions for layers with recurrent state.

#pragma once

#include "context.h"

PyObject *convolve(PyObject *module, PyObject *args);
PyObject *scan(PyObject *module, PyObject *args);
