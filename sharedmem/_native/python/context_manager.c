/* The base of our context managers. An interrupt can fall anywhere in an __enter__ or __exit__ written in Python, even
   before its first line, but not between these and the `with` block. sharedmem/_context_manager.py has the subclass. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    Py_ssize_t depth;
} ContextManager;

static void leave(ContextManager *self) {
    if (--self->depth) return;
    py_shield shield;
    py_shield_begin(&shield);
    do Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_close", NULL));
    while (py_shield_was_interrupted(&shield, PyExc_MemoryError));
    py_shield_end_and_raise(&shield);
}

static PyObject *manager_enter(ContextManager *self, PyObject *unused) {
    self->depth++;
    PyObject *result = PyObject_CallMethod((PyObject *)self, self->depth == 1 ? "_open" : "_reopen", NULL);
    if (!result) leave(self);
    return result;
}

static PyObject *manager_exit(ContextManager *self, PyObject *exception) {
    if (!self->depth) return PyErr_Format(PyExc_RuntimeError, "__exit__ was called without __enter__");
    leave(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *get_is_open(ContextManager *self, void *unused) { return PyBool_FromLong(self->depth > 0); }

static PyMethodDef manager_methods[] = {
    {"__enter__", AS_METHOD(manager_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(manager_exit), METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef manager_attributes[] = {{"_is_open", (getter)get_is_open, NULL, NULL, NULL}, {0}};

static PyType_Slot manager_slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_methods, manager_methods},
    {Py_tp_getset, manager_attributes},
    {0},
};

int py_context_manager_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.ContextManagerBase", sizeof(ContextManager), Py_TPFLAGS_BASETYPE,
                     manager_slots);
}
