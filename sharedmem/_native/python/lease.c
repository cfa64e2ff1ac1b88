/* The Lease type, and the ways to come by one. */
#include "py.h"

#include <errno.h>

PyTypeObject *Lease_Type;

PyObject *py_lease_new(block *held, char *address, size_t nbytes) {
    Lease *lease = PyObject_Malloc(sizeof *lease);
    if (!lease) {
        pool_release(held);
        return PyErr_NoMemory();
    }
    lease->held = held;
    lease->address = address;
    lease->nbytes = nbytes;
    return PyObject_Init((PyObject *)lease, Lease_Type);
}

static void lease_dealloc(Lease *self) {
    block *held = self->held;
    PyObject_Free(self);
    Py_DECREF(Lease_Type);
    py_release(held);
}

static int lease_getbuffer(Lease *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->address, (Py_ssize_t)self->nbytes,
                             self->held->home->map.readonly, flags);
}

static PyObject *lease_slice(Lease *self, PyObject *args) {
    PyObject *offset_argument, *nbytes_argument;
    size_t offset, nbytes;
    if (!PyArg_ParseTuple(args, "OO", &offset_argument, &nbytes_argument) ||
        !py_parse_size(offset_argument, "offset", &offset) || !py_parse_size(nbytes_argument, "nbytes", &nbytes))
        return NULL;
    if (offset > self->nbytes || nbytes > self->nbytes - offset)
        return PyErr_Format(PyExc_ValueError, "%zu bytes at offset %zu do not fit in %zu bytes", nbytes, offset,
                            self->nbytes);
    pool_retain(self->held);
    return py_lease_new(self->held, self->address + offset, nbytes);
}

static PyObject *lease_hold_by_address(Lease *self, PyObject *unused) {
    pool_hold_by_address(self->held, HELD_BY_CALLER);
    Py_RETURN_NONE;
}

static PyObject *raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *lease_sync(Lease *self, PyObject *args) {
    int start, write, error = 0;
    if (!PyArg_ParseTuple(args, "pp", &start, &write)) return NULL;
    const os_mapping *map = &self->held->home->map;
    if (map->is_dma_buf) {
        Py_BEGIN_ALLOW_THREADS
        error = os_sync_dma_buf(map->fd, start, write);
        Py_END_ALLOW_THREADS
    }
    return error ? raise_errno(error) : Py_NewRef(Py_None);
}

#define GETTER(name, value) \
    static PyObject *get_##name(Lease *self, void *unused) { return value; }
GETTER(address, PyLong_FromVoidPtr(self->address))
GETTER(nbytes, PyLong_FromSize_t(self->nbytes))
GETTER(fd, PyLong_FromLong(self->held->home->map.fd))
GETTER(region_address, PyLong_FromVoidPtr(self->held->home->map.base))
GETTER(readonly, PyBool_FromLong(self->held->home->map.readonly))
GETTER(is_dma_buf, PyBool_FromLong(self->held->home->map.is_dma_buf))
GETTER(fd_is_opaque, PyBool_FromLong(self->held->home->map.fd_is_opaque))
GETTER(capacity, PyLong_FromSize_t(self->held->guarded ? self->held->nbytes : self->held->footprint))
GETTER(serial, PyLong_FromUnsignedLongLong(self->held->serial))
GETTER(references, PyLong_FromSize_t(atomic_load(&self->held->references)))
GETTER(freed, PyBool_FromLong(pool_is_freed_by_address(self->held)))

#define ATTRIBUTE(name) {#name, (getter)get_##name, NULL, NULL, NULL}
static PyGetSetDef lease_attributes[] = {
    ATTRIBUTE(address),  ATTRIBUTE(nbytes),     ATTRIBUTE(fd),           ATTRIBUTE(region_address),
    ATTRIBUTE(readonly), ATTRIBUTE(capacity),   ATTRIBUTE(serial),       ATTRIBUTE(references),
    ATTRIBUTE(freed),    ATTRIBUTE(is_dma_buf), ATTRIBUTE(fd_is_opaque), {0},
};

static PyMethodDef lease_methods[] = {
    {"slice", AS_METHOD(lease_slice), METH_VARARGS, NULL},
    {"hold_by_address", AS_METHOD(lease_hold_by_address), METH_NOARGS, NULL},
    {"sync", AS_METHOD(lease_sync), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot lease_slots[] = {
    {Py_tp_doc, "A reference that keeps a block alive, over some of its bytes."},
    {Py_tp_dealloc, lease_dealloc},
    {Py_bf_getbuffer, lease_getbuffer},
    {Py_tp_methods, lease_methods},
    {Py_tp_getset, lease_attributes},
    {0},
};

static PyObject *lease_of_whole(block *held) { return py_lease_new(held, held->address, held->nbytes); }

static PyObject *allocate(PyObject *module, PyObject *args) {
    PyObject *nbytes, *alignment;
    int shareable, zeroed;
    if (!PyArg_ParseTuple(args, "OOpp", &nbytes, &alignment, &shareable, &zeroed)) return NULL;
    pool_request request = {.shareable = shareable, .zeroed = zeroed};
    if (!py_parse_size(nbytes, "nbytes", &request.nbytes) || !py_parse_alignment(alignment, &request.alignment))
        return NULL;
    block *fresh = py_allocate(&request);
    return fresh ? lease_of_whole(fresh) : NULL;
}

static PyObject *allocate_tensor(PyObject *module, PyObject *args) {
    PyObject *shape, *dtype, *alignment;
    int shareable;
    py_layout layout;
    pool_request request = {0};
    if (!PyArg_ParseTuple(args, "OOOp", &shape, &dtype, &alignment, &shareable) ||
        !py_parse_alignment(alignment, &request.alignment) || !py_parse_layout(shape, dtype, &layout))
        return NULL;
    request.nbytes = layout.nbytes;
    request.layout = py_hash_layout(&layout);
    request.shareable = shareable;
    Py_DECREF(layout.dtype);
    block *fresh = py_allocate(&request);
    return fresh ? lease_of_whole(fresh) : NULL;
}

static PyObject *allocate_host(PyObject *module, PyObject *argument) {
    size_t nbytes;
    block *fresh;
    if (!py_parse_size(argument, "nbytes", &nbytes)) return NULL;
    if (pool_allocate_host(nbytes, &fresh))
        return PyErr_Format(PyExc_MemoryError, "the system refused %zu bytes of host memory", nbytes);
    return lease_of_whole(fresh);
}

static PyObject *adopt(PyObject *module, PyObject *args) {
    int fd, readonly;
    block *adopted;
    if (!PyArg_ParseTuple(args, "ip", &fd, &readonly)) return NULL;
    int error = pool_adopt(fd, readonly, &adopted);
    return error ? raise_errno(error) : lease_of_whole(adopted);
}

static PyObject *lease_at(PyObject *module, PyObject *argument) {
    char *address;
    if (!py_address_converter(argument, &address)) return NULL;
    small_cache_flush();
    block *found = pool_block_at(address);
    return found ? lease_of_whole(found) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"allocate", allocate, METH_VARARGS, NULL},     {"allocate_tensor", allocate_tensor, METH_VARARGS, NULL},
    {"allocate_host", allocate_host, METH_O, NULL}, {"adopt", adopt, METH_VARARGS, NULL},
    {"lease_at", lease_at, METH_O, NULL},           {0},
};

int py_lease_start(PyObject *module) {
    Lease_Type =
        add_type(module, "sharedmem._core.Lease", sizeof(Lease), Py_TPFLAGS_DISALLOW_INSTANTIATION, lease_slots);
    return Lease_Type ? PyModule_AddFunctions(module, functions) : -1;
}
