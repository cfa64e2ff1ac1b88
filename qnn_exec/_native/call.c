/* A graph's execute call over a ready-made tensor array. Every method needs the context's gate.

   try_run is Graph.run for the common case: every array is as the graph wants it, and registered already
   if the backend takes handles. On anything else it does nothing, and _graph.py converts, registers or
   explains. */
#include "py.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "qnn_abi.h"

typedef struct {
    PyObject *name, *shape, *dtype;
    PyObject *handles; /* address -> handle for this shape and type; None if the backend takes none */
    PyObject *array;   /* owned during try_run */
} slot;

typedef struct {
    char *start, *end;
} extent;

typedef struct {
    PyObject_HEAD
    qnn_execute execute;
    void **graph;        /* where the session keeps the graph's handle */
    qnn_tensor *tensors; /* inputs, then outputs */
    uint32_t input_count, count;
    slot *slots;
    extent *extents;
    PyObject *empty, *view_of;
    PyObject *arguments; /* owns everything that the fields above borrow */
} Call;

static PyObject *call_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    unsigned long long execute, graph, tensors;
    PyObject *owner, *slots;
    Call *self = (Call *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "KKKOIO!OO", &execute, &graph, &tensors, &owner, &self->input_count,
                          &PyTuple_Type, &slots, &self->empty, &self->view_of))
        goto failed;
    self->execute = (qnn_execute)execute;
    self->graph = (void **)graph;
    self->tensors = (qnn_tensor *)tensors;
    self->count = (uint32_t)Py_SIZE(slots);
    self->slots = PyMem_Calloc(self->count, sizeof *self->slots);
    self->extents = PyMem_Calloc(self->count, sizeof *self->extents);
    if (!self->slots || !self->extents) {
        PyErr_NoMemory();
        goto failed;
    }
    for (uint32_t i = 0; i < self->count; i++) {
        slot *place = &self->slots[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(slots, i), "UOO!O", &place->name, &place->shape,
                              &PyArrayDescr_Type, &place->dtype, &place->handles))
            goto failed;
    }
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

static void call_dealloc(Call *self) {
    PyMem_Free(self->slots);
    PyMem_Free(self->extents);
    Py_DECREF(self->arguments);
    free_instance((PyObject *)self);
}

static qnn_status execute(Call *self, void *profile) {
    qnn_status status;
    Py_BEGIN_ALLOW_THREADS
    status = self->execute(*self->graph, self->tensors, self->input_count, self->tensors + self->input_count,
                           self->count - self->input_count, profile, NULL);
    Py_END_ALLOW_THREADS
    return status;
}

static PyObject *call_execute(Call *self, PyObject *const *args, Py_ssize_t count) {
    void *profile = count ? PyLong_AsVoidPtr(args[0]) : NULL;
    if (count && PyErr_Occurred()) return NULL;
    return PyLong_FromUnsignedLongLong(execute(self, profile));
}

static bool fits(PyArrayObject *array, const slot *place, const qnn_tensor *tensor, int flags) {
    if ((PyObject *)PyArray_DESCR(array) != place->dtype &&
        !PyArray_EquivTypes(PyArray_DESCR(array), (PyArray_Descr *)place->dtype))
        return false;
    if (!PyArray_CHKFLAGS(array, flags) || PyArray_NDIM(array) != (int)tensor->rank) return false;
    for (uint32_t i = 0; i < tensor->rank; i++)
        if (PyArray_DIM(array, (int)i) != tensor->dimensions[i]) return false;
    return true;
}

static bool point_at_array(Call *self, uint32_t i) {
    slot *place = &self->slots[i];
    qnn_tensor *tensor = &self->tensors[i];
    PyArrayObject *array = (PyArrayObject *)place->array;
    if (!fits(array, place, tensor, i < self->input_count ? NPY_ARRAY_CARRAY_RO : NPY_ARRAY_CARRAY)) return false;
    if (place->handles == Py_None) {
        tensor->memory_type = QNN_RAW_MEMORY;
        tensor->memory = PyArray_DATA(array);
        return true;
    }
    PyObject *address = PyLong_FromVoidPtr(PyArray_DATA(array));
    PyObject *handle = address ? PyDict_GetItemWithError(place->handles, address) : NULL;
    Py_XDECREF(address);
    if (!handle) return false;
    tensor->memory_type = QNN_HANDLE_MEMORY;
    tensor->memory = PyLong_AsVoidPtr(handle);
    return true;
}

static PyObject *as_array(Call *self, PyObject *given) {
    if (PyArray_CheckExact(given)) return Py_NewRef(given);
    Py_INCREF(given);
    PyObject *view = PyObject_CallFunctionObjArgs(self->view_of, given, NULL);
    Py_DECREF(given);
    if (view && !PyArray_CheckExact(view)) Py_CLEAR(view);
    return view;
}

static bool gather_arrays(Call *self, PyObject *inputs, PyObject *out) {
    if (!PyDict_CheckExact(inputs) || PyDict_Size(inputs) != self->input_count) return false;
    if (out != Py_None && !PyDict_CheckExact(out)) return false;
    Py_ssize_t outputs_given = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        slot *place = &self->slots[i];
        bool is_input = i < self->input_count;
        PyObject *source = is_input ? inputs : out;
        PyObject *given = source == Py_None ? NULL : PyDict_GetItem(source, place->name);
        outputs_given += given && !is_input;
        if (given) place->array = as_array(self, given);
        else if (!is_input) place->array = PyObject_CallFunctionObjArgs(self->empty, place->shape, place->dtype, NULL);
        if (!place->array) return false;
    }
    return out == Py_None || outputs_given == PyDict_Size(out);
}

static int by_start(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const extent *)left)->start, b = (uintptr_t)((const extent *)right)->start;
    return (a > b) - (a < b);
}

static bool outputs_overlap(Call *self) {
    uint32_t count = self->count - self->input_count;
    for (uint32_t i = 0; i < count; i++) {
        char *start = PyArray_DATA((PyArrayObject *)self->slots[self->input_count + i].array);
        self->extents[i] = (extent){start, start + self->tensors[self->input_count + i].nbytes};
    }
    qsort(self->extents, count, sizeof *self->extents, by_start);
    for (uint32_t i = 1; i < count; i++)
        if (self->extents[i].start < self->extents[i - 1].end) return true;
    return false;
}

static PyObject *outputs_by_name(Call *self) {
    PyObject *outputs = PyDict_New();
    for (uint32_t i = self->input_count; outputs && i < self->count; i++)
        if (PyDict_SetItem(outputs, self->slots[i].name, self->slots[i].array) < 0) Py_CLEAR(outputs);
    return outputs;
}

/* Returns the outputs, QNN's status if the run failed, or None if it was not tried. */
static PyObject *call_try_run(Call *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "try_run takes inputs and out");
    /* Gathering may run Python code, so the arrays are only checked once all of it is over. */
    bool ready = gather_arrays(self, args[0], args[1]);
    for (uint32_t i = 0; ready && i < self->count; i++) ready = point_at_array(self, i);
    PyObject *result = NULL;
    if (ready && (args[1] == Py_None || !outputs_overlap(self))) {
        qnn_status status = execute(self, NULL);
        result = status ? PyLong_FromUnsignedLongLong(status) : outputs_by_name(self);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
        /* The careful path meets the same error, and can name the tensor. */
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    for (uint32_t i = self->count; i > 0; i--) Py_CLEAR(self->slots[i - 1].array);
    return result;
}

static PyMethodDef call_methods[] = {
    {"execute", AS_METHOD(call_execute), METH_FASTCALL, NULL},
    {"try_run", AS_METHOD(call_try_run), METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot call_slots[] = {
    {Py_tp_new, call_new},
    {Py_tp_dealloc, call_dealloc},
    {Py_tp_methods, call_methods},
    {0},
};

static PyType_Spec call_spec = {"qnn_exec._core.Call", sizeof(Call), 0, Py_TPFLAGS_IMMUTABLETYPE, call_slots};

int call_start(PyObject *module) { return PyArray_ImportNumPyAPI() < 0 ? -1 : add_type(module, &call_spec); }
