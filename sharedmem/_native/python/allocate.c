/* Allocation as Python sees it: the hot path stays in C, and the rest calls sharedmem._memory.hooks. */
#include "py.h"

enum { MOST_ATTEMPTS = 4 };

PyObject *py_hooks;
atomic_bool py_reports_allocations;
bool py_numbers_sites;

static bool call_hook(const char *name, size_t nbytes, int error) {
    return call_succeeded(PyObject_CallMethod(py_hooks, name, "ni", (Py_ssize_t)nbytes, error));
}

static block *allocate_slowly(const pool_request *request) {
    block *fresh;
    int error = 0;
    /* The second attempt follows a trim. More are worth it only if other threads have retired regions since. */
    for (int attempt = 0; attempt < 2 || (attempt < MOST_ATTEMPTS && pool_retired_regions(NULL, 0)); attempt++) {
        if (!call_hook("before_growth", request->nbytes, error)) return NULL;
        Py_BEGIN_ALLOW_THREADS
        error = pool_allocate(request, true, &fresh);
        Py_END_ALLOW_THREADS
        if (!error) {
            py_notify();
            return fresh;
        }
    }
    if (call_hook("refuse", request->nbytes, error)) PyErr_NoMemory();
    return NULL;
}

static bool report(block *fresh) {
    /* A listener that allocates must not be told about that too. */
    static _Thread_local bool reporting;
    if (reporting) return true;
    reporting = true;
    bool is_noted = py_capture(RECORD_ALLOCATION, PyLong_FromSize_t(fresh->nbytes));
    reporting = false;
    if (!is_noted || !py_numbers_sites) return is_noted;
    PyObject *site = PyObject_CallMethod(py_hooks, "number_of_this_site", NULL);
    if (!site) return false;
    fresh->site = (uint32_t)PyLong_AsUnsignedLongMask(site);
    Py_DECREF(site);
    return true;
}

static block *allocate_unreported(const pool_request *request) {
    block *fresh;
    return pool_allocate(request, false, &fresh) ? allocate_slowly(request) : fresh;
}

block *py_allocate(const pool_request *request) {
    block *fresh = allocate_unreported(request);
    if (fresh && py_reports_allocations && !report(fresh)) {
        pool_release(fresh);
        return NULL;
    }
    return fresh;
}

void py_notify(void) {
    if (!Py_IsInitialized() || !atomic_exchange(&pool_must_notify, false)) return;
    py_shield shield;
    py_shield_begin(&shield);
    do Py_XDECREF(PyObject_CallMethod(py_hooks, "notify", NULL));
    while (py_shield_was_interrupted(&shield, PyExc_Exception));
    if (PyErr_Occurred()) PyErr_WriteUnraisable(py_hooks);
    py_shield_end_and_postpone(&shield);
}

/* ---- For other libraries' allocators, which can only say yes or no ---- */

static _Thread_local char refusal[512];

const char *py_raw_refusal(void) { return refusal[0] ? refusal : "cannot allocate shared memory"; }

static void note_refusal(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *message = value ? PyObject_Str(value) : NULL;
    const char *text = message ? PyUnicode_AsUTF8AndSize(message, NULL) : NULL;
    if (text) PyOS_snprintf(refusal, sizeof refusal, "%s", text);
    Py_XDECREF(message);
    PyErr_Restore(type, value, traceback);
}

static void *allocate_shielded(const pool_request *request) {
    refusal[0] = 0;
    if (!Py_IsInitialized() || request->nbytes > PY_SSIZE_T_MAX) return NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    py_shield shield;
    py_shield_begin(&shield);
    block *fresh;
    while (!(fresh = allocate_unreported(request)) && py_shield_was_interrupted(&shield, PyExc_MemoryError)) {}
    if (!fresh) note_refusal();
    else if (py_reports_allocations && !report(fresh) && !py_shield_was_interrupted(&shield, PyExc_MemoryError))
        PyErr_WriteUnraisable(py_hooks);
    py_shield_end_and_postpone(&shield);
    PyGILState_Release(gil);
    return fresh ? fresh->address : NULL;
}

void *py_raw_allocate(size_t nbytes, bool zeroed) {
    pool_request request = {.nbytes = nbytes, .zeroed = zeroed, .holder = HELD_BY_LIBRARY};
    if (atomic_load_explicit(&py_reports_allocations, memory_order_relaxed)) return allocate_shielded(&request);
    block *fresh = nbytes <= SMALL_CACHE_BYTES ? small_cache_allocate(nbytes) : NULL;
    if (fresh) return zeroed ? memset(fresh->address, 0, nbytes) : fresh->address;
    return pool_allocate(&request, false, &fresh) ? allocate_shielded(&request) : fresh->address;
}

void py_raw_free(void *address) {
    if (small_cache_keep(address)) return;
    (void)pool_free_address(address, HELD_BY_LIBRARY);
    /* Without the GIL, the notification waits for the next caller that has it. */
    if (atomic_load_explicit(&pool_must_notify, memory_order_relaxed) && py_holds_gil()) py_notify();
}
