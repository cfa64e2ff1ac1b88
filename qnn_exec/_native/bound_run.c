/* Binding.run, when nothing must be copied or reported between the parts. Each is an NpuCall or a Python function.
   Also the end of every bound run, which is in C so that no interrupt can split it. */
#include "py.h"

static PyObject *runs_name, *length_name;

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

/* Reads an attribute that is never negative. Returns 0 for None, and -1 on error. */
static long long get_count(PyObject *owner, PyObject *name) {
    if (owner == Py_None) return 0;
    PyObject *number = PyObject_GetAttr(owner, name);
    long long count = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return count;
}

static bool set_count(PyObject *owner, PyObject *name, long long count) {
    if (owner == Py_None) return true;
    PyObject *number = PyLong_FromLongLong(count);
    bool is_set = number && PyObject_SetAttr(owner, name, number) == 0;
    Py_XDECREF(number);
    return is_set;
}

/* The cache and its slot are both `rows` rows of positions. */
typedef struct {
    char *cache;
    const char *slot;
    size_t rows, position_bytes;
} slot_copy;

/* Takes the Cache, its capacity, the positions in a slot, and an array of slot_copy as bytes. Needs the lock. */
static PyObject *append_slots(PyObject *module, PyObject *args) {
    PyObject *cache;
    Py_ssize_t capacity, count, table_bytes;
    const slot_copy *table;
    if (!PyArg_ParseTuple(args, "Onny#", &cache, &capacity, &count, &table, &table_bytes)) return NULL;
    long long length = get_count(cache, length_name);
    if (PyErr_Occurred()) return NULL;
    if (length < 0 || length > capacity - count) return PyErr_Format(PyExc_ValueError, "the cache is full");
    if (!set_count(cache, length_name, length + count)) return NULL;
    for (const slot_copy *copy = table; copy < table + table_bytes / sizeof *table; copy++) {
        size_t row_bytes = count * copy->position_bytes;
        for (size_t row = 0; row < copy->rows; row++)
            memcpy(copy->cache + (row * capacity + length) * copy->position_bytes, copy->slot + row * row_bytes,
                   row_bytes);
    }
    Py_RETURN_NONE;
}

/* Takes the State, and a function that appends or None. Calls that, and counts the run. Needs the lock. */
static PyObject *end_run(PyObject *module, PyObject *args) {
    PyObject *state, *append;
    if (!PyArg_ParseTuple(args, "OO", &state, &append)) return NULL;
    long long runs = get_count(state, runs_name);
    if (runs < 0 || (append != Py_None && !call_succeeded(PyObject_CallNoArgs(append)))) return NULL;
    return set_count(state, runs_name, runs + 1) ? Py_NewRef(Py_None) : NULL;
}

/* Takes the lock; a tuple of calls for even runs and, with state, one for odd runs; the State or None; and the function
   to report to, which is None unless the run is one call with no state. Returns False if addresses must be set first.
 */
static PyObject *run_bound(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !Py_IS_TYPE(args[0], Lock_Type)) return PyErr_Format(PyExc_TypeError, "wrong arguments");
    Lock *lock = (Lock *)args[0];
    PyObject *state = args[2], *report = args[3];
    if (!lock_acquire(lock)) return NULL;
    long long runs = get_count(state, runs_name);
    PyObject *calls = runs < 0 ? NULL : PyTuple_GetItem(args[1], runs % 2), *result = NULL;
    if (calls && !are_current(calls)) result = Py_False;
    else if (calls && report != Py_None)
        return call_execute_and_unlock((NpuCall *)PyTuple_GetItem(calls, 0), report) ? Py_NewRef(Py_True) : NULL;
    else if (calls && run_each(calls) && set_count(state, runs_name, runs + 1)) result = Py_True;
    lock_release(lock);
    return Py_XNewRef(result);
}

static PyMethodDef functions[] = {
    {"run_bound", AS_METHOD(run_bound), METH_FASTCALL, NULL},
    {"append_slots", append_slots, METH_VARARGS, NULL},
    {"end_run", end_run, METH_VARARGS, NULL},
    {0},
};

int bound_run_start(PyObject *module) {
    return !(runs_name = PyUnicode_InternFromString("runs")) || !(length_name = PyUnicode_InternFromString("length")) ||
           PyModule_AddFunctions(module, functions);
}
