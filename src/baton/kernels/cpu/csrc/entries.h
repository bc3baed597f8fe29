// The module's functions for sparse attention.

#pragma once

#include "context.h"

PyObject *choose_entries(PyObject *module, PyObject *args);
PyObject *attend_chosen(PyObject *module, PyObject *args);
