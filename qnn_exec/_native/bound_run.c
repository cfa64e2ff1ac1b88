/* Binding.run, when nothing must be copied or reported between the parts. Each is an NpuCall or a Python function. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    Lock *lock;
    PyObject *calls;     /* a tuple for even runs and, with state, one for odd runs */
    PyObject *state;     /* None, or the State whose `runs` is counted up */
    PyObject *arguments; /* owns those three */
} BoundRun;

static PyObject *runs_name;

static PyObject *bound_run_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    BoundRun *self = (BoundRun *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!O!O", Lock_Type, &self->lock, &PyTuple_Type, &self->calls, &self->state))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void bound_run_dealloc(BoundRun *self) {
    Py_DECREF(self->arguments);
    free_instance((PyObject *)self);
}

static bool are_current(PyObject *calls) {
    for (Py_ssize_t i = 0; i < Py_SIZE(calls); i++) {
        PyObject *call = PyTuple_GetItem(calls, i);
        if (Py_IS_TYPE(call, NpuCall_Type) && !call_is_current((NpuCall *)call)) return false;
    }
    return true;
}

static bool run_on_cpu(PyObject *function) {
    PyObject *result = PyObject_CallNoArgs(function);
    Py_XDECREF(result);
    return result != NULL;
}

static bool run_each(PyObject *calls) {
    for (Py_ssize_t i = 0; i < Py_SIZE(calls); i++) {
        PyObject *call = PyTuple_GetItem(calls, i);
        if (i && PyErr_CheckSignals() < 0) return false;
        if (!(Py_IS_TYPE(call, NpuCall_Type) ? call_execute((NpuCall *)call, NULL) : run_on_cpu(call))) return false;
    }
    return true;
}

/* -1 on error. */
static long long runs_so_far(BoundRun *self) {
    if (self->state == Py_None) return 0;
    PyObject *count = PyObject_GetAttr(self->state, runs_name);
    long long runs = count ? PyLong_AsLongLong(count) : -1;
    Py_XDECREF(count);
    return runs;
}

static bool set_runs(BoundRun *self, long long runs) {
    if (self->state == Py_None) return true;
    PyObject *count = PyLong_FromLongLong(runs);
    bool is_set = count && PyObject_SetAttr(self->state, runs_name, count) == 0;
    Py_XDECREF(count);
    return is_set;
}

/* Returns False if the addresses must be set again first. `report` is None, unless the run is one call and has no
 * state. */
static PyObject *run(BoundRun *self, PyObject *report) {
    if (!lock_acquire(self->lock)) return NULL;
    long long runs = runs_so_far(self);
    PyObject *calls = runs < 0 ? NULL : PyTuple_GetItem(self->calls, runs % 2), *result = NULL;
    if (calls && !are_current(calls)) result = Py_False;
    else if (calls && report != Py_None)
        return call_execute_and_unlock((NpuCall *)PyTuple_GetItem(calls, 0), report) ? Py_NewRef(Py_True) : NULL;
    else if (calls && run_each(calls) && set_runs(self, runs + 1)) result = Py_True;
    lock_release(self->lock);
    return Py_XNewRef(result);
}

static PyMethodDef methods[] = {{"run", AS_METHOD(run), METH_O, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, bound_run_new},
    {Py_tp_dealloc, bound_run_dealloc},
    {Py_tp_methods, methods},
    {0},
};

static PyType_Spec spec = {"qnn_exec._core.BoundRun", sizeof(BoundRun), 0, Py_TPFLAGS_IMMUTABLETYPE, slots};

int bound_run_start(PyObject *module) {
    return !(runs_name = PyUnicode_InternFromString("runs")) || !add_type(module, &spec);
}
