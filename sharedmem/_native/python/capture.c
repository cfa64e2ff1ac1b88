/* The profiler's hot path: the user's line, and one tuple for each run, allocation or array.
   _profiling/events.py describes the tuples, and hands them to profiles in batches. */
#include "py.h"

enum { BATCH = 256, MOST_CACHED_FILES = 4096 };

static PyObject *queue, *now, *handed_over_line, *flush, *trace_run;
static PyObject *f_back, *co_filename, *no_time;
static PyObject *kinds[RECORD_KINDS];
bool py_is_capturing;
atomic_size_t py_runs_reported;
/* The bytes in use from which a profile wants to see the pool at once. */
static size_t flush_threshold;

/* Frames to look past: the prefixes of their files' names, and what is known of each file. */
typedef struct {
    PyObject *prefixes, *known;
} file_set;

static file_set our_files, installed_files;

static int is_among(file_set *files, PyObject *filename) {
    PyObject *answer = PyDict_GetItem(files->known, filename);
    if (answer) return answer == Py_True;
    if (PyDict_Size(files->known) >= MOST_CACHED_FILES) PyDict_Clear(files->known);
    answer = PyObject_CallMethod(filename, "startswith", "(O)", files->prefixes);
    int result = answer && PyDict_SetItem(files->known, filename, answer) == 0 ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return result;
}

static PyObject *line_at(PyObject *filename, int lineno) {
    PyObject *number = PyLong_FromLong(lineno);
    PyObject *line = number ? PyTuple_Pack(2, filename, number) : NULL;
    Py_XDECREF(number);
    return line;
}

/* The innermost line outside these files. If there is none, the outermost line, or else None. */
static PyObject *line_outside(file_set *files, bool settle_for_outermost) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame()), *line = NULL;
    if (!frame) return settle_for_outermost ? Py_BuildValue("si", "(no Python frame)", 0) : Py_NewRef(Py_None);
    while (frame) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        PyObject *filename = PyObject_GetAttr(code, co_filename);
        int skip = filename ? is_among(files, filename) : -1;
        PyObject *caller = skip > 0 ? PyObject_GetAttr(frame, f_back) : NULL;
        bool is_outermost = caller == Py_None;
        if (is_outermost) Py_CLEAR(caller);
        if (!skip || (is_outermost && settle_for_outermost))
            line = line_at(filename, PyFrame_GetLineNumber((PyFrameObject *)frame));
        else if (is_outermost) line = Py_NewRef(Py_None);
        Py_XDECREF(filename);
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = caller;
    }
    return line;
}

static PyObject *find_line(bool past_installed_packages) {
    PyObject *line = PyObject_CallNoArgs(handed_over_line);
    if (line == Py_None && past_installed_packages) {
        Py_DECREF(line);
        line = line_outside(&installed_files, false);
    }
    if (line != Py_None) return line;
    Py_DECREF(line);
    return line_outside(&our_files, true);
}

static PyObject *user_line(PyObject *module, PyObject *unused) { return find_line(false); }

static PyObject *new_record(record_kind kind, PyObject *start, PyObject *duration, PyObject *detail,
                            pool_counters pool) {
    static _Thread_local unsigned long thread;
    if (!thread) thread = PyThread_get_thread_native_id();
    PyObject *parts[] = {find_line(kind == RECORD_ARRAY || kind == RECORD_ASSIGNMENT), PyLong_FromUnsignedLong(thread),
                         PyLong_FromSize_t(pool.in_use_bytes), PyLong_FromSize_t(pool.reserved_bytes)};
    PyObject *record =
        parts[0] && parts[1] && parts[2] && parts[3]
            ? PyTuple_Pack(8, kinds[kind], start, duration, parts[0], parts[1], detail, parts[2], parts[3])
            : NULL;
    for (int i = 0; i < 4; i++) Py_XDECREF(parts[i]);
    return record;
}

static bool append(PyObject *record, bool must_flush) {
    if (PyList_Append(queue, record) < 0) return false;
    if (!must_flush && PyList_Size(queue) < BATCH) return true;
    return call_succeeded(PyObject_CallNoArgs(flush));
}

bool py_capture(record_kind kind, PyObject *detail) {
    if (!detail) return false;
    bool is_noted = true;
    if (py_is_capturing) {
        pool_counters pool = pool_read_counters();
        PyObject *time = PyObject_CallNoArgs(now);
        PyObject *record = time ? new_record(kind, time, no_time, detail, pool) : NULL;
        is_noted = record && append(record, pool.in_use_bytes >= flush_threshold);
        Py_XDECREF(record);
        Py_XDECREF(time);
    }
    Py_DECREF(detail);
    return is_noted;
}

static PyObject *emit_run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    enum { START, DURATION, GRAPH, BACKEND, TENSORS, TRACER, PARAMETERS };
    if (count != PARAMETERS) return PyErr_Format(PyExc_TypeError, "emit_run() takes %d arguments", PARAMETERS);
    py_runs_reported++;
    PyObject *detail = PyTuple_Pack(3, args[GRAPH], args[BACKEND], args[TENSORS]);
    PyObject *record =
        detail ? new_record(RECORD_RUN, args[START], args[DURATION], detail, pool_read_counters()) : NULL;
    PyObject *result = NULL;
    if (record && (!py_is_capturing || append(record, false)))
        result = args[TRACER] == Py_None ? Py_NewRef(Py_None)
                                         : PyObject_CallFunctionObjArgs(trace_run, record, args[TRACER], NULL);
    Py_XDECREF(record);
    Py_XDECREF(detail);
    return result;
}

static bool fill_file_set(file_set *files, PyObject *prefixes) {
    if (!files->known && !(files->known = PyDict_New())) return false;
    PyObject *before = files->prefixes;
    files->prefixes = Py_NewRef(prefixes);
    PyDict_Clear(files->known);
    Py_XDECREF(before);
    return true;
}

static PyObject *set_up_capture(PyObject *module, PyObject *args) {
    PyObject *prefixes;
    if (!PyArg_ParseTuple(args, "O!OOOOO!", &PyList_Type, &queue, &now, &handed_over_line, &flush, &trace_run,
                          &PyTuple_Type, &prefixes))
        return NULL;
    /* They are needed for the rest of the process. */
    Py_INCREF(args);
    return fill_file_set(&our_files, prefixes) && fill_file_set(&installed_files, prefixes) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_installed_prefixes(PyObject *module, PyObject *prefixes) {
    return fill_file_set(&installed_files, prefixes) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_capture(PyObject *module, PyObject *args) {
    int enabled;
    Py_ssize_t threshold;
    if (!PyArg_ParseTuple(args, "pn", &enabled, &threshold)) return NULL;
    py_is_capturing = enabled;
    flush_threshold = (size_t)threshold;
    py_reports_allocations = py_is_capturing || py_numbers_sites;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"user_line", user_line, METH_NOARGS,
     "user_line()\n--\n\nReturn the innermost line outside this library and numpy."},
    {"emit_run", AS_METHOD(emit_run), METH_FASTCALL,
     "emit_run(start_ns, duration_ns, graph, backend, tensors, tracer, /)\n--\n\n"
     "Report one run and its tensors, each as (name, bytes, route, reason). Pass the same tuple while they stay the same."},
    {"set_up_capture", set_up_capture, METH_VARARGS, NULL},
    {"set_installed_prefixes", set_installed_prefixes, METH_O, NULL},
    {"set_capture", set_capture, METH_VARARGS, NULL},
    {0},
};

int py_capture_start(PyObject *module) {
    for (int kind = 0; kind < RECORD_KINDS; kind++)
        if (!(kinds[kind] = PyLong_FromLong(kind))) return -1;
    if (!(f_back = PyUnicode_InternFromString("f_back")) ||
        !(co_filename = PyUnicode_InternFromString("co_filename")) || !(no_time = PyLong_FromLong(0)))
        return -1;
    return PyModule_AddIntMacro(module, RECORD_RUN) || PyModule_AddIntMacro(module, RECORD_ALLOCATION) ||
           PyModule_AddIntMacro(module, RECORD_ARRAY) || PyModule_AddIntMacro(module, RECORD_ASSIGNMENT) ||
           PyModule_AddIntMacro(module, RECORD_EVENT) || PyModule_AddFunctions(module, functions);
}
