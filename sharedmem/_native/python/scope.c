/* The base of our context managers. An interrupt can fall anywhere in an __enter__ or __exit__ written in Python, even
   before its first line, but not between these and the `with` block. sharedmem/_scope.py has the subclass's side. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    Py_ssize_t depth;
} Scope;

static void leave(Scope *self) {
    if (--self->depth) return;
    py_shield shield;
    py_shield_begin(&shield);
    do Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_close", NULL));
    while (py_shield_was_interrupted(&shield, PyExc_MemoryError));
    py_shield_end_and_raise(&shield);
}

static PyObject *scope_enter(Scope *self, PyObject *unused) {
    self->depth++;
    PyObject *result = PyObject_CallMethod((PyObject *)self, self->depth == 1 ? "_open" : "_reopen", NULL);
    if (!result) leave(self);
    return result;
}

static PyObject *scope_exit(Scope *self, PyObject *exception) {
    if (!self->depth) return PyErr_Format(PyExc_RuntimeError, "__exit__ was called without __enter__");
    leave(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *get_is_open(Scope *self, void *unused) { return PyBool_FromLong(self->depth > 0); }

static PyMethodDef scope_methods[] = {
    {"__enter__", AS_METHOD(scope_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(scope_exit), METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef scope_attributes[] = {{"_is_open", (getter)get_is_open, NULL, NULL, NULL}, {0}};

static PyType_Slot scope_slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_methods, scope_methods},
    {Py_tp_getset, scope_attributes},
    {0},
};

static PyType_Spec scope_spec = {"sharedmem._core.ScopeBase", sizeof(Scope), 0,
                                 Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE, scope_slots};

int py_scope_start(PyObject *module) { return py_add_type(module, &scope_spec) ? 0 : -1; }
