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

void py_gil_start(void) {
    void *found = os_find_symbol("PyThreadState_GetUnchecked");
    running_thread = (PyThreadState *(*)(void))(found ? found : os_find_symbol("_PyThreadState_UncheckedGet"));
}
