/* Registering and deregistering memory. A handle and its pin enter the context's table in the call that makes the
   handle, and the pin goes only after the handle has: so a region is always deregistered before it is freed.

   QNN is given one descriptor or handle a call, as the runtimes that are known to work on devices do. */
#include "py.h"

static void *handle_of(PyObject *registration) {
    return PyLong_AsVoidPtr(PyTuple_GetItem(registration, REGISTRATION_HANDLE));
}

static void release_handles(Handles *self, void **handles, Py_ssize_t count) {
    qnn_mem_deregister deregister = self->api->functions[QNN_MEM_DEREGISTER];
    qnn_status failure = 0;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) {
        qnn_status status = handles[i] ? deregister(&handles[i], 1) : 0;
        if (status) failure = status;
    }
    Py_END_ALLOW_THREADS
    log_failure("memDeRegister", failure);
}

static bool record(Handles *self, PyObject *entry, void *handle) {
    PyObject *address, *tensor_type, *pin;
    if (!PyArg_ParseTuple(entry, "OOO", &address, &tensor_type, &pin)) return false;
    PyObject *registration = Py_BuildValue("OON", tensor_type, pin, PyLong_FromVoidPtr(handle));
    bool is_recorded = registration && PyDict_SetItem(self->registrations, address, registration) == 0;
    Py_XDECREF(registration);
    return is_recorded;
}

/* Takes a tuple of (address, tensor_type, pin), their descriptors, and whether to keep those that the backend takes
   if it refuses another. Returns the status of the first refusal. */
PyObject *handles_register(Handles *self, PyObject *args) {
    PyObject *entries;
    unsigned long long descriptors;
    int allows_partial;
    if (!PyArg_ParseTuple(args, "O!Kp", &PyTuple_Type, &entries, &descriptors, &allows_partial)) return NULL;
    if (self->closed || !self->context) return PyErr_Format(PyExc_ValueError, "the context is closed");
    Py_ssize_t count = Py_SIZE(entries), recorded = 0;
    void **handles = PyMem_Calloc((size_t)count, sizeof *handles);
    if (!handles) return PyErr_NoMemory();

    qnn_mem_register register_one = self->api->functions[QNN_MEM_REGISTER];
    qnn_status refusal = 0;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count && (allows_partial || !refusal); i++) {
        qnn_status status = register_one(self->context, (const qnn_descriptor *)descriptors + i, 1, &handles[i]);
        if (status) handles[i] = NULL;
        if (!refusal) refusal = status;
    }
    Py_END_ALLOW_THREADS

    while ((allows_partial || !refusal) && recorded < count &&
           (!handles[recorded] || record(self, PyTuple_GetItem(entries, recorded), handles[recorded])))
        recorded++;
    bool has_failed = PyErr_Occurred();
    if (recorded < count) release_handles(self, handles + recorded, count - recorded);
    PyMem_Free(handles);
    return has_failed ? NULL : PyLong_FromUnsignedLongLong(refusal);
}

/* Takes a list of addresses. Those that are not registered are passed over. */
PyObject *handles_deregister(Handles *self, PyObject *addresses) {
    Py_ssize_t count = PyList_Size(addresses), found = 0;
    PyObject *dropped = count < 0 ? NULL : PyTuple_New(count);
    if (!dropped) return NULL;
    void **handles = PyMem_Calloc((size_t)count, sizeof *handles);
    for (Py_ssize_t i = 0; handles && i < count; i++) {
        PyObject *address = PyList_GetItem(addresses, i);
        PyObject *registration = PyDict_GetItem(self->registrations, address);
        if (!registration) continue;
        handles[found] = handle_of(registration);
        PyTuple_SetItem(dropped, found++, Py_NewRef(registration));
        PyDict_DelItem(self->registrations, address);
    }
    if (found) {
        self->epoch++;
        release_handles(self, handles, found);
    }
    PyObject *result = handles ? Py_NewRef(Py_None) : PyErr_NoMemory();
    PyMem_Free(handles);
    Py_DECREF(dropped);
    return result;
}

void handles_deregister_all(Handles *self) {
    /* In batches, so that teardown needs no memory. */
    enum { BATCH = 256 };
    void *handles[BATCH];
    PyObject *registration;
    Py_ssize_t position = 0, count;
    self->epoch++;
    do {
        for (count = 0; count < BATCH && PyDict_Next(self->registrations, &position, NULL, &registration); count++)
            handles[count] = handle_of(registration);
        if (count) release_handles(self, handles, count);
    } while (count == BATCH);
    PyDict_Clear(self->registrations);
}
