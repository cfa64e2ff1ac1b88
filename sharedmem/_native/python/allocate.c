/* Allocation as Python sees it: the hot path stays in C, and the rest calls sharedmem._hooks. */
#include "py.h"

PyObject *py_hooks;
bool py_reports_allocations;

static int grow_and_allocate(const pool_request *request, block **out) {
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = pool_allocate(request, true, out);
    Py_END_ALLOW_THREADS
    return error;
}

static bool call_hook(const char *name, size_t nbytes, int error) {
    PyObject *result = PyObject_CallMethod(py_hooks, name, "ni", (Py_ssize_t)nbytes, error);
    Py_XDECREF(result);
    return result != NULL;
}

static block *allocate_slowly(const pool_request *request) {
    block *fresh;
    if (!call_hook("before_growth", request->nbytes, 0)) return NULL;
    int error = grow_and_allocate(request, &fresh);
    if (error) {
        if (!call_hook("before_growth", request->nbytes, error)) return NULL;
        error = grow_and_allocate(request, &fresh);
    }
    if (!error) {
        if (pool_wants_attention) py_attend();
        return fresh;
    }
    if (call_hook("refuse", request->nbytes, error)) PyErr_NoMemory();
    return NULL;
}

static bool report(block *fresh) {
    /* A listener that allocates must not be told about that too. */
    static _Thread_local bool reporting;
    if (reporting) return true;
    reporting = true;
    PyObject *site = PyObject_CallMethod(py_hooks, "allocated", "n", (Py_ssize_t)fresh->nbytes);
    reporting = false;
    if (!site) return false;
    fresh->site = (uint32_t)PyLong_AsUnsignedLongMask(site);
    Py_DECREF(site);
    return true;
}

block *py_allocate(const pool_request *request) {
    block *fresh;
    if (pool_allocate(request, false, &fresh) && !(fresh = allocate_slowly(request))) return NULL;
    if (py_reports_allocations && !report(fresh)) {
        pool_release(fresh);
        return NULL;
    }
    return fresh;
}

void py_attend(void) {
    if (!Py_IsInitialized() || !atomic_exchange(&pool_wants_attention, false)) return;
    /* This runs inside deallocators, where an exception may be on its way up. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallMethod(py_hooks, "attend", NULL);
    if (!result) PyErr_WriteUnraisable(py_hooks);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}
