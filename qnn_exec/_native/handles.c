/* The QNN handles of one loaded binary: its context, registrations, profiler and power client. Each handle is made and
   recorded within one call, so no interrupt can fall between the two. Dropping the object frees them all, in order.
   Methods need the lock. */
#include "py.h"

/* No valid handle has this value: no pointer is odd, and QNN counts its ids from zero. */
#define EMPTY_CELL 0xFFFFFFFFu

PyTypeObject *Handles_Type;

static PyObject *handles_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *lock, *leader;
    unsigned long long api;
    if (!PyArg_ParseTuple(args, "KO!O", &api, Lock_Type, &lock, &leader)) return NULL;
    if (leader != Py_None && (Py_TYPE(leader) != type || (PyObject *)((Handles *)leader)->lock != lock))
        return PyErr_Format(PyExc_TypeError, "a leader must have the same lock");
    PyObject *registrations = PyDict_New();
    Handles *self = registrations ? (Handles *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) {
        Py_XDECREF(registrations);
        return NULL;
    }
    self->api = (const qnn_interface *)api;
    self->lock = (Lock *)Py_NewRef(lock);
    self->registrations = registrations;
    self->epoch = 1;
    if (leader != Py_None) {
        self->leader = (Handles *)Py_NewRef(leader);
        self->leader->members++;
    }
    return (PyObject *)self;
}

/* ---- Teardown, which goes on whatever fails ---- */

static qnn_status release_cell(owned_cell *cell) {
    owned_cell taken = *cell;
    qnn_status status = 0;
    cell->destroy = NULL;
    if (!taken.destroy || taken.value == EMPTY_CELL) return 0;
    Py_BEGIN_ALLOW_THREADS
    status = taken.destroy(taken.value);
    Py_END_ALLOW_THREADS
    return status;
}

static void free_context(Handles *self) {
    void *handle = self->context;
    qnn_status status;
    if (!handle) return;
    self->context = NULL;
    Py_BEGIN_ALLOW_THREADS
    status = ((qnn_context_free)self->api->functions[QNN_CONTEXT_FREE])(handle, NULL);
    Py_END_ALLOW_THREADS
    log_failure("contextFree", status);
}

static void free_if_unneeded(Handles *self) {
    if (!self->closed || self->members) return;
    free_context(self);
    log_failure("profileFree", release_cell(&self->cells[PROFILE_CELL]));
}

static PyObject *handles_unload(Handles *self, PyObject *unused) {
    if (!library_lock_acquire_for_teardown()) Py_RETURN_NONE;
    handles_deregister_all(self);
    free_context(self);
    lock_release(library_lock);
    Py_RETURN_NONE;
}

static PyObject *handles_close(Handles *self, PyObject *unused) {
    if (self->closed) Py_RETURN_NONE;
    self->closed = true;
    if (!library_lock_acquire_for_teardown()) Py_RETURN_NONE;
    handles_deregister_all(self);
    release_cell(&self->cells[POWER_CELL]);
    free_if_unneeded(self);
    if (self->leader) {
        self->leader->members--;
        free_if_unneeded(self->leader);
        Py_CLEAR(self->leader);
    }
    lock_release(library_lock);
    Py_RETURN_NONE;
}

/* A deallocator must not wait for the lock, so the handles move to a new object, which its holder closes. */
static void close_when_free(Handles *dying) {
    Handles *copy = (Handles *)PyType_GenericAlloc(Handles_Type, 0);
    if (!copy) return;
    memcpy((char *)copy + sizeof(PyObject), (char *)dying + sizeof(PyObject), sizeof *copy - sizeof(PyObject));
    PyObject *close = PyObject_GetAttrString((PyObject *)copy, "close");
    if (!close || lock_call_when_free(copy->lock, close) < 0) return;
    Py_DECREF(close);
    Py_DECREF(copy);
}

static void handles_dealloc(Handles *self) {
    if (self->closed || lock_is_inherited(self->lock)) {
        Py_DECREF(self->registrations);
        Py_XDECREF((PyObject *)self->leader);
        Py_DECREF((PyObject *)self->lock);
    } else {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        close_when_free(self);
        PyErr_Restore(type, value, traceback);
    }
    free_instance((PyObject *)self);
}

/* ---- Making handles ---- */

static qnn_status create(Handles *self, void *backend, void *device, void *options, void *binary, uint64_t nbytes) {
    void *const *functions = self->api->functions;
    void *handle = NULL;
    qnn_status status;
    Py_BEGIN_ALLOW_THREADS
    status = binary ? ((qnn_context_load)functions[QNN_CONTEXT_LOAD])(backend, device, options, binary, nbytes, &handle,
                                                                      NULL)
                    : ((qnn_context_create)functions[QNN_CONTEXT_CREATE])(backend, device, options, &handle);
    Py_END_ALLOW_THREADS
    if (!status) self->context = handle;
    return status;
}

static qnn_status retrieve_graphs(Handles *self, const char *const *names, void **graphs) {
    qnn_graph_retrieve retrieve = self->api->functions[QNN_GRAPH_RETRIEVE];
    qnn_status status = 0;
    Py_BEGIN_ALLOW_THREADS
    while (!status && names && *names) status = retrieve(self->context, *names++, graphs++);
    Py_END_ALLOW_THREADS
    if (status) free_context(self);
    return status;
}

static PyObject *handles_load(Handles *self, PyObject *args) {
    unsigned long long backend, device, options, binary, nbytes, names, graphs;
    if (!PyArg_ParseTuple(args, "KKKKKKK", &backend, &device, &options, &binary, &nbytes, &names, &graphs)) return NULL;
    if (self->closed || self->context)
        return PyErr_Format(PyExc_ValueError, "the context is closed, or loaded already");
    if (!lock_acquire(library_lock)) return NULL;
    const char *call = "contextCreateFromBinary";
    qnn_status status = create(self, (void *)backend, (void *)device, (void *)options, (void *)binary, nbytes);
    if (!status && (status = retrieve_graphs(self, (const char *const *)names, (void **)graphs)))
        call = "graphRetrieve";
    lock_release(library_lock);
    return Py_BuildValue("Ks", (unsigned long long)status, call);
}

static owned_cell *cell_at(Handles *self, unsigned position) {
    if (position < CELLS) return &self->cells[position];
    PyErr_SetString(PyExc_IndexError, "no such cell");
    return NULL;
}

/* Takes a cell's position and its destructor. Returns its address, and whether it is still empty. */
static PyObject *handles_cell(Handles *self, PyObject *args) {
    unsigned position;
    unsigned long long destroy;
    owned_cell *cell = PyArg_ParseTuple(args, "IK", &position, &destroy) ? cell_at(self, position) : NULL;
    if (!cell) return NULL;
    if (!cell->destroy) *cell = (owned_cell){EMPTY_CELL, (qnn_status (*)(uint64_t))destroy};
    return Py_BuildValue("NO", PyLong_FromVoidPtr(&cell->value), cell->value == EMPTY_CELL ? Py_True : Py_False);
}

static PyObject *handles_release_cell(Handles *self, PyObject *args) {
    unsigned position;
    owned_cell *cell = PyArg_ParseTuple(args, "I", &position) ? cell_at(self, position) : NULL;
    return cell ? PyLong_FromUnsignedLongLong(release_cell(cell)) : NULL;
}

static PyObject *get_context(Handles *self, void *unused) { return PyLong_FromVoidPtr(self->context); }
static PyObject *get_closed(Handles *self, void *unused) { return PyBool_FromLong(self->closed); }
static PyObject *get_registrations(Handles *self, void *unused) { return PyDictProxy_New(self->registrations); }

static PyGetSetDef handles_attributes[] = {
    {"context", (getter)get_context, NULL, NULL, NULL},
    {"closed", (getter)get_closed, NULL, NULL, NULL},
    {"registrations", (getter)get_registrations, NULL, NULL, NULL},
    {0},
};

static PyMethodDef handles_methods[] = {
    {"load", AS_METHOD(handles_load), METH_VARARGS, NULL},
    {"unload", AS_METHOD(handles_unload), METH_NOARGS, NULL},
    {"close", AS_METHOD(handles_close), METH_NOARGS, NULL},
    {"register", AS_METHOD(handles_register), METH_VARARGS, NULL},
    {"deregister", AS_METHOD(handles_deregister), METH_O, NULL},
    {"cell", AS_METHOD(handles_cell), METH_VARARGS, NULL},
    {"release_cell", AS_METHOD(handles_release_cell), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot handles_slots[] = {
    {Py_tp_new, handles_new},
    {Py_tp_dealloc, handles_dealloc},
    {Py_tp_methods, handles_methods},
    {Py_tp_getset, handles_attributes},
    {0},
};

int handles_start(PyObject *module) {
    Handles_Type = add_type(module, "qnn_exec._core.Handles", sizeof(Handles), 0, handles_slots);
    return !Handles_Type || PyModule_AddIntMacro(module, PROFILE_CELL) || PyModule_AddIntMacro(module, POWER_CELL);
}
