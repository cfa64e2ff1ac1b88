/* A QNN context, and everything that must go before it. Each handle is made and recorded within one call, so no
   interrupt can fall between the two. Dropping the object frees them all, in order. Methods need the gate. */
#include "py.h"

/* No pointer is odd, and QNN counts its ids from zero. */
#define EMPTY_CELL 0xFFFFFFFFu

PyTypeObject *Context_Type;

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *gate, *leader;
    unsigned long long api;
    if (!PyArg_ParseTuple(args, "KO!O", &api, Gate_Type, &gate, &leader)) return NULL;
    if (leader != Py_None && (Py_TYPE(leader) != type || (PyObject *)((Context *)leader)->gate != gate))
        return PyErr_Format(PyExc_TypeError, "a leader is a context with the same gate");
    PyObject *registrations = PyDict_New();
    Context *self = registrations ? (Context *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) {
        Py_XDECREF(registrations);
        return NULL;
    }
    self->api = (const qnn_interface *)api;
    self->gate = (Gate *)Py_NewRef(gate);
    self->registrations = registrations;
    self->epoch = 1;
    if (leader != Py_None) {
        self->leader = (Context *)Py_NewRef(leader);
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

static void free_handle(Context *self) {
    void *handle = self->handle;
    qnn_status status;
    if (!handle) return;
    self->handle = NULL;
    Py_BEGIN_ALLOW_THREADS
    status = ((qnn_context_free)self->api->functions[QNN_CONTEXT_FREE])(handle, NULL);
    Py_END_ALLOW_THREADS
    log_failure("contextFree", status);
}

static void free_if_unneeded(Context *self) {
    if (!self->closed || self->members) return;
    free_handle(self);
    log_failure("profileFree", release_cell(&self->cells[PROFILE_CELL]));
}

static PyObject *context_unload(Context *self, PyObject *unused) {
    if (!library_gate_enter_for_teardown()) Py_RETURN_NONE;
    context_deregister_all(self);
    free_handle(self);
    gate_leave(library_gate);
    Py_RETURN_NONE;
}

static PyObject *context_close(Context *self, PyObject *unused) {
    if (self->closed) Py_RETURN_NONE;
    self->closed = true;
    if (!library_gate_enter_for_teardown()) Py_RETURN_NONE;
    context_deregister_all(self);
    release_cell(&self->cells[POWER_CELL]);
    free_if_unneeded(self);
    if (self->leader) {
        self->leader->members--;
        free_if_unneeded(self->leader);
        Py_CLEAR(self->leader);
    }
    gate_leave(library_gate);
    Py_RETURN_NONE;
}

/* Others may be inside a shared gate, so the handles pass to a new object that waits there to be closed. */
static void close_when_free(Context *dying) {
    Context *heir = (Context *)PyType_GenericAlloc(Context_Type, 0);
    if (!heir) return;
    memcpy((char *)heir + sizeof(PyObject), (char *)dying + sizeof(PyObject), sizeof *heir - sizeof(PyObject));
    PyObject *close = PyObject_GetAttrString((PyObject *)heir, "close");
    if (!close || gate_call_when_free(heir->gate, close) < 0) return;
    Py_DECREF(close);
    Py_DECREF(heir);
}

static void context_dealloc(Context *self) {
    if (self->closed || gate_is_inherited(self->gate)) {
        Py_DECREF(self->registrations);
        Py_XDECREF((PyObject *)self->leader);
        Py_DECREF((PyObject *)self->gate);
    } else {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        close_when_free(self);
        PyErr_Restore(type, value, traceback);
    }
    free_instance((PyObject *)self);
}

/* ---- Making handles ---- */

static qnn_status create(Context *self, void *backend, void *device, void *options, void *binary, uint64_t nbytes) {
    void *const *functions = self->api->functions;
    void *handle = NULL;
    qnn_status status;
    Py_BEGIN_ALLOW_THREADS
    status = binary ? ((qnn_context_load)functions[QNN_CONTEXT_LOAD])(backend, device, options, binary, nbytes, &handle,
                                                                      NULL)
                    : ((qnn_context_create)functions[QNN_CONTEXT_CREATE])(backend, device, options, &handle);
    Py_END_ALLOW_THREADS
    if (!status) self->handle = handle;
    return status;
}

static qnn_status retrieve_graphs(Context *self, const char *const *names, void **graphs) {
    qnn_graph_retrieve retrieve = self->api->functions[QNN_GRAPH_RETRIEVE];
    qnn_status status = 0;
    Py_BEGIN_ALLOW_THREADS
    while (!status && names && *names) status = retrieve(self->handle, *names++, graphs++);
    Py_END_ALLOW_THREADS
    if (status) free_handle(self);
    return status;
}

static PyObject *context_load(Context *self, PyObject *args) {
    unsigned long long backend, device, options, binary, nbytes, names, graphs;
    if (!PyArg_ParseTuple(args, "KKKKKKK", &backend, &device, &options, &binary, &nbytes, &names, &graphs)) return NULL;
    if (self->closed || self->handle) return PyErr_Format(PyExc_ValueError, "the context is closed, or loaded already");
    if (!gate_enter(library_gate)) return NULL;
    const char *call = "contextCreateFromBinary";
    qnn_status status = create(self, (void *)backend, (void *)device, (void *)options, (void *)binary, nbytes);
    if (!status && (status = retrieve_graphs(self, (const char *const *)names, (void **)graphs)))
        call = "graphRetrieve";
    gate_leave(library_gate);
    return Py_BuildValue("Ks", (unsigned long long)status, call);
}

static owned_cell *cell_at(Context *self, unsigned position) {
    if (position < CELLS) return &self->cells[position];
    PyErr_SetString(PyExc_IndexError, "no such cell");
    return NULL;
}

static PyObject *context_cell(Context *self, PyObject *args) {
    unsigned position;
    unsigned long long destroy;
    owned_cell *cell = PyArg_ParseTuple(args, "IK", &position, &destroy) ? cell_at(self, position) : NULL;
    if (!cell) return NULL;
    if (!cell->destroy) *cell = (owned_cell){EMPTY_CELL, (qnn_status (*)(uint64_t))destroy};
    return Py_BuildValue("NO", PyLong_FromVoidPtr(&cell->value), cell->value == EMPTY_CELL ? Py_True : Py_False);
}

static PyObject *context_release_cell(Context *self, PyObject *args) {
    unsigned position;
    owned_cell *cell = PyArg_ParseTuple(args, "I", &position) ? cell_at(self, position) : NULL;
    return cell ? PyLong_FromUnsignedLongLong(release_cell(cell)) : NULL;
}

static PyObject *get_handle(Context *self, void *unused) { return PyLong_FromVoidPtr(self->handle); }
static PyObject *get_closed(Context *self, void *unused) { return PyBool_FromLong(self->closed); }
static PyObject *get_registrations(Context *self, void *unused) { return PyDictProxy_New(self->registrations); }

static PyGetSetDef context_attributes[] = {
    {"handle", (getter)get_handle, NULL, NULL, NULL},
    {"closed", (getter)get_closed, NULL, NULL, NULL},
    {"registrations", (getter)get_registrations, NULL, NULL, NULL},
    {0},
};

static PyMethodDef context_methods[] = {
    {"load", AS_METHOD(context_load), METH_VARARGS, NULL},
    {"unload", AS_METHOD(context_unload), METH_NOARGS, NULL},
    {"close", AS_METHOD(context_close), METH_NOARGS, NULL},
    {"register", AS_METHOD(context_register), METH_VARARGS, NULL},
    {"deregister", AS_METHOD(context_deregister), METH_O, NULL},
    {"cell", AS_METHOD(context_cell), METH_VARARGS, NULL},
    {"release_cell", AS_METHOD(context_release_cell), METH_VARARGS, NULL},
    {0},
};

static PyType_Slot context_slots[] = {
    {Py_tp_new, context_new},
    {Py_tp_dealloc, context_dealloc},
    {Py_tp_methods, context_methods},
    {Py_tp_getset, context_attributes},
    {0},
};

static PyType_Spec context_spec = {"qnn_exec._core.Context", sizeof(Context), 0, Py_TPFLAGS_IMMUTABLETYPE,
                                   context_slots};

int context_start(PyObject *module) {
    Context_Type = add_type(module, &context_spec);
    return !Context_Type || PyModule_AddIntMacro(module, PROFILE_CELL) || PyModule_AddIntMacro(module, POWER_CELL);
}
