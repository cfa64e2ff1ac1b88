/* Keeps a forked child away from the QNN libraries that it inherited. */
#include "py.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

unsigned process_generation;
static bool qnn_is_loaded, qnn_is_inherited;

/* QNN's static destructors crash in a child, which lacks the library's threads, and on a device they
   would end the parent's DSP session. Python has shut down by now, so leave before they run. */
static void leave_at_once(int status, void *unused) {
    fflush(NULL);
    _exit(status);
}

static void after_fork_in_child(void) {
    process_generation++;
    if (qnn_is_loaded && !qnn_is_inherited) on_exit(leave_at_once, NULL);
    qnn_is_inherited = qnn_is_loaded;
}

static PyObject *claim_qnn(PyObject *module, PyObject *unused) {
    qnn_is_loaded = true;
    return PyBool_FromLong(!qnn_is_inherited);
}

static PyMethodDef functions[] = {{"claim_qnn", claim_qnn, METH_NOARGS, NULL}, {0}};

int process_start(PyObject *module) {
    if (pthread_atfork(NULL, NULL, after_fork_in_child) == 0) return PyModule_AddFunctions(module, functions);
    PyErr_NoMemory();
    return -1;
}
