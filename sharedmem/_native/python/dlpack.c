/* DLPack export. A capsule holds the block and no Python object, so its deleter needs neither the GIL
   nor an interpreter. */
#include "py.h"

#include "dlpack_abi.h"

#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"

enum { STREAM, MAX_VERSION, DL_DEVICE, COPY, PARAMETERS };
static PyObject *parameter_names[PARAMETERS];
static PyObject *cpu_device;

typedef struct {
    union {
        dl_legacy legacy;
        dl_versioned versioned;
    };
    int64_t shape_and_strides[];
} export;

static void delete_legacy(dl_legacy *managed) {
    pool_release(managed->owner);
    free(managed);
}

static void delete_versioned(dl_versioned *managed) {
    pool_release(managed->owner);
    free(managed);
}

/* A consumer renames the capsule, and from then on the deleter is its duty. */
static void drop_unconsumed(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (!name || name[0] != 'd') return;
    if (!strcmp(name, VERSIONED_NAME)) delete_versioned(PyCapsule_GetPointer(capsule, name));
    else if (!strcmp(name, LEGACY_NAME)) delete_legacy(PyCapsule_GetPointer(capsule, name));
}

int py_dlpack_code(PyArray_Descr *dtype) {
    if (!PyArray_ISNBO(dtype->byteorder)) return -1;
    int type = dtype->type_num;
    if (type == NPY_BOOL) return DL_BOOL;
    if (PyTypeNum_ISSIGNED(type)) return DL_INT;
    if (PyTypeNum_ISUNSIGNED(type)) return DL_UINT;
    if (type == NPY_HALF || type == NPY_FLOAT || type == NPY_DOUBLE) return DL_FLOAT;
    if (type == NPY_CFLOAT || type == NPY_CDOUBLE) return DL_COMPLEX;
    PyObject *name = PyType_GetName(dtype->typeobj);
    bool is_bfloat16 = name && PyUnicode_CompareWithASCIIString(name, "bfloat16") == 0;
    Py_XDECREF(name);
    PyErr_Clear();
    return is_bfloat16 ? DL_BFLOAT : -1;
}

static bool is_given(PyObject *value) { return value && value != Py_None; }

static bool parse_options(PyObject **values, bool *versioned, bool *copy) {
    if (is_given(values[STREAM]))
        return FAIL(PyExc_ValueError, "stream must be None: shared memory is exported as CPU memory");
    if (is_given(values[DL_DEVICE])) {
        int is_cpu = PyObject_RichCompareBool(values[DL_DEVICE], cpu_device, Py_EQ);
        if (!is_cpu)
            PyErr_Format(PyExc_BufferError, "cannot export to device %R, only to the CPU, (1, 0)", values[DL_DEVICE]);
        if (is_cpu <= 0) return false;
    }
    long major = 0;
    if (is_given(values[MAX_VERSION])) {
        if (!PyTuple_Check(values[MAX_VERSION]) || Py_SIZE(values[MAX_VERSION]) != 2)
            return FAIL(PyExc_TypeError, "max_version must be None or a tuple (major, minor)");
        major = PyLong_AsLong(PyTuple_GetItem(values[MAX_VERSION], 0));
        if (major == -1 && PyErr_Occurred()) return false;
    }
    int wants_copy = is_given(values[COPY]) ? PyObject_IsTrue(values[COPY]) : 0;
    *versioned = major >= DL_MAJOR;
    *copy = wants_copy > 0;
    return wants_copy >= 0;
}

static dl_tensor describe(const Tensor *source, void *data, int64_t *shape_and_strides) {
    int64_t *shape = shape_and_strides, *strides = shape + source->rank;
    /* Every type of DLPack's has a power of two for its size. */
    int item_bits = __builtin_ctzll((unsigned long long)PyDataType_ELSIZE(source->dtype));
    for (int i = 0; i < source->rank; i++) {
        shape[i] = source->shape[i];
        strides[i] = source->strides[i] >> item_bits;
    }
    return (dl_tensor){.data = data,
                       .device_type = DL_CPU,
                       .rank = source->rank,
                       .code = (uint8_t)source->dlpack_code,
                       .bits = (uint8_t)(8 * PyDataType_ELSIZE(source->dtype)),
                       .lanes = 1,
                       .shape = shape,
                       .strides = strides};
}

static PyObject *make_capsule(const Tensor *source, bool versioned, uint64_t flags) {
    export *made = malloc(sizeof *made + 2 * (size_t)source->rank * sizeof(int64_t));
    if (!made) return PyErr_NoMemory();
    block *held = source->lease->held;
    dl_tensor tensor = describe(source, source->lease->address, made->shape_and_strides);
    if (versioned) made->versioned = (dl_versioned){DL_MAJOR, DL_MINOR, held, delete_versioned, flags, tensor};
    else made->legacy = (dl_legacy){tensor, held, delete_legacy};
    PyObject *capsule = PyCapsule_New(made, versioned ? VERSIONED_NAME : LEGACY_NAME, drop_unconsumed);
    if (capsule) pool_retain(held);
    else free(made);
    return capsule;
}

PyObject *py_dlpack_export(Tensor *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *values[PARAMETERS];
    bool versioned, copy;
    if (!py_parse_call("__dlpack__", args, count, keywords, parameter_names, 0, PARAMETERS, values) ||
        !parse_options(values, &versioned, &copy))
        return NULL;
    if (self->dlpack_code < 0) return PyErr_Format(PyExc_BufferError, "DLPack has no type for %R", self->dtype);
    if (copy) {
        PyObject *duplicate = PyObject_CallMethod(py_hooks, "copy_tensor", "(O)", self);
        PyObject *capsule = duplicate ? make_capsule((Tensor *)duplicate, versioned, DL_IS_COPIED) : NULL;
        Py_XDECREF(duplicate);
        return capsule;
    }
    if (self->splits_items)
        return PyErr_Format(PyExc_BufferError, "DLPack counts strides in whole items, and these are not: use .numpy()");
    bool readonly = self->lease->held->home->map.readonly;
    if (readonly && !versioned)
        return PyErr_Format(PyExc_BufferError, "legacy DLPack cannot mark memory read-only: "
                                               "pass max_version=(1, 0) or copy=True");
    return make_capsule(self, versioned, readonly ? DL_READ_ONLY : 0);
}

PyObject *py_dlpack_device(PyObject *tensor, PyObject *unused) { return Py_NewRef(cpu_device); }

/* numpy refuses bfloat16, but imports the same bytes when they are called uint16. */
static PyObject *relabel_bfloat16(PyObject *module, PyObject *capsule) {
    dl_tensor *tensor = NULL;
    if (PyCapsule_IsValid(capsule, LEGACY_NAME)) {
        tensor = &((dl_legacy *)PyCapsule_GetPointer(capsule, LEGACY_NAME))->tensor;
    } else if (PyCapsule_IsValid(capsule, VERSIONED_NAME)) {
        dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED_NAME);
        if (managed->major == DL_MAJOR) tensor = &managed->tensor;
    }
    bool is_bfloat16 = tensor && tensor->code == DL_BFLOAT && tensor->bits == 16;
    if (is_bfloat16) tensor->code = DL_UINT;
    return PyBool_FromLong(is_bfloat16);
}

static PyMethodDef functions[] = {{"relabel_bfloat16", relabel_bfloat16, METH_O, NULL}, {0}};

int py_dlpack_start(PyObject *module) {
    const char *names[PARAMETERS] = {"stream", "max_version", "dl_device", "copy"};
    for (int i = 0; i < PARAMETERS; i++)
        if (!(parameter_names[i] = PyUnicode_InternFromString(names[i]))) return -1;
    cpu_device = Py_BuildValue("ii", DL_CPU, 0);
    return cpu_device ? PyModule_AddFunctions(module, functions) : -1;
}
