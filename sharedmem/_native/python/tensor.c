/* The base of sharedmem.Tensor: a fixed shape and dtype over a lease. */
#include "py.h"

static PyObject *tensor_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Lease *lease;
    PyObject *shape, *dtype;
    py_layout layout;
    if (!PyArg_ParseTuple(args, "O!OO", Lease_Type, &lease, &shape, &dtype) ||
        !py_parse_layout(shape, dtype, &layout))
        return NULL;
    Tensor *self = (Tensor *)PyType_GenericAlloc(type, 0);
    if (!self) {
        Py_DECREF(layout.dtype);
        return NULL;
    }
    self->lease = (Lease *)Py_NewRef((PyObject *)lease);
    self->dtype = layout.dtype;
    self->rank = layout.rank;
    self->dlpack_code = py_dlpack_code(layout.dtype);
    size_t shape_bytes = (size_t)layout.rank * sizeof *self->shape;
    if (layout.nbytes != lease->nbytes) PyErr_SetString(PyExc_ValueError, "the shape does not fit the lease");
    else if (!(self->shape = PyMem_Malloc(shape_bytes))) PyErr_NoMemory();
    else {
        memcpy(self->shape, layout.shape, shape_bytes);
        return (PyObject *)self;
    }
    Py_DECREF(self);
    return NULL;
}

static void tensor_dealloc(Tensor *self) {
    PyMem_Free(self->shape);
    Py_DECREF(self->dtype);
    Py_DECREF(self->lease);
    py_free_instance((PyObject *)self);
}

static PyObject *tensor_numpy(Tensor *self, PyObject *unused) {
    return py_array_over(self->lease, self->dtype, self->rank, self->shape);
}

static int tensor_getbuffer(Tensor *self, Py_buffer *view, int flags) {
    view->obj = NULL;
    PyObject *array = tensor_numpy(self, NULL);
    if (!array) return -1;
    int result = PyObject_GetBuffer(array, view, flags);
    Py_DECREF(array);
    return result;
}

static PyObject *get_shape(Tensor *self, void *unused) { return PyArray_IntTupleFromIntp(self->rank, self->shape); }
static PyObject *get_dtype(Tensor *self, void *unused) { return Py_NewRef((PyObject *)self->dtype); }
static PyObject *get_lease(Tensor *self, void *unused) { return Py_NewRef((PyObject *)self->lease); }

static PyGetSetDef tensor_attributes[] = {
    {"shape", (getter)get_shape, NULL, NULL, NULL},
    {"dtype", (getter)get_dtype, NULL, NULL, NULL},
    {"_lease", (getter)get_lease, NULL, NULL, NULL},
    {0},
};

static PyMethodDef tensor_methods[] = {
    {"numpy", AS_METHOD(tensor_numpy), METH_NOARGS, "numpy($self)\n--\n\nA numpy view of the same memory."},
    {"__dlpack__", AS_METHOD(py_dlpack_export), METH_FASTCALL | METH_KEYWORDS,
     "__dlpack__($self, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"},
    {"__dlpack_device__", py_dlpack_device, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot tensor_slots[] = {
    {Py_tp_new, tensor_new},
    {Py_tp_dealloc, tensor_dealloc},
    {Py_bf_getbuffer, tensor_getbuffer},
    {Py_tp_getset, tensor_attributes},
    {Py_tp_methods, tensor_methods},
    {0},
};

static PyType_Spec tensor_spec = {"sharedmem._core.TensorBase", sizeof(Tensor), 0,
                                  Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE, tensor_slots};

int py_tensor_start(PyObject *module) { return py_add_type(module, &tensor_spec) ? 0 : -1; }
