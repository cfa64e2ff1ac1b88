/* Received fds, owned from the moment that they arrive, so that no interrupt can leak one. */
#include "py.h"

typedef struct {
    PyObject_HEAD
    int fd;
} Descriptor;

static PyTypeObject *Descriptor_Type;

static void descriptor_dealloc(Descriptor *self) {
    int fd = self->fd;
    free_instance((PyObject *)self);
    /* Closing the last fd of a file frees its pages. */
    Py_BEGIN_ALLOW_THREADS
    os_close(fd);
    Py_END_ALLOW_THREADS
}

static PyObject *get_fd(Descriptor *self, void *unused) { return PyLong_FromLong(self->fd); }

static PyGetSetDef descriptor_attributes[] = {{"fd", (getter)get_fd, NULL, NULL, NULL}, {0}};

static PyType_Slot descriptor_slots[] = {
    {Py_tp_dealloc, descriptor_dealloc},
    {Py_tp_getset, descriptor_attributes},
    {0},
};

/* Keeps the first fd of a message, and closes any other. */
static void own(int fd, Descriptor **first) {
    if (!*first && (*first = (Descriptor *)PyType_GenericAlloc(Descriptor_Type, 0))) (*first)->fd = fd;
    else os_close(fd);
}

static PyObject *receive_with_fd(PyObject *module, PyObject *args) {
    PyObject *connection, *data, *controls, *unused;
    Py_ssize_t nbytes, control_bytes;
    int flags;
    if (!PyArg_ParseTuple(args, "Onni", &connection, &nbytes, &control_bytes, &flags)) return NULL;
    PyObject *message = PyObject_CallMethod(connection, "recvmsg", "nni", nbytes, control_bytes, flags);
    if (!message) return NULL;
    Descriptor *first = NULL;
    bool is_good = PyArg_ParseTuple(message, "OO!OO", &data, &PyList_Type, &controls, &unused, &unused);
    for (Py_ssize_t i = 0; is_good && i < PyList_Size(controls); i++) {
        int level, type, fd;
        const char *payload;
        Py_ssize_t length;
        is_good = PyArg_ParseTuple(PyList_GetItem(controls, i), "iiy#", &level, &type, &payload, &length);
        if (!is_good || !os_control_carries_fds(level, type)) continue;
        for (size_t at = 0; at + sizeof fd <= (size_t)length; at += sizeof fd) {
            memcpy(&fd, payload + at, sizeof fd);
            own(fd, &first);
        }
    }
    PyObject *result = PyErr_Occurred() ? NULL : PyTuple_Pack(2, data, first ? (PyObject *)first : Py_None);
    Py_XDECREF((PyObject *)first);
    Py_DECREF(message);
    return result;
}

static PyMethodDef functions[] = {{"receive_with_fd", receive_with_fd, METH_VARARGS, NULL}, {0}};

int py_descriptor_start(PyObject *module) {
    Descriptor_Type = add_type(module, "sharedmem._core.Descriptor", sizeof(Descriptor),
                               Py_TPFLAGS_DISALLOW_INSTANTIATION, descriptor_slots);
    return Descriptor_Type ? PyModule_AddFunctions(module, functions) : -1;
}
