/* What every extension module of both packages starts with. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))
/* Raises as PyErr_Format does, in a function that returns false on failure. */
#define FAIL(...) (PyErr_Format(__VA_ARGS__), false)

/* Drops the result of a call, and returns whether there was one. */
static inline bool call_succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Adds a type to the module, and returns a reference that lives as long as the process. */
static inline PyTypeObject *add_type(PyObject *module, const char *name, int size, int flags, PyType_Slot *slots) {
    PyType_Spec spec = {name, size, 0, Py_TPFLAGS_IMMUTABLETYPE | flags, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static inline void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
