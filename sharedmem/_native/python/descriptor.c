/* Received fds, owned from the moment that they arrive, so that no interrupt can leak one. */
#include "py.h"

/* An fd's owner is a capsule, whose pointer is the fd plus one because it cannot be NULL. */
static void close_owned(PyObject *owner) {
    int fd = (int)((intptr_t)PyCapsule_GetPointer(owner, NULL) - 1);
    /* Closing the last fd of a file frees its pages. */
    Py_BEGIN_ALLOW_THREADS
    os_close(fd);
    Py_END_ALLOW_THREADS
}

/* Returns the bytes, the message's first fd, and an object that closes that fd when it goes, or None if there was no
   fd. Any further fd is closed at once. */
static PyObject *receive_with_fd(PyObject *module, PyObject *args) {
    PyObject *connection, *data, *controls, *unused;
    Py_ssize_t nbytes, control_bytes;
    int flags;
    if (!PyArg_ParseTuple(args, "Onni", &connection, &nbytes, &control_bytes, &flags)) return NULL;
    PyObject *message = PyObject_CallMethod(connection, "recvmsg", "nni", nbytes, control_bytes, flags);
    if (!message) return NULL;
    PyObject *owner = NULL;
    int first = -1;
    bool is_good = PyArg_ParseTuple(message, "OO!OO", &data, &PyList_Type, &controls, &unused, &unused);
    for (Py_ssize_t i = 0; is_good && i < PyList_Size(controls); i++) {
        int level, type, fd;
        const char *payload;
        Py_ssize_t length;
        is_good = PyArg_ParseTuple(PyList_GetItem(controls, i), "iiy#", &level, &type, &payload, &length);
        if (!is_good || !os_control_carries_fds(level, type)) continue;
        for (size_t at = 0; at + sizeof fd <= (size_t)length; at += sizeof fd) {
            memcpy(&fd, payload + at, sizeof fd);
            if (!owner && (owner = PyCapsule_New((void *)((intptr_t)fd + 1), NULL, close_owned))) first = fd;
            else os_close(fd);
        }
    }
    PyObject *result = PyErr_Occurred() ? NULL : Py_BuildValue("OiO", data, first, owner ? owner : Py_None);
    Py_XDECREF(owner);
    Py_DECREF(message);
    return result;
}

static PyMethodDef functions[] = {{"receive_with_fd", receive_with_fd, METH_VARARGS, NULL}, {0}};

int py_descriptor_start(PyObject *module) { return PyModule_AddFunctions(module, functions); }
