/* Calling Python from deallocators and from the way out of a gate. */
#include "py.h"

static int raise_interrupt(void *unused) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    return -1;
}

void call_to_the_end(PyObject *work) {
    PyObject *type, *value, *traceback, *result;
    bool was_interrupted = false;
    PyErr_Fetch(&type, &value, &traceback);
    while (!(result = PyObject_CallNoArgs(work)) && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        was_interrupted = true;
    }
    if (!result) PyErr_WriteUnraisable(work);
    Py_XDECREF(result);
    if (was_interrupted) Py_AddPendingCall(raise_interrupt, NULL);
    PyErr_Restore(type, value, traceback);
}
