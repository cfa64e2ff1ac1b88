/* The lock around a context. Unlike threading.Lock, it refuses a forked child and a second entry by
   its owner, and takes work from finalizers, which must never wait. The GIL guards its fields. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    PyThread_type_lock lock;
    unsigned long owner; /* 0 when free */
    unsigned generation;
    PyObject *deferred;
} Gate;

static PyObject *gate_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Gate *self = (Gate *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->generation = process_generation;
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

static bool is_inherited(const Gate *self) { return self->generation != process_generation; }
static bool is_owned(const Gate *self) { return self->owner == PyThread_get_thread_ident(); }

static PyObject *gate_enter(Gate *self, PyObject *unused) {
    if (is_inherited(self))
        return PyErr_Format(PyExc_RuntimeError, "this context was inherited through fork, and only the parent "
                                                "can use it: start the process with 'spawn' and load the model there");
    if (is_owned(self))
        return PyErr_Format(PyExc_RuntimeError, "this context is in the middle of a call on this thread: "
                                                "it cannot be used from a signal handler or callback");
    PyLockStatus status = PyThread_acquire_lock_timed(self->lock, 0, 0);
    while (status != PY_LOCK_ACQUIRED) {
        Py_BEGIN_ALLOW_THREADS
        status = PyThread_acquire_lock_timed(self->lock, -1, 1);
        Py_END_ALLOW_THREADS
        if (status == PY_LOCK_INTR && PyErr_CheckSignals() < 0) return NULL;
    }
    self->owner = PyThread_get_thread_ident();
    Py_RETURN_NONE;
}

static PyObject *gate_exit(Gate *self, PyObject *const *args, Py_ssize_t count) {
    if (!is_owned(self) || is_inherited(self)) Py_RETURN_NONE;
    while (Py_SIZE(self->deferred)) {
        PyObject *work = Py_NewRef(PyList_GetItem(self->deferred, 0));
        PyList_SetSlice(self->deferred, 0, 1, NULL);
        call_unraisable(work);
        Py_DECREF(work);
    }
    self->owner = 0;
    PyThread_release_lock(self->lock);
    log_forward();
    Py_RETURN_NONE;
}

static PyObject *gate_call_when_free(Gate *self, PyObject *work) {
    if (is_inherited(self)) Py_RETURN_NONE;
    if (PyList_Append(self->deferred, work) < 0) return NULL;
    if (!PyThread_acquire_lock(self->lock, NOWAIT_LOCK)) Py_RETURN_NONE;
    self->owner = PyThread_get_thread_ident();
    return gate_exit(self, NULL, 0);
}

static PyObject *get_can_wait(Gate *self, void *unused) { return PyBool_FromLong(!is_inherited(self) && !is_owned(self)); }

static PyMethodDef gate_methods[] = {
    {"__enter__", AS_METHOD(gate_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(gate_exit), METH_FASTCALL, NULL},
    {"call_when_free", AS_METHOD(gate_call_when_free), METH_O, NULL},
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

int gate_start(PyObject *module) { return add_type(module, &gate_spec); }
