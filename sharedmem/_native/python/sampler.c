/* The Sampler type: a thread that never takes the GIL, and charges the time that passes to each other thread's line.

   Its sums are lists that only grow, and it shares no lock. So nobody waits for it: not a reader, a fork or the exit.
 */
#include "stacks.h"

enum { BUCKETS = 1024, MOST_LINES = 10000, MOST_THREADS = 4096 };
/* It sleeps this many times what a sample costs, if that is longer than it was asked to. */
enum { PAUSE_OVER_COST = 30 };

typedef struct timed_line {
    struct timed_line *next;
    _Atomic int64_t spent_ns;
    /* A gap lies between two runs, and has the number of the first. */
    atomic_size_t samples, gaps, last_gap, first_later_gap;
    int lineno;
    size_t length;
    Py_UCS4 filename[];
} timed_line;

/* Shared by the Python object and its threads, since one that was told to stop may still be waking. */
typedef struct {
    atomic_size_t references, lines;
    atomic_uint turn; /* odd while a thread should sample */
    size_t runs_before, runs_at_stop;
    stack_layout layout;
    file_owners owners;
    timed_line *_Atomic buckets[BUCKETS];
} line_sums;

typedef struct {
    os_task task;
    line_sums *sums;
    unsigned turn;
    const void *starter;
    bool has_seen_users_code;
    int64_t started_ns, pause_ns;
    stack_reader reader;
} sampling_thread;

typedef struct {
    PyObject_HEAD
    line_sums *sums;
} Sampler;

/* The main interpreter's state is static, so it can be read even after Python has forgotten it at exit. */
static PyInterpreterState *main_interpreter;
static PyThreadState *(*first_thread)(PyInterpreterState *);

static void release_sums(line_sums *sums) {
    if (atomic_fetch_sub(&sums->references, 1) != 1) return;
    for (size_t i = 0; i < BUCKETS; i++)
        for (timed_line *line = sums->buckets[i], *next; line; line = next) {
            next = line->next;
            free(line);
        }
    free(sums->owners.prefixes);
    free(sums);
}

static timed_line *entry_for(line_sums *sums, source_line *at) {
    size_t name_bytes = at->file.length * sizeof(Py_UCS4);
    timed_line *_Atomic *bucket = &sums->buckets[pool_hash((uint32_t)at->lineno, name_bytes) % BUCKETS];
    for (timed_line *line = *bucket; line; line = line->next)
        if (line->lineno == at->lineno && line->length == at->file.length &&
            !memcmp(line->filename, at->file.characters, name_bytes))
            return line;
    if (name_bytes && sums->lines >= MOST_LINES) {
        /* The rest share one line, with no name. */
        at->file.length = at->lineno = 0;
        return entry_for(sums, at);
    }
    timed_line *line = calloc(1, sizeof *line + name_bytes);
    if (!line) return NULL;
    line->lineno = at->lineno;
    line->length = at->file.length;
    memcpy(line->filename, at->file.characters, name_bytes);
    while (!atomic_compare_exchange_weak(bucket, &line->next, line)) {}
    sums->lines++;
    return line;
}

static void charge(line_sums *sums, source_line *at, int64_t spent_ns) {
    timed_line *line = entry_for(sums, at);
    if (!line) return;
    size_t gap = py_runs_reported - sums->runs_before;
    line->spent_ns += spent_ns;
    line->gaps += !line->samples++ || gap != line->last_gap;
    line->last_gap = gap;
    if (!line->first_later_gap) line->first_later_gap = gap;
}

static void sample_threads(sampling_thread *self, int64_t spent_ns) {
    const void *thread = first_thread(main_interpreter);
    for (int count = 0; thread && count < MOST_THREADS; count++, thread = stack_next_thread(thread)) {
        /* A thread with none of the user's code is some library's, unless the program itself is installed. */
        bool is_starter = thread == self->starter;
        source_line line;
        file_owner owner = stack_find_line(&self->reader, thread, is_starter && !self->has_seen_users_code, &line);
        self->has_seen_users_code |= is_starter && owner == USERS_FILE;
        if (owner != OUR_FILE && self->sums->turn == self->turn) charge(self->sums, &line, spent_ns);
    }
}

static void sample_until_stopped(os_task *task) {
    sampling_thread *self = (sampling_thread *)task;
    int64_t previous = self->started_ns, cost = self->pause_ns / PAUSE_OVER_COST;
    os_prefer_prompt_wakeups();
    for (;;) {
        int64_t pause = cost * PAUSE_OVER_COST > self->pause_ns ? cost * PAUSE_OVER_COST : self->pause_ns;
        /* Uneven pauses cannot fall into step with a loop. */
        os_sleep(pause / 2 + pool_hash(0, (uint64_t)previous) % pause);
        if (self->sums->turn != self->turn) break;
        int64_t now = os_now_ns();
        sample_threads(self, now - previous);
        previous = now;
        /* The cost may only rise slowly, since one sample can be held up for any time. */
        int64_t taken = os_now_ns() - now, most = cost + cost / 4 + 1000;
        cost = taken < most ? taken : most;
    }
    release_sums(self->sums);
    free(self);
}

static PyObject *sampler_start(Sampler *self, PyObject *argument) {
    long pause_ns = PyLong_AsLong(argument);
    if (pause_ns <= 0) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "a pause must be positive");
    line_sums *sums = self->sums;
    if (sums->turn % 2) Py_RETURN_TRUE;
    sampling_thread *thread = calloc(1, sizeof *thread);
    if (!thread) return PyErr_NoMemory();
    thread->task.work = sample_until_stopped;
    thread->sums = sums;
    thread->turn = ++sums->turn;
    thread->starter = PyThreadState_Get();
    thread->pause_ns = pause_ns;
    thread->started_ns = os_now_ns();
    thread->reader.layout = &sums->layout;
    thread->reader.owners = &sums->owners;
    sums->references++;
    if (os_start_thread(&thread->task)) Py_RETURN_TRUE;
    sums->references--;
    sums->turn++;
    free(thread);
    Py_RETURN_FALSE;
}

static PyObject *sampler_stop(Sampler *self, PyObject *unused) {
    if (self->sums->turn % 2) {
        self->sums->runs_at_stop = py_runs_reported;
        self->sums->turn++;
    }
    Py_RETURN_NONE;
}

static PyObject *text_of(const Py_UCS4 *characters, size_t length) {
    int little_endian = -1;
    return PyUnicode_DecodeUTF32((const char *)characters, (Py_ssize_t)(length * sizeof *characters), "surrogatepass",
                                 &little_endian);
}

static PyObject *sampler_lines(Sampler *self, PyObject *unused) {
    size_t runs = (self->sums->turn % 2 ? py_runs_reported : self->sums->runs_at_stop) - self->sums->runs_before;
    PyObject *found = PyList_New(0);
    for (size_t i = 0; i < BUCKETS; i++)
        for (timed_line *line = self->sums->buckets[i]; found && line; line = line->next) {
            bool is_between_runs = line->first_later_gap && line->first_later_gap < runs;
            PyObject *row =
                Py_BuildValue("NiLnnN", text_of(line->filename, line->length), line->lineno, (long long)line->spent_ns,
                              (Py_ssize_t)line->samples, (Py_ssize_t)line->gaps, PyBool_FromLong(is_between_runs));
            if (!row || PyList_Append(found, row) < 0) Py_CLEAR(found);
            Py_XDECREF(row);
        }
    return found;
}

static PyObject *sampler_own_line(Sampler *self, PyObject *unused) {
    stack_reader reader = {.layout = &self->sums->layout, .owners = &self->sums->owners};
    source_line line;
    if (stack_find_line(&reader, PyThreadState_Get(), false, &line) != USERS_FILE) Py_RETURN_NONE;
    return Py_BuildValue("Ni", text_of(line.file.characters, line.file.length), line.lineno);
}

static PyObject *sampler_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    stack_layout at;
    PyObject *prefixes;
    if (!PyArg_ParseTuple(args, "(iiiiiiiiiiiii)UO!", &at.frame, &at.frame_in_cframe, &at.code, &at.caller,
                          &at.instruction, &at.filename, &at.line_table, &at.first_line, &at.bytecode, &at.bytes_data,
                          &at.ascii_data, &at.text_data, &at.kind_bit, &prefixes, &PyType_Type, &stack_code_type))
        return NULL;
    PyInterpreterState *(*find_main)(void) = main_interpreter ? NULL : os_find_symbol("PyInterpreterState_Main");
    if (find_main) main_interpreter = find_main();
    if (!first_thread) first_thread = os_find_symbol("PyInterpreterState_ThreadHead");
    if (!main_interpreter || !first_thread || !stack_layout_fits(&at))
        return PyErr_Format(PyExc_LookupError, "this Python's threads cannot be read");

    Py_ssize_t length = PyUnicode_GetLength(prefixes);
    line_sums *sums = calloc(1, sizeof *sums);
    /* The zeros at the end keep a search inside, whatever the text. */
    Py_UCS4 *characters = calloc((size_t)length + 2, sizeof *characters);
    Sampler *self = sums && characters ? (Sampler *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) {
        free(sums);
        free(characters);
        return PyErr_NoMemory();
    }
    sums->references = 1;
    sums->runs_before = sums->runs_at_stop = py_runs_reported;
    sums->layout = at;
    sums->owners = (file_owners){PyUnicode_AsUCS4(prefixes, characters, length, 0), (size_t)length};
    self->sums = sums;
    return (PyObject *)self;
}

static void sampler_dealloc(Sampler *self) {
    Py_DECREF(sampler_stop(self, NULL));
    release_sums(self->sums);
    free_instance((PyObject *)self);
}

static PyMethodDef sampler_methods[] = {
    {"start", AS_METHOD(sampler_start), METH_O, NULL},
    {"stop", AS_METHOD(sampler_stop), METH_NOARGS, NULL},
    {"lines", AS_METHOD(sampler_lines), METH_NOARGS, NULL},
    {"own_line", AS_METHOD(sampler_own_line), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot sampler_slots[] = {
    {Py_tp_new, sampler_new},
    {Py_tp_dealloc, sampler_dealloc},
    {Py_tp_methods, sampler_methods},
    {0},
};

static PyObject *code_bytes(PyObject *module, PyObject *args) {
    PyObject *code;
    unsigned short nbytes;
    if (!PyArg_ParseTuple(args, "OH", &code, &nbytes)) return NULL;
    PyObject *copy = PyBytes_FromStringAndSize(NULL, nbytes);
    if (!copy || os_read_memory(code, PyBytes_AsString(copy), nbytes)) return copy;
    Py_DECREF(copy);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"code_bytes", code_bytes, METH_VARARGS, NULL}, {0}};

int py_sampler_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.Sampler", sizeof(Sampler), 0, sampler_slots) ||
           PyModule_AddFunctions(module, functions);
}
