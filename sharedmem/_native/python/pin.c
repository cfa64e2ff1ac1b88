/* The Pin type. While one lives, the pool keeps its address range for requests like its block (pool/pins.c). */
#include "py.h"

typedef struct {
    PyObject_HEAD
    region *home;
    pinned_range *pinned;
} Pin;

static PyObject *pin_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Lease *lease;
    if (!PyArg_ParseTuple(args, "O!", Lease_Type, &lease)) return NULL;
    Pin *self = (Pin *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->home = lease->held->home;
    self->pinned = pool_pin(lease->held);
    if (self->pinned) return (PyObject *)self;
    free_instance((PyObject *)self);
    return PyErr_NoMemory();
}

static void pin_dealloc(Pin *self) {
    pool_unpin(self->pinned);
    free_instance((PyObject *)self);
}

static PyObject *get_retired(Pin *self, void *unused) { return PyBool_FromLong(self->home->retired); }
static PyObject *get_nbytes(Pin *self, void *unused) { return PyLong_FromSize_t(self->home->map.size); }
static PyObject *get_region_address(Pin *self, void *unused) { return PyLong_FromVoidPtr(self->home->map.base); }
static PyObject *get_fd(Pin *self, void *unused) { return PyLong_FromLong(self->home->map.fd); }
static PyObject *get_is_dma_buf(Pin *self, void *unused) { return PyBool_FromLong(self->home->map.is_dma_buf); }
static PyObject *get_fd_is_opaque(Pin *self, void *unused) { return PyBool_FromLong(self->home->map.fd_is_opaque); }

static PyGetSetDef pin_attributes[] = {
    {"retired", (getter)get_retired, NULL, NULL, NULL},
    {"nbytes", (getter)get_nbytes, NULL, NULL, NULL},
    {"region_address", (getter)get_region_address, NULL, NULL, NULL},
    {"fd", (getter)get_fd, NULL, NULL, NULL},
    {"fd_is_opaque", (getter)get_fd_is_opaque, NULL, NULL, NULL},
    {"is_dma_buf", (getter)get_is_dma_buf, NULL, NULL, NULL},
    {0},
};

static PyType_Slot pin_slots[] = {
    {Py_tp_doc, "Pin(lease, /)\n--\n\nKeep a region mapped and its fd open, without keeping any block in it alive."},
    {Py_tp_new, pin_new},
    {Py_tp_dealloc, pin_dealloc},
    {Py_tp_getset, pin_attributes},
    {0},
};

static PyObject *retired_regions(PyObject *module, PyObject *unused) {
    char **bases = NULL;
    size_t count, capacity = 0;
    while ((count = pool_retired_regions(bases, capacity)) > capacity) {
        PyMem_Free(bases);
        capacity = count;
        if (!(bases = PyMem_Malloc(capacity * sizeof *bases))) return PyErr_NoMemory();
    }
    PyObject *found = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; found && i < count; i++) {
        PyObject *base = PyLong_FromVoidPtr(bases[i]);
        if (!base || PyList_SetItem(found, (Py_ssize_t)i, base) < 0) Py_CLEAR(found);
    }
    PyMem_Free(bases);
    return found;
}

static PyMethodDef functions[] = {
    {"retired_regions", retired_regions, METH_NOARGS,
     "retired_regions()\n--\n\nReturn the addresses of the regions that only pins keep mapped."},
    {0},
};

int py_pin_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.Pin", sizeof(Pin), 0, pin_slots) ||
           PyModule_AddFunctions(module, functions);
}
