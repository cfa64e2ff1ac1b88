/* The ExtraCache type, which raises the limit of the pool's cache. It reserves nothing. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    Py_ssize_t nbytes;
} ExtraCache;

static PyObject *extra_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "n", &nbytes)) return NULL;
    if (nbytes < 0) return PyErr_Format(PyExc_ValueError, "the extra cache cannot be negative");
    ExtraCache *self = (ExtraCache *)PyType_GenericAlloc(type, 0);
    if (self) pool_change_cache_limit(self->nbytes = nbytes);
    return (PyObject *)self;
}

static void extra_dealloc(ExtraCache *self) {
    pool_change_cache_limit(-self->nbytes);
    free_instance((PyObject *)self);
    py_notify();
}

static PyType_Slot slots[] = {
    {Py_tp_doc, "ExtraCache(nbytes, /)\n--\n\nLet the pool cache so many more bytes of freed memory while this lives."},
    {Py_tp_new, extra_new},
    {Py_tp_dealloc, extra_dealloc},
    {0},
};

int py_extra_cache_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.ExtraCache", sizeof(ExtraCache), 0, slots);
}
