/* The CacheRoom type: while one lives, the pool may keep so many more bytes of freed memory. It reserves nothing. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    Py_ssize_t nbytes;
} CacheRoom;

static PyObject *room_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "n", &nbytes)) return NULL;
    if (nbytes < 0) return PyErr_Format(PyExc_ValueError, "room in the cache cannot be negative");
    CacheRoom *self = (CacheRoom *)PyType_GenericAlloc(type, 0);
    if (self) pool_change_cache_room(self->nbytes = nbytes);
    return (PyObject *)self;
}

static void room_dealloc(CacheRoom *self) {
    pool_change_cache_room(-self->nbytes);
    py_free_instance((PyObject *)self);
    py_pass_on_news();
}

static PyType_Slot slots[] = {{Py_tp_new, room_new}, {Py_tp_dealloc, room_dealloc}, {0}};

static PyType_Spec spec = {"sharedmem._core.CacheRoom", sizeof(CacheRoom), 0, Py_TPFLAGS_IMMUTABLETYPE, slots};

int py_cache_room_start(PyObject *module) { return py_add_type(module, &spec) ? 0 : -1; }
