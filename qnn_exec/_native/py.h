/* What the files of qnn_exec._core share. */
#ifndef QNN_EXEC_PY_H
#define QNN_EXEC_PY_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* One more in a forked child than in its parent. */
extern unsigned process_generation;

/* Hands any waiting lines of QNN's log to Python. Needs the GIL, and leaves any exception as it is. */
void log_forward(void);

int process_start(PyObject *module);
int log_start(PyObject *module);
int gate_start(PyObject *module);
int call_start(PyObject *module);

static inline int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}

static inline void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

/* For callbacks that run where an exception may be on its way up, and that have nobody to raise to. */
static inline void call_unraisable(PyObject *function) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result) PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

#endif
