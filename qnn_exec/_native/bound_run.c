/* Binding.run, when nothing must be copied or reported between the parts. Each is an NpuCall or a Python function. */
#include "py.h"

static PyObject *runs_name;

static bool are_current(PyObject *calls) {
    for (Py_ssize_t i = 0; i < Py_SIZE(calls); i++) {
        PyObject *call = PyTuple_GetItem(calls, i);
        if (Py_IS_TYPE(call, NpuCall_Type) && !call_is_current((NpuCall *)call)) return false;
    }
    return true;
}

static bool run_each(PyObject *calls) {
    for (Py_ssize_t i = 0; i < Py_SIZE(calls); i++) {
        PyObject *call = PyTuple_GetItem(calls, i);
        if (i && PyErr_CheckSignals() < 0) return false;
        bool is_on_npu = Py_IS_TYPE(call, NpuCall_Type);
        if (!(is_on_npu ? call_execute((NpuCall *)call, NULL) : call_succeeded(PyObject_CallNoArgs(call))))
            return false;
    }
    return true;
}

/* -1 on error. */
static long long runs_so_far(PyObject *state) {
    if (state == Py_None) return 0;
    PyObject *count = PyObject_GetAttr(state, runs_name);
    long long runs = count ? PyLong_AsLongLong(count) : -1;
    Py_XDECREF(count);
    return runs;
}

static bool set_runs(PyObject *state, long long runs) {
    if (state == Py_None) return true;
    PyObject *count = PyLong_FromLongLong(runs);
    bool is_set = count && PyObject_SetAttr(state, runs_name, count) == 0;
    Py_XDECREF(count);
    return is_set;
}

/* Takes the lock; a tuple of calls for even runs and, with state, one for odd runs; the State or None; and the function
   to report to, which is None unless the run is one call with no state. Returns False if addresses must be set first.
 */
static PyObject *run_bound(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !Py_IS_TYPE(args[0], Lock_Type)) return PyErr_Format(PyExc_TypeError, "wrong arguments");
    Lock *lock = (Lock *)args[0];
    PyObject *state = args[2], *report = args[3];
    if (!lock_acquire(lock)) return NULL;
    long long runs = runs_so_far(state);
    PyObject *calls = runs < 0 ? NULL : PyTuple_GetItem(args[1], runs % 2), *result = NULL;
    if (calls && !are_current(calls)) result = Py_False;
    else if (calls && report != Py_None)
        return call_execute_and_unlock((NpuCall *)PyTuple_GetItem(calls, 0), report) ? Py_NewRef(Py_True) : NULL;
    else if (calls && run_each(calls) && set_runs(state, runs + 1)) result = Py_True;
    lock_release(lock);
    return Py_XNewRef(result);
}

static PyMethodDef functions[] = {{"run_bound", AS_METHOD(run_bound), METH_FASTCALL, NULL}, {0}};

int bound_run_start(PyObject *module) {
    return !(runs_name = PyUnicode_InternFromString("runs")) || PyModule_AddFunctions(module, functions);
}
