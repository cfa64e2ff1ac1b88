/* The base of sharedmem.Tensor: a fixed shape, dtype and strides over a lease. */
#include "py.h"

static bool parse_strides(PyObject *given, const py_layout *layout, npy_intp *strides) {
    if (!PyTuple_Check(given) || Py_SIZE(given) != layout->rank)
        return FAIL(PyExc_ValueError, "strides must have one entry for each of the %d dimensions, not %R", layout->rank,
                    given);
    for (int i = 0; i < layout->rank; i++) {
        size_t stride;
        /* None is negative, because torch cannot take that from DLPack. */
        if (!py_parse_size(PyTuple_GetItem(given, i), "a stride", &stride)) return false;
        strides[i] = (npy_intp)stride;
    }
    return true;
}

/* From the first item's first byte to the last item's last, or -1 if that overflows. */
static npy_intp span_of(const py_layout *layout, const npy_intp *strides) {
    npy_intp reach = PyDataType_ELSIZE(layout->dtype), step;
    if (!layout->nbytes) return 0;
    for (int i = 0; i < layout->rank; i++)
        if (__builtin_mul_overflow(layout->shape[i] - 1, strides[i], &step) ||
            __builtin_add_overflow(reach, step, &reach))
            return -1;
    return reach;
}

static bool describe(Tensor *self, const py_layout *layout, PyObject *given) {
    npy_intp strides[NPY_MAXDIMS], packed = PyDataType_ELSIZE(layout->dtype);
    if (given != Py_None && !parse_strides(given, layout, strides)) return false;
    if (!(self->shape = PyMem_Malloc(2 * (size_t)layout->rank * sizeof *strides))) return PyErr_NoMemory();
    self->strides = self->shape + layout->rank;
    self->is_contiguous = true;
    for (int i = layout->rank - 1; i >= 0; i--) {
        /* A stride matters only between two items. */
        if (given != Py_None && layout->nbytes && layout->shape[i] != 1) self->is_contiguous &= strides[i] == packed;
        self->shape[i] = layout->shape[i];
        self->strides[i] = packed;
        if (layout->shape[i]) packed *= layout->shape[i];
    }
    for (int i = 0; !self->is_contiguous && i < layout->rank; i++) {
        self->strides[i] = strides[i];
        self->splits_items |= strides[i] % PyDataType_ELSIZE(layout->dtype) != 0;
    }
    if (span_of(layout, self->strides) == (npy_intp)self->lease->nbytes) return true;
    return FAIL(PyExc_ValueError, "the shape does not fit the lease");
}

static PyObject *tensor_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Lease *lease;
    PyObject *shape, *dtype, *strides = Py_None;
    py_layout layout;
    if (!PyArg_ParseTuple(args, "O!OO|O", Lease_Type, &lease, &shape, &dtype, &strides) ||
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
    self->nbytes = layout.nbytes;
    self->dlpack_code = py_dlpack_code(layout.dtype);
    if (!describe(self, &layout, strides)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void tensor_dealloc(Tensor *self) {
    PyMem_Free(self->shape);
    Py_DECREF(self->dtype);
    Py_DECREF(self->lease);
    free_instance((PyObject *)self);
}

static PyObject *tensor_numpy(Tensor *self, PyObject *unused) {
    return py_array_over(self->lease, self->dtype, self->rank, self->shape, self->is_contiguous ? NULL : self->strides);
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
static PyObject *get_strides(Tensor *self, void *unused) { return PyArray_IntTupleFromIntp(self->rank, self->strides); }
static PyObject *get_is_contiguous(Tensor *self, void *unused) { return PyBool_FromLong(self->is_contiguous); }
static PyObject *get_nbytes(Tensor *self, void *unused) { return PyLong_FromSize_t(self->nbytes); }
static PyObject *get_dtype(Tensor *self, void *unused) { return Py_NewRef((PyObject *)self->dtype); }
static PyObject *get_lease(Tensor *self, void *unused) { return Py_NewRef((PyObject *)self->lease); }

static PyGetSetDef tensor_attributes[] = {
    {"shape", (getter)get_shape, NULL, "The number of items along each axis.", NULL},
    {"strides", (getter)get_strides, NULL, "The bytes from one item to the next along each axis.", NULL},
    {"nbytes", (getter)get_nbytes, NULL, "The bytes of its items, without any padding between them.", NULL},
    {"_is_contiguous", (getter)get_is_contiguous, NULL, NULL, NULL},
    {"dtype", (getter)get_dtype, NULL, "The type of its items, as a numpy dtype.", NULL},
    {"_lease", (getter)get_lease, NULL, NULL, NULL},
    {0},
};

static PyMethodDef tensor_methods[] = {
    {"numpy", AS_METHOD(tensor_numpy), METH_NOARGS, "numpy($self)\n--\n\nReturn a numpy view of the same memory."},
    {"__dlpack__", AS_METHOD(py_dlpack_export), METH_FASTCALL | METH_KEYWORDS,
     "__dlpack__($self, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"
     "Export the tensor as a DLPack capsule, versioned if `max_version` allows it."},
    {"__dlpack_device__", py_dlpack_device, METH_NOARGS,
     "__dlpack_device__($self)\n--\n\nReturn (1, 0), which is the CPU in DLPack."},
    {0},
};

static PyType_Slot tensor_slots[] = {
    {Py_tp_new, tensor_new},           {Py_tp_dealloc, tensor_dealloc}, {Py_bf_getbuffer, tensor_getbuffer},
    {Py_tp_getset, tensor_attributes}, {Py_tp_methods, tensor_methods}, {0},
};

int py_tensor_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.TensorBase", sizeof(Tensor), Py_TPFLAGS_BASETYPE, tensor_slots);
}
