/* The lock around a context. Unlike threading.Lock, it is acquired and released within one C call, so no interrupt
   can leave it held. It raises in a forked child and when its owner acquires it again. Deallocators, which must never
   wait, can defer work to its holder. The GIL guards its fields.

   The library's lock is held while backends, devices and contexts are made or freed. It is taken after a
   context's lock, is reentrant, and cannot be acquired after exit has begun. */
#include "py.h"

typedef enum { OPEN, TEARDOWN_ONLY, SHUT } library_state;

struct Lock {
    PyObject_HEAD
    PyThread_type_lock mutex;
    unsigned long owner; /* 0 when free */
    unsigned depth, generation;
    PyObject *deferred;
};

PyTypeObject *Lock_Type;
Lock *library_lock;
static library_state library;
static _Thread_local unsigned locks_held;

static PyObject *lock_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Lock *self = (Lock *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->generation = os_generation;
    self->mutex = PyThread_allocate_lock();
    self->deferred = PyList_New(0);
    if (self->mutex && self->deferred) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void lock_dealloc(Lock *self) {
    if (self->mutex) PyThread_free_lock(self->mutex);
    Py_XDECREF(self->deferred);
    free_instance((PyObject *)self);
}

/* A child that may use QNN was forked before anyone acquired the library's lock. */
bool lock_is_inherited(const Lock *self) { return self != library_lock && self->generation != os_generation; }
static bool is_owned(const Lock *self) { return self->owner == PyThread_get_thread_ident(); }

static bool take(Lock *self) {
    self->owner = PyThread_get_thread_ident();
    self->depth++;
    locks_held++;
    return true;
}

static bool take_if_free(Lock *self) {
    bool is_reentry = self == library_lock && is_owned(self);
    return (is_reentry || PyThread_acquire_lock(self->mutex, NOWAIT_LOCK)) && take(self);
}

static bool wait_and_take(Lock *self, bool interruptible) {
    for (;;) {
        PyLockStatus status;
        Py_BEGIN_ALLOW_THREADS
        status = PyThread_acquire_lock_timed(self->mutex, -1, interruptible);
        Py_END_ALLOW_THREADS
        if (status == PY_LOCK_ACQUIRED) return take(self);
        if (interruptible && PyErr_CheckSignals() < 0) return false;
    }
}

bool lock_acquire(Lock *self) {
    if (lock_is_inherited(self))
        return FAIL(PyExc_RuntimeError, "this context was inherited through fork, and only the parent can use it: "
                                        "start the process with 'spawn' and load the model there");
    if (!take_if_free(self)) {
        if (is_owned(self) || is_owned(library_lock))
            return FAIL(PyExc_RuntimeError, "this context is in the middle of a call on this thread: "
                                            "it cannot be used from a signal handler or callback");
        if (!wait_and_take(self, true)) return false;
    }
    if (self != library_lock || library == OPEN) return true;
    lock_release(self);
    return FAIL(PyExc_RuntimeError, "QNN has been shut down, because the interpreter is exiting");
}

bool library_lock_acquire_for_teardown(void) {
    if (library == SHUT) return false;
    if (!take_if_free(library_lock)) wait_and_take(library_lock, false);
    if (library != SHUT) return true;
    lock_release(library_lock);
    return false;
}

void lock_release(Lock *self) {
    while (Py_SIZE(self->deferred)) {
        PyObject *work = Py_NewRef(PyList_GetItem(self->deferred, 0));
        PyList_SetSlice(self->deferred, 0, 1, NULL);
        call_despite_interrupts(work);
        Py_DECREF(work);
    }
    locks_held--;
    if (--self->depth) return;
    self->owner = 0;
    PyThread_release_lock(self->mutex);
    /* Log handlers are the user's code, so they run with no lock held. */
    if (!locks_held) log_forward();
}

int lock_call_when_free(Lock *self, PyObject *work) {
    if (lock_is_inherited(self)) return 0;
    if (PyList_Append(self->deferred, work) < 0) return -1;
    if (take_if_free(self)) lock_release(self);
    return 0;
}

static PyObject *lock_call(Lock *self, PyObject *args) {
    PyObject *work = PyTuple_GetItem(args, 0), *result = NULL;
    PyObject *rest = work ? PyTuple_GetSlice(args, 1, Py_SIZE(args)) : NULL;
    if (rest && lock_acquire(self)) {
        result = PyObject_CallObject(work, rest);
        lock_release(self);
    }
    Py_XDECREF(rest);
    return result;
}

static PyObject *call_when_free(Lock *self, PyObject *work) {
    return lock_call_when_free(self, work) < 0 ? NULL : Py_NewRef(Py_None);
}

/* A thread that holds any lock must not wait for another: their holders may be waiting for it. */
static PyObject *get_can_wait(Lock *self, void *unused) {
    return PyBool_FromLong(!lock_is_inherited(self) && !locks_held);
}

static PyMethodDef lock_methods[] = {
    {"call", AS_METHOD(lock_call), METH_VARARGS, NULL},
    {"call_when_free", AS_METHOD(call_when_free), METH_O, NULL},
    {0},
};

static PyGetSetDef lock_attributes[] = {{"can_wait", (getter)get_can_wait, NULL, NULL, NULL}, {0}};

static PyType_Slot lock_slots[] = {
    {Py_tp_new, lock_new},
    {Py_tp_dealloc, lock_dealloc},
    {Py_tp_methods, lock_methods},
    {Py_tp_getset, lock_attributes},
    {0},
};

static void advance_library(library_state state) {
    if (!library_lock_acquire_for_teardown()) return;
    library = state;
    lock_release(library_lock);
}

/* A daemon thread must not be inside QNN when it is torn down. */
static PyObject *shut_down(PyObject *module, PyObject *close_contexts) {
    advance_library(TEARDOWN_ONLY);
    PyObject *result = PyObject_CallNoArgs(close_contexts);
    advance_library(SHUT);
    return result;
}

static PyMethodDef functions[] = {{"shut_down", shut_down, METH_O, NULL}, {0}};

int lock_start(PyObject *module) {
    Lock_Type = add_type(module, "qnn_exec._core.Lock", sizeof(Lock), 0, lock_slots);
    library_lock = Lock_Type ? (Lock *)lock_new(Lock_Type, NULL, NULL) : NULL;
    return PyModule_AddObjectRef(module, "library_lock", (PyObject *)library_lock) ||
           PyModule_AddFunctions(module, functions);
}
