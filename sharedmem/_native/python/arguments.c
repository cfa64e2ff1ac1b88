/* Turns Python arguments into checked sizes, shapes and dtypes. */
#include "py.h"

static PyObject *known_dtypes;

static int position_of(PyObject *keyword, PyObject *const *names, int total) {
    for (int i = 0; i < total; i++)
        if (names[i] == keyword) return i;
    for (int i = 0; i < total; i++)
        if (PyUnicode_Compare(names[i], keyword) == 0) return i;
    return -1;
}

bool py_parse_call(const char *function, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                   PyObject *const *names, int positional, int total, PyObject **values) {
    if (count > positional)
        return FAIL(PyExc_TypeError, "%s() takes at most %d positional arguments", function, positional);
    for (int i = 0; i < total; i++) values[i] = i < count ? args[i] : NULL;
    Py_ssize_t keyword_count = keywords ? Py_SIZE(keywords) : 0;
    for (Py_ssize_t k = 0; k < keyword_count; k++) {
        PyObject *keyword = PyTuple_GetItem(keywords, k);
        int position = position_of(keyword, names, total);
        if (position < 0 || values[position])
            return FAIL(PyExc_TypeError, "%s() got an unexpected or repeated argument %R", function, keyword);
        values[position] = args[count + k];
    }
    return true;
}

bool py_parse_size(PyObject *value, const char *what, size_t *out) {
    if (!PyLong_CheckExact(value) && (!PyIndex_Check(value) || PyBool_Check(value)))
        return FAIL(PyExc_TypeError, "%s must be an integer, not %R", what, value);
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (number >= 0) {
        *out = (size_t)number;
        return true;
    }
    if (overflow > 0) return FAIL(PyExc_ValueError, "%s is too large: it must be below 2**63", what);
    return !PyErr_Occurred() && FAIL(PyExc_ValueError, "%s cannot be negative, but is %R", what, value);
}

bool py_parse_alignment(PyObject *value, size_t *out) {
    *out = TLSF_GRANULE;
    if (!value) return true;
    if (!py_parse_size(value, "alignment", out)) return false;
    if (*out && !(*out & (*out - 1)) && *out <= POOL_MAX_ALIGNMENT) return true;
    return FAIL(PyExc_ValueError, "alignment must be a power of two from 1 to 2**30, not %R", value);
}

int py_address_converter(PyObject *value, void *out) {
    size_t address;
    if (!py_parse_size(value, "an address", &address)) return 0;
    *(char **)out = (char *)address;
    return 1;
}

static PyArray_Descr *parse_dtype(PyObject *spelling) {
    if (!spelling) return PyArray_DescrFromType(NPY_DOUBLE);
    bool is_name = PyUnicode_CheckExact(spelling) || PyType_CheckExact(spelling);
    PyObject *found = is_name ? PyDict_GetItem(known_dtypes, spelling) : NULL;
    if (found) return (PyArray_Descr *)Py_NewRef(found);

    found = PyArray_DescrCheck(spelling) ? Py_NewRef(spelling)
                                         : PyObject_CallMethod(py_hooks, "resolve_dtype", "(O)", spelling);
    if (!found) return NULL;
    PyArray_Descr *dtype = (PyArray_Descr *)found;
    if (PyDataType_REFCHK(dtype) || PyDataType_ELSIZE(dtype) <= 0 || PyDataType_HASSUBARRAY(dtype)) {
        PyErr_Format(PyExc_TypeError,
                     "dtype %R cannot live in shared memory: its items must have a fixed size, no shape "
                     "of their own and no Python objects",
                     found);
        Py_DECREF(found);
        return NULL;
    }
    /* Strings and records have endless spellings, and a record's field names can change. */
    if (is_name && !PyDataType_ISFLEXIBLE(dtype) && PyDict_SetItem(known_dtypes, spelling, found) < 0) PyErr_Clear();
    return dtype;
}

static bool parse_shape(PyObject *shape, py_layout *out) {
    size_t extent;
    if (PyLong_CheckExact(shape) || (!PyTuple_CheckExact(shape) && !PySequence_Check(shape))) {
        if (!py_parse_size(shape, "a dimension", &extent)) return false;
        out->rank = 1;
        out->shape[0] = (npy_intp)extent;
        return true;
    }
    PyObject *extents = PyTuple_CheckExact(shape) ? Py_NewRef(shape) : PySequence_Tuple(shape);
    if (!extents) return false;
    bool is_good = Py_SIZE(extents) <= NPY_MAXDIMS;
    if (is_good) out->rank = (int)Py_SIZE(extents);
    else PyErr_Format(PyExc_ValueError, "a shape has at most %d dimensions", NPY_MAXDIMS);
    for (int i = 0; is_good && i < out->rank; i++) {
        is_good = py_parse_size(PyTuple_GetItem(extents, i), "a dimension", &extent);
        if (is_good) out->shape[i] = (npy_intp)extent;
    }
    Py_DECREF(extents);
    return is_good;
}

bool py_parse_layout(PyObject *shape, PyObject *dtype, py_layout *out) {
    if (!parse_shape(shape, out) || !(out->dtype = parse_dtype(dtype))) return false;
    /* Strides must fit even when a zero elsewhere makes the array empty. */
    npy_intp nbytes = PyDataType_ELSIZE(out->dtype);
    bool is_empty = false;
    for (int i = 0; i < out->rank; i++) {
        if (!out->shape[i]) is_empty = true;
        else if (__builtin_mul_overflow(nbytes, out->shape[i], &nbytes)) {
            PyErr_Format(PyExc_ValueError, "shape %R is too large: its size in bytes overflows", shape);
            Py_DECREF(out->dtype);
            return false;
        }
    }
    out->nbytes = is_empty ? 0 : (size_t)nbytes;
    return true;
}

static PyObject *layout(PyObject *module, PyObject *args) {
    PyObject *shape, *dtype;
    py_layout parsed;
    if (!PyArg_ParseTuple(args, "OO", &shape, &dtype) || !py_parse_layout(shape, dtype, &parsed)) return NULL;
    return Py_BuildValue("NNn", PyArray_IntTupleFromIntp(parsed.rank, parsed.shape), parsed.dtype,
                         (Py_ssize_t)parsed.nbytes);
}

static PyObject *checked_size(PyObject *module, PyObject *args) {
    PyObject *value;
    const char *what;
    size_t size;
    if (!PyArg_ParseTuple(args, "Os", &value, &what) || !py_parse_size(value, what, &size)) return NULL;
    return PyLong_FromSize_t(size);
}

static PyObject *checked_alignment(PyObject *module, PyObject *value) {
    size_t alignment;
    return py_parse_alignment(value, &alignment) ? PyLong_FromSize_t(alignment) : NULL;
}

static PyMethodDef functions[] = {
    {"layout", layout, METH_VARARGS,
     "layout(shape, dtype, /)\n--\n\nCheck a shape and a dtype, and return them with the size in bytes."},
    {"checked_size", checked_size, METH_VARARGS, NULL},
    {"checked_alignment", checked_alignment, METH_O, NULL},
    {0},
};

int py_arguments_start(PyObject *module) {
    known_dtypes = PyDict_New();
    return known_dtypes ? PyModule_AddFunctions(module, functions) : -1;
}
