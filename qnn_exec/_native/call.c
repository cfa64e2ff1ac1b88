/* One QNN graph's execute call, over a ready-made array of tensor structs. */
#include "py.h"

PyTypeObject *Call_Type;

static PyObject *call_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    unsigned long long graph, tensors;
    PyObject *owner, *forms;
    Call *self = (Call *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!KKOIO!pOO", Context_Type, &self->context, &graph, &tensors, &owner,
                          &self->input_count, &PyTuple_Type, &forms, &self->narrows_integers, &self->now,
                          &self->raise_failure)) {
        Py_DECREF(self);
        return NULL;
    }
    self->graph = (void **)graph;
    self->tensors = (qnn_tensor *)tensors;
    self->count = (uint32_t)Py_SIZE(forms);
    if (!(self->ports = PyMem_Calloc(self->count, sizeof *self->ports))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (uint32_t i = 0; i < self->count; i++) self->ports[i].form = PyTuple_GetItem(forms, i);
    return (PyObject *)self;
}

static void call_dealloc(Call *self) {
    PyMem_Free(self->ports);
    Py_DECREF(self->arguments);
    free_instance((PyObject *)self);
}

int call_point_at(Call *self, uint32_t port, char *address) {
    PyObject *registration = NULL;
    if (PyDict_Size(self->context->registrations)) {
        PyObject *key = PyLong_FromVoidPtr(address);
        if (!key) return -1;
        registration = PyDict_GetItem(self->context->registrations, key);
        Py_DECREF(key);
    }
    PyObject *form = registration ? PyTuple_GetItem(registration, REGISTRATION_FORM) : NULL;
    int is_registered = form ? PyObject_RichCompareBool(form, self->ports[port].form, Py_EQ) : 0;
    qnn_tensor *tensor = &self->tensors[port];
    self->ports[port].address = address;
    tensor->memory_type = is_registered > 0 ? QNN_HANDLE_MEMORY : QNN_RAW_MEMORY;
    tensor->memory = is_registered > 0 ? PyLong_AsVoidPtr(PyTuple_GetItem(registration, REGISTRATION_HANDLE)) : address;
    return is_registered;
}

/* Takes each port's address, and returns whether each is registered. Needs the gate. */
static PyObject *point_at(Call *self, PyObject *addresses) {
    if (PyList_Size(addresses) != self->count) return PyErr_Format(PyExc_ValueError, "each port needs an address");
    PyObject *routes = PyList_New(self->count);
    self->epoch = 0;
    for (uint32_t i = 0; routes && i < self->count; i++) {
        char *address = PyLong_AsVoidPtr(PyList_GetItem(addresses, i));
        int is_registered = PyErr_Occurred() ? -1 : call_point_at(self, i, address);
        if (is_registered < 0) Py_CLEAR(routes);
        else PyList_SetItem(routes, i, PyBool_FromLong(is_registered));
    }
    if (routes) self->epoch = self->context->epoch;
    return routes;
}

/* The HTP takes 64-bit integers, and keeps their lower halves. It also gives INT32_MIN back without its sign. */
static bool inputs_fit_32_bits(Call *self) {
    for (uint32_t port = 0; port < self->input_count; port++) {
        if (self->tensors[port].data_type != QNN_INT64) continue;
        const int64_t *values = (const int64_t *)self->ports[port].address;
        for (size_t i = 0; i < self->tensors[port].nbytes / sizeof *values; i++) {
            if (values[i] > INT32_MIN && values[i] <= INT32_MAX) continue;
            Py_XDECREF(PyObject_CallFunction(self->raise_failure, "iIL", 0, port, (long long)values[i]));
            return false;
        }
    }
    return true;
}

bool call_execute(Call *self, void *profile) {
    qnn_execute run = self->context->api->functions[QNN_GRAPH_EXECUTE];
    qnn_status status;
    if (self->narrows_integers && !inputs_fit_32_bits(self)) return false;
    Py_BEGIN_ALLOW_THREADS
    status = run(*self->graph, self->tensors, self->input_count, self->tensors + self->input_count,
                 self->count - self->input_count, profile, NULL);
    Py_END_ALLOW_THREADS
    if (status) Py_XDECREF(PyObject_CallFunction(self->raise_failure, "K", (unsigned long long)status));
    return !status;
}

bool call_execute_and_leave(Call *self, PyObject *report) {
    bool is_timed = report != Py_None;
    PyObject *start = is_timed ? PyObject_CallNoArgs(self->now) : NULL;
    bool succeeded = (start || !is_timed) && call_execute(self, NULL);
    PyObject *end = succeeded && is_timed ? PyObject_CallNoArgs(self->now) : NULL;
    gate_leave(self->context->gate);
    PyObject *duration = end ? PyNumber_Subtract(end, start) : NULL;
    PyObject *reported = duration ? PyObject_CallFunctionObjArgs(report, start, duration, NULL) : NULL;
    if (is_timed) succeeded = reported != NULL;
    Py_XDECREF(reported);
    Py_XDECREF(duration);
    Py_XDECREF(end);
    Py_XDECREF(start);
    return succeeded;
}

/* Takes the address of QNN's profiler, or 0. Needs the gate. */
static PyObject *execute(Call *self, PyObject *profile) {
    void *profiler = PyLong_AsVoidPtr(profile);
    if (PyErr_Occurred()) return NULL;
    if (!call_is_current(self)) return PyErr_Format(PyExc_RuntimeError, "the graph's handles are stale");
    return call_execute(self, profiler) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *get_is_current(Call *self, void *unused) { return PyBool_FromLong(call_is_current(self)); }

static PyGetSetDef call_attributes[] = {{"is_current", (getter)get_is_current, NULL, NULL, NULL}, {0}};

static PyMethodDef call_methods[] = {
    {"point_at", AS_METHOD(point_at), METH_O, NULL},
    {"execute", AS_METHOD(execute), METH_O, NULL},
    {0},
};

static PyType_Slot call_slots[] = {
    {Py_tp_new, call_new},
    {Py_tp_dealloc, call_dealloc},
    {Py_tp_methods, call_methods},
    {Py_tp_getset, call_attributes},
    {0},
};

static PyType_Spec call_spec = {"qnn_exec._core.Call", sizeof(Call), 0, Py_TPFLAGS_IMMUTABLETYPE, call_slots};

int call_start(PyObject *module) { return !(Call_Type = add_type(module, &call_spec)); }
