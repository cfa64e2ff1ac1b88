/* One QNN graph's execute call, over a ready-made array of tensor structs. */
#include "py.h"

PyTypeObject *NpuCall_Type;

static PyObject *call_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    unsigned long long graph, tensors;
    PyObject *owner, *tensor_types;
    NpuCall *self = (NpuCall *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!KKOIO!pOO", Handles_Type, &self->handles, &graph, &tensors, &owner,
                          &self->input_count, &PyTuple_Type, &tensor_types, &self->narrows_integers, &self->now,
                          &self->raise_failure)) {
        Py_DECREF(self);
        return NULL;
    }
    self->graph = (void **)graph;
    self->tensors = (qnn_tensor *)tensors;
    self->count = (uint32_t)Py_SIZE(tensor_types);
    if (!(self->ports = PyMem_Calloc(self->count, sizeof *self->ports))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (uint32_t i = 0; i < self->count; i++) self->ports[i].tensor_type = PyTuple_GetItem(tensor_types, i);
    return (PyObject *)self;
}

static void call_dealloc(NpuCall *self) {
    PyMem_Free(self->ports);
    Py_DECREF(self->arguments);
    free_instance((PyObject *)self);
}

int call_set_address(NpuCall *self, uint32_t port, char *address) {
    PyObject *registration = NULL;
    if (PyDict_Size(self->handles->registrations)) {
        PyObject *key = PyLong_FromVoidPtr(address);
        if (!key) return -1;
        registration = PyDict_GetItem(self->handles->registrations, key);
        Py_DECREF(key);
    }
    PyObject *tensor_type = registration ? PyTuple_GetItem(registration, REGISTRATION_TYPE) : NULL;
    int is_registered = tensor_type ? PyObject_RichCompareBool(tensor_type, self->ports[port].tensor_type, Py_EQ) : 0;
    qnn_tensor *tensor = &self->tensors[port];
    self->ports[port].address = address;
    tensor->memory_type = is_registered > 0 ? QNN_HANDLE_MEMORY : QNN_RAW_MEMORY;
    tensor->memory = is_registered > 0 ? PyLong_AsVoidPtr(PyTuple_GetItem(registration, REGISTRATION_HANDLE)) : address;
    return is_registered;
}

/* Takes each port's address, and returns whether each is registered. Needs the lock. */
static PyObject *set_addresses(NpuCall *self, PyObject *addresses) {
    if (PyList_Size(addresses) != self->count) return PyErr_Format(PyExc_ValueError, "each port needs an address");
    PyObject *registered = PyList_New(self->count);
    self->epoch = 0;
    for (uint32_t i = 0; registered && i < self->count; i++) {
        char *address = PyLong_AsVoidPtr(PyList_GetItem(addresses, i));
        int is_registered = PyErr_Occurred() ? -1 : call_set_address(self, i, address);
        if (is_registered < 0) Py_CLEAR(registered);
        else PyList_SetItem(registered, i, PyBool_FromLong(is_registered));
    }
    if (registered) self->epoch = self->handles->epoch;
    return registered;
}

/* The HTP takes 64-bit integers, and keeps their lower halves. It also gives INT32_MIN back without its sign. */
static bool inputs_fit_32_bits(NpuCall *self) {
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

bool call_execute(NpuCall *self, void *profile) {
    qnn_execute run = self->handles->api->functions[QNN_GRAPH_EXECUTE];
    qnn_status status;
    if (self->narrows_integers && !inputs_fit_32_bits(self)) return false;
    Py_BEGIN_ALLOW_THREADS
    status = run(*self->graph, self->tensors, self->input_count, self->tensors + self->input_count,
                 self->count - self->input_count, profile, NULL);
    Py_END_ALLOW_THREADS
    if (status) Py_XDECREF(PyObject_CallFunction(self->raise_failure, "K", (unsigned long long)status));
    return !status;
}

bool call_execute_and_unlock(NpuCall *self, PyObject *report) {
    bool is_timed = report != Py_None;
    PyObject *start = is_timed ? PyObject_CallNoArgs(self->now) : NULL;
    bool succeeded = (start || !is_timed) && call_execute(self, NULL);
    PyObject *end = succeeded && is_timed ? PyObject_CallNoArgs(self->now) : NULL;
    lock_release(self->handles->lock);
    PyObject *duration = end ? PyNumber_Subtract(end, start) : NULL;
    if (is_timed) succeeded = duration && call_succeeded(PyObject_CallFunctionObjArgs(report, start, duration, NULL));
    Py_XDECREF(duration);
    Py_XDECREF(end);
    Py_XDECREF(start);
    return succeeded;
}

/* Takes the address of QNN's profiler, or 0. Needs the lock. */
static PyObject *execute(NpuCall *self, PyObject *profile) {
    void *profiler = PyLong_AsVoidPtr(profile);
    if (PyErr_Occurred()) return NULL;
    if (!call_is_current(self)) return PyErr_Format(PyExc_RuntimeError, "the graph's handles are stale");
    return call_execute(self, profiler) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *get_is_current(NpuCall *self, void *unused) { return PyBool_FromLong(call_is_current(self)); }
static PyObject *get_tensors(NpuCall *self, void *unused) { return PyLong_FromVoidPtr(self->tensors); }

static PyGetSetDef call_attributes[] = {
    {"tensors", (getter)get_tensors, NULL, NULL, NULL},
    {"is_current", (getter)get_is_current, NULL, NULL, NULL},
    {0},
};

static PyMethodDef call_methods[] = {
    {"set_addresses", AS_METHOD(set_addresses), METH_O, NULL},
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

int call_start(PyObject *module) {
    return !(NpuCall_Type = add_type(module, "qnn_exec._core.NpuCall", sizeof(NpuCall), 0, call_slots));
}
