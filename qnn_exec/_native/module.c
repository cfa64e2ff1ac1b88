/* qnn_exec._core: locks, QNN's handles and the run paths, which would be slow or unsafe in Python. */
#include "py.h"

static PyObject *claim_qnn(PyObject *module, PyObject *unused) { return PyBool_FromLong(os_claim_qnn()); }

static void release_unless_inherited(PyObject *keeper) {
    if ((uintptr_t)PyCapsule_GetContext(keeper) == os_generation)
        Py_DECREF((PyObject *)PyCapsule_GetPointer(keeper, NULL));
}

/* Returns a capsule that owns a reference to the object. In a forked child, that reference is never dropped. */
static PyObject *leak_if_forked(PyObject *module, PyObject *object) {
    PyObject *keeper = PyCapsule_New(object, NULL, release_unless_inherited);
    if (!keeper) return NULL;
    Py_INCREF(object);
    PyCapsule_SetContext(keeper, (void *)(uintptr_t)os_generation);
    return keeper;
}

static PyMethodDef functions[] = {
    {"claim_qnn", claim_qnn, METH_NOARGS, NULL},
    {"leak_if_forked", leak_if_forked, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "qnn_exec._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    if (os_start()) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && (log_start(module) || lock_start(module) || handles_start(module) || call_start(module) ||
                   fast_run_start(module) || bound_run_start(module) || callbacks_start(module)))
        Py_CLEAR(module);
    return module;
}
