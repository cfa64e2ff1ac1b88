/* numpy arrays over leases: empty, zeros, and where an array lies. */
#include "py.h"

enum { SHAPE, DTYPE, ALIGNMENT, PARAMETERS };
static PyObject *parameter_names[PARAMETERS];

PyObject *py_array_over(Lease *lease, PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides) {
    int flags = lease->held->home->map.readonly ? NPY_ARRAY_CARRAY_RO : NPY_ARRAY_CARRAY;
    Py_INCREF((PyObject *)dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, lease->address, flags, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef((PyObject *)lease)) < 0) Py_CLEAR(array);
    return array;
}

static PyObject *new_array(const char *function, bool zeroed, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords) {
    PyObject *values[PARAMETERS];
    if (!py_parse_call(function, args, count, keywords, parameter_names, 2, PARAMETERS, values)) return NULL;
    if (!values[SHAPE]) return PyErr_Format(PyExc_TypeError, "%s() needs a shape", function);
    pool_request request = {.zeroed = zeroed};
    py_layout layout;
    if (!py_parse_alignment(values[ALIGNMENT], &request.alignment) ||
        !py_parse_layout(values[SHAPE], values[DTYPE], &layout))
        return NULL;

    request.nbytes = layout.nbytes;
    request.layout = py_hash_layout(&layout);
    block *fresh = py_allocate(&request);
    PyObject *lease = fresh ? py_lease_new(fresh, fresh->address, fresh->nbytes) : NULL;
    PyObject *array = lease ? py_array_over((Lease *)lease, layout.dtype, layout.rank, layout.shape, NULL) : NULL;
    Py_XDECREF(lease);
    Py_DECREF(layout.dtype);
    return array;
}

static PyObject *empty(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    return new_array("empty", false, args, count, keywords);
}

static PyObject *zeros(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    return new_array("zeros", true, args, count, keywords);
}

static PyArrayObject *checked_array(PyObject *argument) {
    if (PyArray_Check(argument)) return (PyArrayObject *)argument;
    PyErr_SetString(PyExc_TypeError, "expected a numpy array");
    return NULL;
}

static PyObject *address_of(PyObject *module, PyObject *argument) {
    PyArrayObject *array = checked_array(argument);
    return array ? PyLong_FromVoidPtr(PyArray_DATA(array)) : NULL;
}

static PyObject *locate(PyObject *module, PyObject *argument) {
    PyArrayObject *array = checked_array(argument);
    if (!array) return NULL;
    uintptr_t lowest = (uintptr_t)PyArray_DATA(array);
    size_t nbytes = PyArray_SIZE(array) ? (size_t)PyArray_ITEMSIZE(array) : 0;
    for (int i = 0; nbytes && i < PyArray_NDIM(array); i++) {
        npy_intp reach = (PyArray_DIM(array, i) - 1) * PyArray_STRIDE(array, i);
        if (reach < 0) lowest -= (size_t)-reach;
        nbytes += (size_t)(reach < 0 ? -reach : reach);
    }
    os_mapping map;
    if (!pool_locate((void *)lowest, nbytes, &map)) Py_RETURN_NONE;
    return Py_BuildValue("innn", map.fd, (Py_ssize_t)(lowest - (uintptr_t)map.base), (Py_ssize_t)nbytes,
                         (Py_ssize_t)map.size);
}

static PyObject *block_around(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "block_around() takes an array and what to call it");
    PyArrayObject *array = checked_array(args[0]);
    if (!array) return NULL;
    char *address = PyArray_DATA(array);
    os_mapping map;
    if (!pool_locate(address, 0, &map)) Py_RETURN_NONE;
    size_t nbytes = (size_t)PyArray_NBYTES(array);
    small_cache_flush();
    block *found = pool_block_at(address);
    if (found && nbytes <= found->nbytes - (size_t)(address - found->address))
        return py_lease_new(found, found->address, found->nbytes);
    if (found) py_release(found);
    return PyErr_Format(PyExc_ValueError, "%S lies in shared memory that is freed, or runs past the end of its buffer",
                        args[1]);
}

#define ARGUMENTS_DOC \
    "\n\nArgs:\n" \
    "    shape: Its shape.\n" \
    "    dtype: The type of its items.\n" \
    "    alignment: A power of two up to 2**30. The address is a multiple of it, and of 256."

static PyMethodDef functions[] = {
    {"empty", AS_METHOD(empty), METH_FASTCALL | METH_KEYWORDS,
     "empty(shape, dtype='float64', *, alignment=256)\n--\n\n"
     "Return a new numpy array in shared memory. Its contents are arbitrary." ARGUMENTS_DOC},
    {"zeros", AS_METHOD(zeros), METH_FASTCALL | METH_KEYWORDS,
     "zeros(shape, dtype='float64', *, alignment=256)\n--\n\n"
     "Return a new numpy array in shared memory, filled with zeros." ARGUMENTS_DOC},
    {"address_of", address_of, METH_O, "address_of(array, /)\n--\n\nReturn the address of a numpy array's first item."},
    {"block_around", AS_METHOD(block_around), METH_FASTCALL,
     "block_around(array, what, /)\n--\n\n"
     "Return a lease on the live block that a contiguous array lies in, or None if it is ordinary memory."},
    {"locate", locate, METH_O, NULL},
    {0},
};

int py_array_start(PyObject *module) {
    const char *names[PARAMETERS] = {"shape", "dtype", "alignment"};
    for (int i = 0; i < PARAMETERS; i++)
        if (!(parameter_names[i] = PyUnicode_InternFromString(names[i]))) return -1;
    return PyModule_AddFunctions(module, functions);
}
