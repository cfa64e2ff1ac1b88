/* qnn_exec._core: the parts of a model's life that Python would make slow or unsafe. */
#include "py.h"

static PyObject *claim_qnn(PyObject *module, PyObject *unused) { return PyBool_FromLong(os_claim_qnn()); }

static PyMethodDef functions[] = {{"claim_qnn", claim_qnn, METH_NOARGS, NULL}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "qnn_exec._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    if (os_start()) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && (log_start(module) || gate_start(module) || context_start(module) || call_start(module) ||
                   fast_run_start(module)))
        Py_CLEAR(module);
    return module;
}
