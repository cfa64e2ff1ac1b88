/* qnn_exec._core: the parts of a model's life that Python would make slow or unsafe. */
#include "py.h"

static PyObject *claim_qnn(PyObject *module, PyObject *unused) { return PyBool_FromLong(os_claim_qnn()); }

static void release_unless_inherited(PyObject *keeper) {
    if ((uintptr_t)PyCapsule_GetContext(keeper) == os_generation)
        Py_DECREF((PyObject *)PyCapsule_GetPointer(keeper, NULL));
}

/* Returns a holder of the object. In a forked child, it never lets go. */
static PyObject *keep_from_children(PyObject *module, PyObject *object) {
    PyObject *keeper = PyCapsule_New(object, NULL, release_unless_inherited);
    if (!keeper) return NULL;
    Py_INCREF(object);
    PyCapsule_SetContext(keeper, (void *)(uintptr_t)os_generation);
    return keeper;
}

static PyMethodDef functions[] = {
    {"claim_qnn", claim_qnn, METH_NOARGS, NULL},
    {"keep_from_children", keep_from_children, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "qnn_exec._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    if (os_start()) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && (log_start(module) || gate_start(module) || context_start(module) || call_start(module) ||
                   fast_run_start(module) || bound_run_start(module) || callbacks_start(module)))
        Py_CLEAR(module);
    return module;
}
