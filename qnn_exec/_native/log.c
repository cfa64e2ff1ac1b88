/* QNN's log. Its callback may come on any thread, and at exit, so it only queues the line. */
#include "py.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { QUEUE_LENGTH = 256, LINE_BYTES = 512, WARNING_LEVEL = 2, INFO_LEVEL = 3 };

typedef struct {
    int level;
    char text[LINE_BYTES];
} log_line;

/* When it is full the oldest line goes: the last ones explain a failure. */
static log_line queue[QUEUE_LENGTH];
static size_t oldest;
static atomic_size_t waiting;
static PyObject *forwarder;

static void enqueue(const log_line *line) {
    os_lock_log();
    queue[(oldest + waiting) % QUEUE_LENGTH] = *line;
    if (waiting < QUEUE_LENGTH) waiting++;
    else oldest = (oldest + 1) % QUEUE_LENGTH;
    os_unlock_log();
}

static void log_callback(const char *format, int level, uint64_t time, va_list arguments) {
    log_line line = {.level = level};
    vsnprintf(line.text, sizeof line.text, format, arguments);
    /* Info is turned on only for a compile's totals of DDR traffic. Its other lines would crowd the errors out. */
    if (level < INFO_LEVEL || strstr(line.text, "_bytes=")) enqueue(&line);
}

void log_failure(const char *call, qnn_status status) {
    if (!status) return;
    log_line line = {.level = WARNING_LEVEL};
    snprintf(line.text, sizeof line.text, "%s failed with %u", call, (unsigned)(status & 0xFFFF));
    enqueue(&line);
}

static PyObject *take_log_line(PyObject *module, PyObject *unused) {
    log_line line;
    os_lock_log();
    bool any = waiting > 0;
    if (any) {
        line = queue[oldest];
        oldest = (oldest + 1) % QUEUE_LENGTH;
        waiting--;
    }
    os_unlock_log();
    return any ? Py_BuildValue("iy", line.level, line.text) : Py_NewRef(Py_None);
}

void log_forward(void) {
    if (waiting && forwarder && Py_IsInitialized()) call_despite_interrupts(forwarder);
}

static PyObject *set_log_forwarder(PyObject *module, PyObject *function) {
    Py_XDECREF(forwarder);
    forwarder = Py_NewRef(function);
    Py_RETURN_NONE;
}

static void log_printed(const char *text, size_t size) {
    log_line line = {.level = INFO_LEVEL};
    memcpy(line.text, text, size < LINE_BYTES ? size : LINE_BYTES - 1);
    enqueue(&line);
}

/* QNN prints while it is being loaded. */
static PyObject *load_quietly(PyObject *module, PyObject *path) {
    const char *file = PyBytes_AsString(path), *error = "";
    if (!file) return NULL;
    void *library = os_load_quietly(file, log_printed, &error);
    return library ? PyLong_FromVoidPtr(library) : PyErr_Format(PyExc_OSError, "%s", error);
}

static PyMethodDef functions[] = {
    {"take_log_line", take_log_line, METH_NOARGS, NULL},
    {"set_log_forwarder", set_log_forwarder, METH_O, NULL},
    {"load_quietly", load_quietly, METH_O, NULL},
    {0},
};

int log_start(PyObject *module) {
    PyObject *callback = PyLong_FromVoidPtr((void *)log_callback);
    int failed = PyModule_AddObjectRef(module, "LOG_CALLBACK", callback) || PyModule_AddFunctions(module, functions);
    Py_XDECREF(callback);
    return failed;
}
