/* A binding's whole run, gate and all, where there is nothing to do between its parts. */
#include "py.h"

/* A step is a Call, or else a CPU part: a function, and another that is given its exception and raises ours. */
enum { STEP_FUNCTION, STEP_RAISE_FAILURE };

typedef struct {
    PyObject_HEAD
    Gate *gate;
    PyObject *sides;     /* a tuple of steps for each side of the state */
    PyObject *state;     /* None, or what counts the runs */
    PyObject *arguments; /* owns those three */
} BoundRun;

static PyObject *runs_name;

static PyObject *bound_run_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    BoundRun *self = (BoundRun *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!O!O", Gate_Type, &self->gate, &PyTuple_Type, &self->sides, &self->state))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void bound_run_dealloc(BoundRun *self) {
    Py_DECREF(self->arguments);
    free_instance((PyObject *)self);
}

static bool are_current(PyObject *steps) {
    for (Py_ssize_t i = 0; i < Py_SIZE(steps); i++) {
        PyObject *step = PyTuple_GetItem(steps, i);
        if (Py_IS_TYPE(step, Call_Type) && !call_is_current((Call *)step)) return false;
    }
    return true;
}

static bool run_on_cpu(PyObject *step) {
    PyObject *result = PyObject_CallNoArgs(PyTuple_GetItem(step, STEP_FUNCTION)), *type, *error, *traceback;
    Py_XDECREF(result);
    if (result || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return result != NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallFunctionObjArgs(PyTuple_GetItem(step, STEP_RAISE_FAILURE), error, NULL));
    Py_XDECREF(traceback);
    Py_XDECREF(error);
    Py_DECREF(type);
    return false;
}

static bool run_each(PyObject *steps) {
    for (Py_ssize_t i = 0; i < Py_SIZE(steps); i++) {
        PyObject *step = PyTuple_GetItem(steps, i);
        if (i && PyErr_CheckSignals() < 0) return false;
        if (!(Py_IS_TYPE(step, Call_Type) ? call_execute((Call *)step, NULL) : run_on_cpu(step))) return false;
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

/* False if the ports must be pointed again first. `report` is None, unless the run is one call and has no state. */
static PyObject *run(BoundRun *self, PyObject *report) {
    if (!gate_enter(self->gate)) return NULL;
    long long runs = runs_so_far(self);
    PyObject *steps = runs < 0 ? NULL : PyTuple_GetItem(self->sides, runs % 2), *result = NULL;
    if (steps && !are_current(steps)) result = Py_False;
    else if (steps && report != Py_None)
        return call_execute_and_leave((Call *)PyTuple_GetItem(steps, 0), report) ? Py_NewRef(Py_True) : NULL;
    else if (steps && run_each(steps) && set_runs(self, runs + 1)) result = Py_True;
    gate_leave(self->gate);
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
