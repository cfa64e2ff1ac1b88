/* Letting go of the GIL from code that cannot know whether it holds it, such as a DLPack deleter. */
#include "py.h"

/* The stable ABI has no such question, and PyGILState_Check always says yes once a subinterpreter exists. */
static PyThreadState *(*running_thread)(void);

bool py_holds_gil(void) {
    PyThreadState *running = Py_IsInitialized() ? running_thread() : NULL;
    return running && running == PyGILState_GetThisThreadState();
}

void *py_release_gil_if_held(void) { return py_holds_gil() ? PyEval_SaveThread() : NULL; }

void py_restore_gil(void *released) {
    if (released) PyEval_RestoreThread(released);
}

/* Our modules do not declare that they can do without the GIL, so a free-threaded Python has turned it on by now,
   unless its user forbade that. */
static int require_gil(void) {
#ifdef Py_GIL_DISABLED
    PyObject *sys = PyImport_ImportModule("sys");
    PyObject *answer = sys ? PyObject_CallMethod(sys, "_is_gil_enabled", NULL) : NULL;
    Py_XDECREF(sys);
    bool is_on = answer == Py_True;
    if (answer && !is_on)
        PyErr_SetString(PyExc_ImportError, "sharedmem needs the GIL, and PYTHON_GIL=0 or -X gil=0 keeps it off. "
                                           "Remove that setting, or change it to 1");
    Py_XDECREF(answer);
    return is_on ? 0 : -1;
#else
    return 0;
#endif
}

int py_gil_start(void) {
    void *found = os_find_symbol("PyThreadState_GetUnchecked");
    running_thread = (PyThreadState * (*)(void))(found ? found : os_find_symbol("_PyThreadState_UncheckedGet"));
    if (running_thread) return require_gil();
    PyErr_SetString(PyExc_ImportError, "sharedmem needs PyThreadState_GetUnchecked, which this Python does not export");
    return -1;
}
