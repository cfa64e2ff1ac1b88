/* What the files of qnn_exec._core share. Unless it says otherwise, a function needs the GIL. */
#ifndef QNN_EXEC_PY_H
#define QNN_EXEC_PY_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "os.h"
#include "qnn_abi.h"

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* gate.c */
typedef struct Gate Gate;
extern PyTypeObject *Gate_Type;
extern Gate *library_gate;
/* False, with an exception, if it cannot be had or the wait was interrupted. */
bool gate_enter(Gate *gate);
/* For teardown, which cannot fail. False if QNN must not be called any more. */
bool library_gate_enter_for_teardown(void);
/* Leaves any exception as it is. */
void gate_leave(Gate *gate);
int gate_call_when_free(Gate *gate, PyObject *work);
bool gate_is_inherited(const Gate *gate);
int gate_start(PyObject *module);

/* context.c */
enum { PROFILE_CELL, POWER_CELL, CELLS };

typedef struct {
    uint64_t value;
    qnn_status (*destroy)(uint64_t);
} owned_cell;

typedef struct Context {
    PyObject_HEAD
    Gate *gate;
    const qnn_interface *api;
    void *handle;            /* NULL unless it is loaded */
    PyObject *registrations; /* address -> (form, pin, handle) */
    uint64_t epoch;          /* goes up whenever a handle dies */
    struct Context *leader;  /* owns the group's spill-fill buffer, and so is freed after its members */
    size_t members;
    owned_cell cells[CELLS];
    bool closed;
} Context;

enum { REGISTRATION_FORM, REGISTRATION_PIN, REGISTRATION_HANDLE };

extern PyTypeObject *Context_Type;
int context_start(PyObject *module);

/* registration.c */
PyObject *context_register(Context *self, PyObject *args);
PyObject *context_deregister(Context *self, PyObject *addresses);
void context_deregister_all(Context *self);

/* call.c */
typedef struct {
    PyObject *form;
    char *address;
} call_port;

typedef struct {
    PyObject_HEAD
    Context *context;
    void **graph;        /* where the context keeps the graph's handle */
    qnn_tensor *tensors; /* inputs, then outputs */
    call_port *ports;
    uint32_t input_count, count;
    uint64_t epoch; /* the context's, when every port was last pointed somewhere; else 0 */
    int narrows_integers;
    PyObject *now, *raise_failure;
    PyObject *arguments; /* owns everything that the fields above borrow */
} Call;

extern PyTypeObject *Call_Type;
/* 1 if the place is registered in the port's form, 0 if it goes by address, -1 on error. Needs the gate. */
int call_point_at(Call *self, uint32_t port, char *address);
/* False once a handle that it may use has died. */
static inline bool call_is_current(const Call *self) {
    return self->epoch == self->context->epoch && self->context->handle && !self->context->closed;
}
/* Needs the gate, and a current call. `profile` is QNN's profiler, or NULL. */
bool call_execute(Call *self, void *profile);
/* Executes, and leaves the gate. Then tells `report`, unless that is None, the start and the duration. */
bool call_execute_and_leave(Call *self, PyObject *report);
int call_start(PyObject *module);

int fast_run_start(PyObject *module);
int bound_run_start(PyObject *module);

/* log.c: hands any waiting lines of QNN's log to Python, and leaves any exception as it is. */
void log_forward(void);
/* Queues a warning unless the status is 0. */
void log_failure(const char *call, qnn_status status);
int log_start(PyObject *module);

/* callbacks.c: for work that runs where an exception may be on its way up, with nobody to raise to.
   If Ctrl-C cuts it short, it is called again, and the interrupt is raised afterwards. */
void call_to_the_end(PyObject *work);
int callbacks_start(PyObject *module);

/* Returns a reference that lives as long as the process. */
static inline PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static inline void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

#endif
