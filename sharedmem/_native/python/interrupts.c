/* Running Python code where an exception cannot be raised, or must not cut the work short. */
#include "py.h"

enum { MOST_ORDINARY_ERRORS = 8 };

static PyObject *postponed;
static unsigned long postponed_on;

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

static void raise_again(PyObject *exception) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
}

static int raise_postponed(void *unused) {
    PyObject *interrupt = postponed;
    postponed = NULL;
    if (!interrupt) return 0;
    raise_again(interrupt);
    if (postponed_on == PyThread_get_thread_ident()) return -1;
    /* Pending calls run in the main thread, which this was not meant for. */
    PyErr_WriteUnraisable(NULL);
    return 0;
}

static void keep_interrupt(py_shield *shield) {
    if (shield->interrupt) PyErr_Clear();
    else shield->interrupt = take_exception();
}

void py_shield_begin(py_shield *shield) {
    PyErr_Fetch(&shield->type, &shield->value, &shield->traceback);
    shield->interrupt = NULL;
    shield->ordinary_errors = 0;
    /* Whatever is raised here comes from a signal's handler, even if it is an ordinary exception. */
    if (PyErr_CheckSignals() < 0) keep_interrupt(shield);
}

bool py_shield_was_interrupted(py_shield *shield, PyObject *expected) {
    if (!PyErr_Occurred() || PyErr_ExceptionMatches(expected)) return false;
    /* A handler may raise an ordinary exception, such as TimeoutError. One that keeps coming is the call's own. */
    if (PyErr_ExceptionMatches(PyExc_Exception) && ++shield->ordinary_errors > MOST_ORDINARY_ERRORS) return false;
    keep_interrupt(shield);
    return true;
}

void py_shield_end_and_postpone(py_shield *shield) {
    if (shield->interrupt && !postponed && Py_AddPendingCall(raise_postponed, NULL) == 0) {
        postponed = shield->interrupt;
        postponed_on = PyThread_get_thread_ident();
    } else {
        Py_XDECREF(shield->interrupt);
    }
    PyErr_Restore(shield->type, shield->value, shield->traceback);
}

void py_shield_end_and_raise(py_shield *shield) {
    if (shield->type) PyErr_Restore(shield->type, shield->value, shield->traceback);
    if (!shield->interrupt) return;
    PyErr_Clear();
    raise_again(shield->interrupt);
}
