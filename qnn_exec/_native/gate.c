/* The lock around a context. Unlike threading.Lock, it is taken and left within one C call, so no interrupt
   can leave it held. It refuses a forked child and a second entry by its owner, and it takes work from
   deallocators, which must never wait. The GIL guards its fields.

   The library's gate is held while backends, devices and contexts are made or freed. It is taken after a
   context's gate, its owner may enter it again, and it shuts at exit. */
#include "py.h"

typedef enum { OPEN, TEARDOWN_ONLY, SHUT } library_state;

struct Gate {
    PyObject_HEAD
    PyThread_type_lock lock;
    unsigned long owner; /* 0 when free */
    unsigned depth, generation;
    PyObject *deferred;
};

PyTypeObject *Gate_Type;
Gate *library_gate;
static library_state library;
static _Thread_local unsigned gates_held;

static PyObject *gate_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Gate *self = (Gate *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->generation = os_generation;
    self->lock = PyThread_allocate_lock();
    self->deferred = PyList_New(0);
    if (self->lock && self->deferred) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void gate_dealloc(Gate *self) {
    if (self->lock) PyThread_free_lock(self->lock);
    Py_XDECREF(self->deferred);
    free_instance((PyObject *)self);
}

/* A child that may use QNN was forked before anyone entered the library's gate. */
bool gate_is_inherited(const Gate *self) { return self != library_gate && self->generation != os_generation; }
static bool is_owned(const Gate *self) { return self->owner == PyThread_get_thread_ident(); }

static bool take(Gate *self) {
    self->owner = PyThread_get_thread_ident();
    self->depth++;
    gates_held++;
    return true;
}

static bool take_if_free(Gate *self) {
    bool is_again = self == library_gate && is_owned(self);
    return (is_again || PyThread_acquire_lock(self->lock, NOWAIT_LOCK)) && take(self);
}

static bool wait_and_take(Gate *self, bool interruptible) {
    for (;;) {
        PyLockStatus status;
        Py_BEGIN_ALLOW_THREADS
        status = PyThread_acquire_lock_timed(self->lock, -1, interruptible);
        Py_END_ALLOW_THREADS
        if (status == PY_LOCK_ACQUIRED) return take(self);
        if (interruptible && PyErr_CheckSignals() < 0) return false;
    }
}

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_RuntimeError, message);
    return false;
}

bool gate_enter(Gate *self) {
    if (gate_is_inherited(self))
        return refuse("this context was inherited through fork, and only the parent can use it: "
                      "start the process with 'spawn' and load the model there");
    if (!take_if_free(self)) {
        if (is_owned(self) || is_owned(library_gate))
            return refuse("this context is in the middle of a call on this thread: "
                          "it cannot be used from a signal handler or callback");
        if (!wait_and_take(self, true)) return false;
    }
    if (self != library_gate || library == OPEN) return true;
    gate_leave(self);
    return refuse("QNN has been shut down, because the interpreter is exiting");
}

bool library_gate_enter_for_teardown(void) {
    if (library == SHUT) return false;
    if (!take_if_free(library_gate)) wait_and_take(library_gate, false);
    if (library != SHUT) return true;
    gate_leave(library_gate);
    return false;
}

void gate_leave(Gate *self) {
    while (Py_SIZE(self->deferred)) {
        PyObject *work = Py_NewRef(PyList_GetItem(self->deferred, 0));
        PyList_SetSlice(self->deferred, 0, 1, NULL);
        call_to_the_end(work);
        Py_DECREF(work);
    }
    gates_held--;
    if (--self->depth) return;
    self->owner = 0;
    PyThread_release_lock(self->lock);
    /* Handlers are the user's code. */
    if (!gates_held) log_forward();
}

int gate_call_when_free(Gate *self, PyObject *work) {
    if (gate_is_inherited(self)) return 0;
    if (PyList_Append(self->deferred, work) < 0) return -1;
    if (take_if_free(self)) gate_leave(self);
    return 0;
}

static PyObject *gate_call(Gate *self, PyObject *args) {
    PyObject *work = PyTuple_GetItem(args, 0), *result = NULL;
    PyObject *rest = work ? PyTuple_GetSlice(args, 1, Py_SIZE(args)) : NULL;
    if (rest && gate_enter(self)) {
        result = PyObject_CallObject(work, rest);
        gate_leave(self);
    }
    Py_XDECREF(rest);
    return result;
}

static PyObject *call_when_free(Gate *self, PyObject *work) {
    return gate_call_when_free(self, work) < 0 ? NULL : Py_NewRef(Py_None);
}

/* A thread that holds any gate must not wait for another: their holders may be waiting for it. */
static PyObject *get_can_wait(Gate *self, void *unused) {
    return PyBool_FromLong(!gate_is_inherited(self) && !gates_held);
}

static PyMethodDef gate_methods[] = {
    {"call", AS_METHOD(gate_call), METH_VARARGS, NULL},
    {"call_when_free", AS_METHOD(call_when_free), METH_O, NULL},
    {0},
};

static PyGetSetDef gate_attributes[] = {{"can_wait", (getter)get_can_wait, NULL, NULL, NULL}, {0}};

static PyType_Slot gate_slots[] = {
    {Py_tp_new, gate_new},
    {Py_tp_dealloc, gate_dealloc},
    {Py_tp_methods, gate_methods},
    {Py_tp_getset, gate_attributes},
    {0},
};

static PyType_Spec gate_spec = {"qnn_exec._core.Gate", sizeof(Gate), 0, Py_TPFLAGS_IMMUTABLETYPE, gate_slots};

static void advance_library(library_state state) {
    if (!library_gate_enter_for_teardown()) return;
    library = state;
    gate_leave(library_gate);
}

/* A daemon thread must not be inside QNN when it is torn down. */
static PyObject *shut_down(PyObject *module, PyObject *close_contexts) {
    advance_library(TEARDOWN_ONLY);
    PyObject *result = PyObject_CallNoArgs(close_contexts);
    advance_library(SHUT);
    return result;
}

static PyMethodDef functions[] = {{"shut_down", shut_down, METH_O, NULL}, {0}};

int gate_start(PyObject *module) {
    Gate_Type = add_type(module, &gate_spec);
    library_gate = Gate_Type ? (Gate *)gate_new(Gate_Type, NULL, NULL) : NULL;
    return PyModule_AddObjectRef(module, "library_gate", (PyObject *)library_gate) ||
           PyModule_AddFunctions(module, functions);
}
