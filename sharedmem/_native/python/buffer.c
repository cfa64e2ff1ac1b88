/* The base of sharedmem.Buffer: a lease that can be dropped, behind the buffer protocol. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    PyObject *lease;
    bool closed, must_outlive_close;
} Buffer;

static PyObject *buffer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *lease;
    if (!PyArg_ParseTuple(args, "O!", Lease_Type, &lease)) return NULL;
    Buffer *self = (Buffer *)PyType_GenericAlloc(type, 0);
    if (self) self->lease = Py_NewRef(lease);
    return (PyObject *)self;
}

static void buffer_dealloc(Buffer *self) {
    Py_XDECREF(self->lease);
    free_instance((PyObject *)self);
}

static PyObject *get_lease(Buffer *self, void *unused) {
    if (self->closed) return PyErr_Format(PyExc_ValueError, "the buffer is closed");
    return Py_NewRef(self->lease);
}

static PyObject *get_closed(Buffer *self, void *unused) { return PyBool_FromLong(self->closed); }

static PyObject *buffer_close(Buffer *self, PyObject *unused) {
    self->closed = true;
    if (!self->must_outlive_close) Py_CLEAR(self->lease);
    Py_RETURN_NONE;
}

static int buffer_getbuffer(Buffer *self, Py_buffer *view, int flags) {
    view->obj = NULL;
    PyObject *lease = get_lease(self, NULL);
    if (!lease) return -1;
    /* np.ndarray(buffer=b) asks in this way, lets the view go at once and keeps only `b`. */
    if ((flags & PyBUF_ANY_CONTIGUOUS) == PyBUF_ANY_CONTIGUOUS) self->must_outlive_close = true;
    /* The view's owner is the lease, so closing the buffer cannot pull the memory from under it. */
    int result = PyObject_GetBuffer(lease, view, flags);
    Py_DECREF(lease);
    return result;
}

/* np.frombuffer keeps the view only if the exporter has this slot. */
static void buffer_releasebuffer(PyObject *self, Py_buffer *view) {}

static PyGetSetDef buffer_attributes[] = {
    {"_lease", (getter)get_lease, NULL, NULL, NULL},
    {"closed", (getter)get_closed, NULL, "Whether `close` has been called.", NULL},
    {0},
};

static PyMethodDef buffer_methods[] = {{"close", AS_METHOD(buffer_close), METH_NOARGS, NULL}, {0}};

static PyType_Slot buffer_slots[] = {
    {Py_tp_new, buffer_new},
    {Py_tp_dealloc, buffer_dealloc},
    {Py_bf_getbuffer, buffer_getbuffer},
    {Py_bf_releasebuffer, buffer_releasebuffer},
    {Py_tp_getset, buffer_attributes},
    {Py_tp_methods, buffer_methods},
    {0},
};

int py_buffer_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.BufferBase", sizeof(Buffer), Py_TPFLAGS_BASETYPE, buffer_slots);
}
