/* Graph.run for the common case: one part, and every array as the graph wants it, apart from the others, and
   registered already if the backend takes handles. On anything else it does nothing, and graph.py converts,
   registers or explains. */
#include "py.h"

#include <numpy/arrayobject.h>

/* An input or output of the graph. */
typedef struct {
    PyObject *name, *shape;
    PyArray_Descr *dtype;
    PyObject *allocate;
} spec;

typedef struct {
    PyObject_HEAD
    NpuCall *call;
    spec *specs; /* inputs, then outputs */
    uint32_t *spec_of_port;
    uint32_t input_count, count;
    int takes_handles;
    PyObject *view_of, *block_around, *lease_type;
    PyObject *arguments; /* owns everything that the fields above borrow */
} FastRun;

/* What one run was given for a spec. */
typedef struct {
    PyArrayObject *array;
    char *start, *end;
    bool is_shared, is_output;
} argument;

static bool read_specs(FastRun *self, PyObject *specs, PyObject *positions) {
    self->count = (uint32_t)Py_SIZE(specs);
    self->specs = PyMem_Calloc(self->count, sizeof *self->specs);
    self->spec_of_port = PyMem_Calloc(self->call->count, sizeof *self->spec_of_port);
    if (!self->specs || !self->spec_of_port) return PyErr_NoMemory();
    for (uint32_t i = 0; i < self->count; i++) {
        spec *wanted = &self->specs[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(specs, i), "UO!O!O", &wanted->name, &PyTuple_Type, &wanted->shape,
                              &PyArrayDescr_Type, &wanted->dtype, &wanted->allocate))
            return false;
    }
    for (uint32_t i = 0; i < self->call->count; i++) {
        PyObject *position = PyTuple_GetItem(positions, i);
        if (!position || !PyArg_Parse(position, "I", &self->spec_of_port[i])) return false;
    }
    return true;
}

static PyObject *fast_run_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *specs, *positions;
    FastRun *self = (FastRun *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!O!IO!pOOO", NpuCall_Type, &self->call, &PyTuple_Type, &specs, &self->input_count,
                          &PyTuple_Type, &positions, &self->takes_handles, &self->view_of, &self->block_around,
                          &self->lease_type) ||
        !read_specs(self, specs, positions))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void fast_run_dealloc(FastRun *self) {
    PyMem_Free(self->specs);
    PyMem_Free(self->spec_of_port);
    Py_DECREF(self->arguments);
    free_instance((PyObject *)self);
}

/* ---- Without the lock: this may run Python code, and may wait for memory ---- */

static bool has_a_lease(FastRun *self, PyArrayObject *array) {
    PyObject *base = PyArray_BASE(array);
    while (base && PyArray_CheckExact(base)) base = PyArray_BASE((PyArrayObject *)base);
    return base && (PyObject *)Py_TYPE(base) == self->lease_type;
}

static bool take_given(FastRun *self, PyObject *given, const spec *wanted, argument *taken) {
    Py_INCREF(given);
    PyObject *view =
        PyArray_CheckExact(given) ? Py_NewRef(given) : PyObject_CallFunctionObjArgs(self->view_of, given, NULL);
    Py_DECREF(given);
    taken->array = (PyArrayObject *)view;
    if (!view || !PyArray_CheckExact(view)) return false;
    if (has_a_lease(self, taken->array)) return taken->is_shared = true;
    PyObject *block = PyObject_CallFunctionObjArgs(self->block_around, view, wanted->name, NULL);
    taken->is_shared = block != Py_None;
    Py_XDECREF(block);
    return block != NULL;
}

static bool gather(FastRun *self, PyObject *inputs, PyObject *out, bool needs_shared, argument *arguments) {
    if (!PyDict_CheckExact(inputs) || PyDict_Size(inputs) != self->input_count) return false;
    if (out != Py_None && !PyDict_CheckExact(out)) return false;
    Py_ssize_t outputs_given = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        const spec *wanted = &self->specs[i];
        argument *taken = &arguments[i];
        taken->is_output = i >= self->input_count;
        PyObject *source = taken->is_output ? out : inputs;
        PyObject *given = source == Py_None ? NULL : PyDict_GetItem(source, wanted->name);
        if (given ? !take_given(self, given, wanted, taken) || (needs_shared && !taken->is_shared) : !taken->is_output)
            return false;
        outputs_given += given && taken->is_output;
    }
    if (out != Py_None && outputs_given != PyDict_Size(out)) return false;
    for (uint32_t i = self->input_count; i < self->count; i++) {
        if (arguments[i].array) continue;
        arguments[i].array = (PyArrayObject *)PyObject_CallNoArgs(self->specs[i].allocate);
        if (!arguments[i].array) return false;
        arguments[i].is_shared = true;
    }
    return true;
}

/* ---- With the lock: no Python code runs, so the arrays stay as they are found ---- */

static bool fits(argument *taken, const spec *wanted) {
    PyArrayObject *array = taken->array;
    if (PyArray_DESCR(array) != wanted->dtype && !PyArray_EquivTypes(PyArray_DESCR(array), wanted->dtype)) return false;
    if (!PyArray_CHKFLAGS(array, taken->is_output ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO)) return false;
    if (PyArray_NDIM(array) != Py_SIZE(wanted->shape)) return false;
    npy_intp nbytes = PyArray_ITEMSIZE(array);
    for (int i = 0; i < PyArray_NDIM(array); i++) {
        if (PyArray_DIM(array, i) != PyLong_AsSsize_t(PyTuple_GetItem(wanted->shape, i))) return false;
        nbytes *= PyArray_DIM(array, i);
    }
    taken->start = PyArray_DATA(array);
    taken->end = taken->start + nbytes;
    return true;
}

static int by_start(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const argument *)left)->start, b = (uintptr_t)((const argument *)right)->start;
    return (a > b) - (a < b);
}

/* Whether an output overlaps another, or an input unless `only_outputs`. `sorted` has room for the arguments. */
static bool outputs_overlap(FastRun *self, const argument *arguments, bool only_outputs, argument *sorted) {
    uint32_t first = only_outputs ? self->input_count : 0, count = self->count - first;
    qsort(memcpy(sorted, arguments + first, count * sizeof *sorted), count, sizeof *sorted, by_start);
    uintptr_t end_of_all = 0, end_of_outputs = 0;
    for (const argument *next = sorted; next < sorted + count; next++) {
        if ((uintptr_t)next->start < (next->is_output ? end_of_all : end_of_outputs)) return true;
        if ((uintptr_t)next->end > end_of_all) end_of_all = (uintptr_t)next->end;
        if (next->is_output) end_of_outputs = (uintptr_t)next->end;
    }
    return false;
}

static bool set_addresses(FastRun *self, argument *arguments, bool has_out, bool in_place) {
    NpuCall *call = self->call;
    if (!call->handles->context || call->handles->closed) return false;
    for (uint32_t i = 0; i < self->count; i++)
        if (!fits(&arguments[i], &self->specs[i])) return false;
    if (has_out && outputs_overlap(self, arguments, in_place, arguments + self->count)) return false;
    call->epoch = 0;
    for (uint32_t port = 0; port < call->count; port++) {
        const argument *taken = &arguments[self->spec_of_port[port]];
        if (call_set_address(call, port, taken->start) != (self->takes_handles && taken->is_shared)) return false;
    }
    return true;
}

static PyObject *outputs_by_name(FastRun *self, const argument *arguments) {
    PyObject *outputs = PyDict_New();
    for (uint32_t i = self->input_count; outputs && i < self->count; i++)
        if (PyDict_SetItem(outputs, self->specs[i].name, (PyObject *)arguments[i].array) < 0) Py_CLEAR(outputs);
    return outputs;
}

static PyObject *run(FastRun *self, PyObject *inputs, PyObject *out, bool needs_shared, bool in_place, PyObject *report,
                     argument *arguments) {
    if (!gather(self, inputs, out, needs_shared, arguments)) {
        /* The run in Python meets the same error, and can name the tensor. */
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError) && !PyErr_ExceptionMatches(PyExc_ValueError) &&
            !PyErr_ExceptionMatches(PyExc_BufferError) && !PyErr_ExceptionMatches(PyExc_RuntimeError))
            return NULL;
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    Lock *lock = self->call->handles->lock;
    if (!lock_acquire(lock)) return NULL;
    if (set_addresses(self, arguments, out != Py_None, in_place))
        return call_execute_and_unlock(self->call, report) ? outputs_by_name(self, arguments) : NULL;
    lock_release(lock);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Takes inputs, out, whether every array must be shared, whether outputs may lie inside inputs, and the function to
 * report to. Returns the outputs, or None if it did not run. */
static PyObject *try_run(FastRun *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return PyErr_Format(PyExc_TypeError, "try_run takes five arguments");
    argument *arguments = PyMem_Calloc(2 * (size_t)self->count, sizeof *arguments);
    if (!arguments) return PyErr_NoMemory();
    PyObject *result = run(self, args[0], args[1], args[2] == Py_True, args[3] == Py_True, args[4], arguments);
    for (uint32_t i = self->count; i > 0; i--) Py_XDECREF((PyObject *)arguments[i - 1].array);
    PyMem_Free(arguments);
    return result;
}

static PyMethodDef fast_run_methods[] = {{"try_run", AS_METHOD(try_run), METH_FASTCALL, NULL}, {0}};

static PyType_Slot fast_run_slots[] = {
    {Py_tp_new, fast_run_new},
    {Py_tp_dealloc, fast_run_dealloc},
    {Py_tp_methods, fast_run_methods},
    {0},
};

int fast_run_start(PyObject *module) {
    return PyArray_ImportNumPyAPI() < 0 ||
           !add_type(module, "qnn_exec._core.FastRun", sizeof(FastRun), 0, fast_run_slots);
}
