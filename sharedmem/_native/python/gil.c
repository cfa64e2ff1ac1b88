/* Letting go of the GIL from code that cannot know whether it holds it, such as a DLPack deleter. */
#include "py.h"

/* The stable ABI has no such question, and PyGILState_Check always says yes once a subinterpreter exists. */
static PyThreadState *(*running_thread)(void);

bool py_holds_gil(void) {
    PyThreadState *running = running_thread && Py_IsInitialized() ? running_thread() : NULL;
    return running && running == PyGILState_GetThisThreadState();
}

void *py_release_gil_if_held(void) { return py_holds_gil() ? PyEval_SaveThread() : NULL; }

void py_restore_gil(void *released) {
    if (released) PyEval_RestoreThread(released);
}

/* Our modules do not declare that they can do without the GIL, so a free-threaded Python has turned it on by now,
   unless its user forbade that. */
static int require_gil(void) {
    PyObject *question = PySys_GetObject("_is_gil_enabled");
    if (!question) return 0;
    PyObject *answer = PyObject_CallNoArgs(question);
    bool is_on = answer == Py_True;
    if (answer && !is_on)
        PyErr_SetString(PyExc_ImportError, "sharedmem needs the GIL, and PYTHON_GIL=0 or -X gil=0 keeps it off. "
                                           "Remove that setting, or change it to 1");
    Py_XDECREF(answer);
    return is_on ? 0 : -1;
}

int py_gil_start(void) {
    void *found = os_find_symbol("PyThreadState_GetUnchecked");
    running_thread = (PyThreadState * (*)(void))(found ? found : os_find_symbol("_PyThreadState_UncheckedGet"));
    return require_gil();
}
