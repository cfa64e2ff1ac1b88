/* QNN's log. Its callback may come on any thread, and at exit, so it only queues the line. */
#include "py.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

enum { QUEUE_LENGTH = 256, LINE_BYTES = 512, INFO_LEVEL = 3 };

typedef struct {
    int level;
    char text[LINE_BYTES];
} log_line;

/* When it is full the oldest line goes: the last ones explain a failure. */
static log_line queue[QUEUE_LENGTH];
static size_t oldest;
static atomic_size_t waiting;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static PyObject *forwarder;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void enqueue(const log_line *line) {
    lock();
    queue[(oldest + waiting) % QUEUE_LENGTH] = *line;
    if (waiting < QUEUE_LENGTH) waiting++;
    else oldest = (oldest + 1) % QUEUE_LENGTH;
    unlock();
}

static void log_callback(const char *format, int level, uint64_t time, va_list arguments) {
    log_line line = {.level = level};
    vsnprintf(line.text, sizeof line.text, format, arguments);
    enqueue(&line);
}

static PyObject *take_log_line(PyObject *module, PyObject *unused) {
    log_line line;
    lock();
    bool any = waiting > 0;
    if (any) {
        line = queue[oldest];
        oldest = (oldest + 1) % QUEUE_LENGTH;
        waiting--;
    }
    unlock();
    return any ? Py_BuildValue("iy", line.level, line.text) : Py_NewRef(Py_None);
}

void log_forward(void) {
    if (waiting && forwarder && Py_IsInitialized()) call_unraisable(forwarder);
}

static PyObject *set_log_forwarder(PyObject *module, PyObject *function) {
    Py_XDECREF(forwarder);
    forwarder = Py_NewRef(function);
    Py_RETURN_NONE;
}

static ssize_t write_to_log(void *unused, const char *data, size_t size) {
    log_line line = {.level = INFO_LEVEL};
    memcpy(line.text, data, size < LINE_BYTES ? size : LINE_BYTES - 1);
    enqueue(&line);
    return (ssize_t)size;
}

/* QNN prints while it is being loaded. Swapping C's streams, and not the fds, leaves Python's output
   alone. The stand-in is never closed, since another thread may have picked it up. */
static PyObject *load_quietly(PyObject *module, PyObject *path) {
    static FILE *stand_in;
    const char *file = PyBytes_AsString(path);
    if (!file) return NULL;
    if (!stand_in && !(stand_in = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_to_log})))
        return PyErr_NoMemory();
    FILE *real_output = stdout, *real_errors = stderr;
    stdout = stderr = stand_in;
    void *library = dlopen(file, RTLD_NOW | RTLD_NODELETE);
    stdout = real_output;
    stderr = real_errors;
    fflush(stand_in);
    return library ? PyLong_FromVoidPtr(library) : PyErr_Format(PyExc_OSError, "%s", dlerror());
}

static PyMethodDef functions[] = {
    {"take_log_line", take_log_line, METH_NOARGS, NULL},
    {"set_log_forwarder", set_log_forwarder, METH_O, NULL},
    {"load_quietly", load_quietly, METH_O, NULL},
    {0},
};

int log_start(PyObject *module) {
    if (pthread_atfork(lock, unlock, unlock)) {
        PyErr_NoMemory();
        return -1;
    }
    return PyModule_AddIntConstant(module, "LOG_CALLBACK", (long)log_callback) ||
           PyModule_AddFunctions(module, functions);
}
