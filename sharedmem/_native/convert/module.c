/* sharedmem._convert: numpy arrays as jobs for the kernels. _memory/conversion.py explains what this declines. */
#include "../extension.h"

#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#include "frame.h"

/* Beside convert_run's own results. Nothing has been written. */
enum { CONVERT_UNSUITABLE = 256 };
/* Handing the GIL over and waiting for it takes longer than converting fewer items than this. */
enum { LEAST_ITEMS_WITHOUT_GIL = 4096 };

static const convert_path *chosen_path;

static bool is_bfloat16(PyArray_Descr *dtype) {
    static int known_number = -1;
    if (known_number < 0 && PyDataType_ISUSERDEF(dtype) && PyDataType_ELSIZE(dtype) == 2) {
        PyObject *name = PyType_GetName(dtype->typeobj);
        if (!name) PyErr_Clear();
        else if (PyUnicode_CompareWithASCIIString(name, "bfloat16") == 0) known_number = dtype->type_num;
        Py_XDECREF(name);
    }
    return known_number >= 0 && dtype->type_num == known_number;
}

/* ITEM_TYPES if there is no kernel for it. */
static item_type type_of(PyArrayObject *array) {
    int number = PyArray_TYPE(array);
    npy_intp size = PyArray_ITEMSIZE(array);
    if (PyTypeNum_ISSIGNED(number)) return size == 1 ? I8 : size == 2 ? I16 : size == 4 ? I32 : I64;
    if (PyTypeNum_ISUNSIGNED(number)) return size == 1 ? U8 : size == 2 ? U16 : size == 4 ? U32 : U64;
    switch (number) {
    case NPY_BOOL: return BOOL;
    case NPY_HALF: return F16;
    case NPY_FLOAT: return F32;
    case NPY_DOUBLE: return F64;
    default: return is_bfloat16(PyArray_DESCR(array)) ? BF16 : ITEM_TYPES;
    }
}

static bool has_kernels(formula wanted, item_type from, item_type to) {
    if (from == ITEM_TYPES || to == ITEM_TYPES) return false;
    if (wanted == QUANTIZE) return to <= I16 || to == U32 || to == I32;
    if (wanted == DEQUANTIZE) return from <= I16 || (from >= U32 && from <= I64);
    return true;
}

static bool describe(convert_job *job, PyObject *source_object, PyObject *target_object) {
    if (!PyArray_CheckExact(source_object) || !PyArray_CheckExact(target_object)) return false;
    PyArrayObject *source = (PyArrayObject *)source_object, *target = (PyArrayObject *)target_object;
    job->from = type_of(source);
    job->to = type_of(target);
    job->rank = PyArray_NDIM(target);
    if (!has_kernels(job->formula, job->from, job->to) || job->rank > CONVERT_MAX_RANK ||
        !PyArray_SAMESHAPE(source, target) || (job->formula != FIND_NAN && !PyArray_ISWRITEABLE(target)))
        return false;
    job->source_is_swapped = PyArray_ISBYTESWAPPED(source);
    job->target_is_swapped = PyArray_ISBYTESWAPPED(target);
    job->data[SOURCE] = PyArray_BYTES(source);
    job->data[TARGET] = PyArray_BYTES(target);
    for (int i = 0; i < job->rank; i++)
        job->axes[i] = (convert_axis){PyArray_DIM(target, i), {PyArray_STRIDE(source, i), PyArray_STRIDE(target, i)}};
    return true;
}

typedef struct {
    union {
        float narrow;
        double wide;
    } number;
    PyObject *array; /* our own copy, so that it cannot overlap the target */
} coefficient;

/* False, perhaps with an exception, unless it is a float or an array that broadcasts along one axis. */
static bool describe_coefficient(convert_job *job, int operand, PyObject *given, coefficient *held) {
    bool is_narrow = convert_working_type(job->formula, job->from, job->to) == F32;
    if (PyFloat_Check(given) || PyLong_CheckExact(given)) {
        double number = PyFloat_AsDouble(given);
        if (is_narrow) held->number.narrow = (float)number;
        else held->number.wide = number;
        job->data[operand] = (char *)&held->number;
        return !PyErr_Occurred();
    }
    if (!PyArray_CheckExact(given) || type_of((PyArrayObject *)given) == ITEM_TYPES) return false;
    held->array = PyArray_FromArray((PyArrayObject *)given, PyArray_DescrFromType(is_narrow ? NPY_FLOAT : NPY_DOUBLE),
                                    NPY_ARRAY_CARRAY | NPY_ARRAY_FORCECAST | NPY_ARRAY_ENSURECOPY);
    PyArrayObject *array = (PyArrayObject *)held->array;
    if (!array || PyArray_NDIM(array) > job->rank) return false;
    job->data[operand] = PyArray_BYTES(array);
    convert_axis *axes = job->axes + job->rank - PyArray_NDIM(array);
    int varying = 0;
    for (int i = 0; i < PyArray_NDIM(array); i++) {
        if (PyArray_DIM(array, i) == 1) continue;
        if (PyArray_DIM(array, i) != axes[i].length || ++varying > 1) return false;
        axes[i].stride[operand] = PyArray_ITEMSIZE(array);
    }
    return true;
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 6) return PyErr_Format(PyExc_TypeError, "run() takes 6 arguments, not %zd", count);
    long wanted = PyLong_AsLong(args[0]), waived = PyLong_AsLong(args[5]);
    if (PyErr_Occurred()) return NULL;
    if (wanted < CAST || wanted > FIND_NAN) return PyErr_Format(PyExc_ValueError, "there is no formula %ld", wanted);

    convert_job job;
    job.formula = (formula)wanted;
    coefficient scale = {0}, bias = {0};
    int result = CONVERT_UNSUITABLE;
    if (describe(&job, args[1], args[2]) && describe_coefficient(&job, SCALE, args[3], &scale) &&
        describe_coefficient(&job, BIAS, args[4], &bias)) {
        const convert_path *path = chosen_path;
        PyThreadState *state =
            PyArray_SIZE((PyArrayObject *)args[2]) >= LEAST_ITEMS_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
        result = convert_run(path, &job, (int)waived);
        if (state) PyEval_RestoreThread(state);
    }
    Py_XDECREF(scale.array);
    Py_XDECREF(bias.array);
    if (result == CONVERT_NO_MEMORY) return PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyLong_FromLong(result);
}

static bool is_inside(const frame_box *box, ptrdiff_t width, ptrdiff_t height) {
    return 0 <= box->left && box->left < box->right && box->right <= width && 0 <= box->top && box->top < box->bottom &&
           box->bottom <= height;
}

static bool describe_components(frame_job *job, PyObject *components) {
    Py_ssize_t count = PyTuple_Size(components);
    if (count != 3 && (count != 1 || job->is_yuv)) return false;
    job->components = (int)count;
    for (int i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(components, i);
        PyArrayObject *array = (PyArrayObject *)item;
        if (!PyArray_Check(item) || PyArray_NDIM(array) != 2 || type_of(array) != U8) return false;
        ptrdiff_t height = PyArray_DIM(array, 0), width = PyArray_DIM(array, 1);
        if (width > FRAME_MAX_SIDE || height > FRAME_MAX_SIDE ||
            !is_inside(&job->from, width << (i ? job->halves_columns : 0), height << (i ? job->halves_rows : 0)))
            return false;
        /* An axis of one item may have any stride at all. */
        job->source[i] = (frame_plane){PyArray_BYTES(array), height > 1 ? PyArray_STRIDE(array, 0) : 0,
                                       width > 1 ? PyArray_STRIDE(array, 1) : 0};
    }
    return true;
}

static bool describe_channels(frame_job *job, PyArrayObject *out) {
    if (PyArray_NDIM(out) != 3 || !PyArray_ISWRITEABLE(out)) return false;
    const npy_intp *shape = PyArray_DIMS(out), *strides = PyArray_STRIDES(out);
    job->type = type_of(out);
    job->target_is_swapped = PyArray_ISBYTESWAPPED(out);
    job->channels = shape[0] == 3 ? 3 : 1;
    job->height = shape[1];
    job->width = shape[2];
    if (shape[0] != job->channels || job->width > FRAME_MAX_SIDE || job->height > FRAME_MAX_SIDE) return false;
    for (int i = 0; i < job->channels; i++)
        job->target[i] = (frame_plane){PyArray_BYTES(out) + i * strides[0], job->height > 1 ? strides[1] : 0,
                                       job->width > 1 ? strides[2] : 0};
    return (job->type <= U16 || job->type == F16 || job->type == F32) && is_inside(&job->to, job->width, job->height);
}

#define BOX_FIELDS(box) &(box).left, &(box).top, &(box).right, &(box).bottom
#define THREE(numbers) &(numbers)[0], &(numbers)[1], &(numbers)[2]

static PyObject *run_frame(PyObject *module, PyObject *args) {
    frame_job job;
    PyObject *components, *out;
    int is_yuv, is_full_range, is_bgr;
    if (!PyArg_ParseTuple(args, "O!(ppp)(dd)p(nnnn)O!p(nnnn)(fff)(fff)(fff)", &PyTuple_Type, &components, &is_yuv,
                          &job.halves_columns, &job.halves_rows, &job.red_share, &job.blue_share, &is_full_range,
                          BOX_FIELDS(job.from), &PyArray_Type, &out, &is_bgr, BOX_FIELDS(job.to), THREE(job.scale),
                          THREE(job.bias), THREE(job.fill)))
        return NULL;
    job.is_yuv = is_yuv, job.is_full_range = is_full_range, job.is_bgr = is_bgr;
    if (!describe_components(&job, components))
        return PyErr_Format(PyExc_ValueError, "the frame's planes were changed, or have a side of over %d pixels",
                            FRAME_MAX_SIDE);
    if (!describe_channels(&job, (PyArrayObject *)out))
        return PyErr_Format(PyExc_ValueError, "out was changed, or has a side of over %d pixels", FRAME_MAX_SIDE);
    const convert_path *path = chosen_path;
    PyThreadState *state =
        job.channels * job.width * job.height >= LEAST_ITEMS_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    bool is_done = frame_run(path, &job);
    if (state) PyEval_RestoreThread(state);
    return is_done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *takes(PyObject *module, PyObject *array) {
    return PyBool_FromLong(PyArray_Check(array) && type_of((PyArrayObject *)array) != ITEM_TYPES);
}

static PyObject *report_overflow(PyObject *module, PyObject *unused) {
    if (PyUFunc_GiveFloatingpointErrors("convert", NPY_FPE_OVERFLOW) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *paths(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && convert_path_at(i); i++) {
        PyObject *name = PyUnicode_FromString(convert_path_name(convert_path_at(i)));
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *use_path(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = 0; convert_path_at(i); i++) {
        if (strcmp(name, convert_path_name(convert_path_at(i))) != 0) continue;
        chosen_path = convert_path_at(i);
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_ValueError, "this processor has no path %s", name);
}

static PyMethodDef functions[] = {
    {"run", AS_METHOD(run), METH_FASTCALL, NULL},
    {"run_frame", run_frame, METH_VARARGS, NULL},
    {"takes", takes, METH_O, NULL},
    {"report_overflow", report_overflow, METH_NOARGS, NULL},
    {"paths", paths, METH_NOARGS, NULL},
    {"use_path", use_path, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "sharedmem._convert", .m_size = -1,
                                 .m_methods = functions};

#define ADD_FORMULA(name) PyModule_AddIntConstant(module, #name, name)
#define ADD_RESULT(name) PyModule_AddIntConstant(module, #name, CONVERT_##name)

PyMODINIT_FUNC PyInit__convert(void) {
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0) return NULL;
    chosen_path = convert_path_at(0);
    PyObject *module = PyModule_Create(&definition);
    if (module && (ADD_FORMULA(CAST) || ADD_FORMULA(AFFINE) || ADD_FORMULA(QUANTIZE) || ADD_FORMULA(DEQUANTIZE) ||
                   ADD_FORMULA(FIND_NAN) || ADD_RESULT(NAN) || ADD_RESULT(OVERFLOW) || ADD_RESULT(UNDERFLOW) ||
                   ADD_RESULT(INVALID) || ADD_RESULT(OPERANDS_MAY_OVERLAP) || ADD_RESULT(TARGET_MAY_REPEAT) ||
                   ADD_RESULT(IN_PLACE) || ADD_RESULT(UNSUITABLE)))
        Py_CLEAR(module);
    return module;
}
