/* Calling Python from deallocators and while a lock is being released. */
#include "py.h"

static int raise_interrupt(void *unused) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    return -1;
}

void call_despite_interrupts(PyObject *work) {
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

/* Finalized is a base class whose `_finalize` is a __del__ that loses no interrupt. */
static void finalize(PyObject *self) {
    PyObject *type, *value, *traceback;
    if (!Py_IsInitialized()) return;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *work = PyObject_GetAttrString(self, "_finalize");
    if (work) call_despite_interrupts(work);
    Py_XDECREF(work);
    PyErr_Restore(type, value, traceback);
}

static PyType_Slot slots[] = {{Py_tp_finalize, finalize}, {0}};

int callbacks_start(PyObject *module) {
    return !add_type(module, "qnn_exec._core.Finalized", sizeof(PyObject), Py_TPFLAGS_BASETYPE, slots);
}
