/* qnn_exec._core: the parts of a run that Python would make slow or unsafe. */
#include "py.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "qnn_exec._core", .m_size = -1};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (process_start(module) || log_start(module) || gate_start(module) || call_start(module)))
        Py_CLEAR(module);
    return module;
}
