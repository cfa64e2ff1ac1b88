/* What the files of qnn_exec._core share. Unless it says otherwise, a function needs the GIL. */
#pragma once

#include "../../sharedmem/_native/extension.h"
#include "os.h"
#include "qnn_abi.h"

/* lock.c */
typedef struct Lock Lock;
extern PyTypeObject *Lock_Type;
extern Lock *library_lock;
/* Returns false, with an exception set, if this thread may not take the lock or was interrupted while waiting. */
bool lock_acquire(Lock *lock);
/* Waits without interruption. Returns false, with no exception, if QNN has been shut down. */
bool library_lock_acquire_for_teardown(void);
/* Runs the deferred work first. Preserves any pending exception. */
void lock_release(Lock *lock);
int lock_call_when_free(Lock *lock, PyObject *work);
bool lock_is_inherited(const Lock *lock);
int lock_start(PyObject *module);

/* handles.c */
enum { PROFILE_CELL, POWER_CELL, CELLS };

/* Storage that QNN writes a handle straight into, so that an interrupt cannot leak it. */
typedef struct {
    uint64_t value;
    qnn_status (*destroy)(uint64_t);
} owned_cell;

typedef struct Handles {
    PyObject_HEAD
    Lock *lock;
    const qnn_interface *api;
    void *context;           /* NULL unless it is loaded */
    PyObject *registrations; /* address -> (tensor_type, pin, handle) */
    uint64_t epoch;          /* goes up whenever a handle is freed */
    struct Handles *leader;  /* owns the group's spill-fill buffer, and so is freed after its members */
    size_t members;
    owned_cell cells[CELLS];
    bool closed;
} Handles;

enum { REGISTRATION_TYPE, REGISTRATION_PIN, REGISTRATION_HANDLE };

extern PyTypeObject *Handles_Type;
int handles_start(PyObject *module);

/* registration.c */
PyObject *handles_register(Handles *self, PyObject *args);
PyObject *handles_deregister(Handles *self, PyObject *addresses);
void handles_deregister_all(Handles *self);

/* npu_call.c */
typedef struct {
    PyObject *tensor_type;
    char *address;
} call_port;

typedef struct {
    PyObject_HEAD
    Handles *handles;
    void **graph;        /* where the context keeps the graph's handle */
    qnn_tensor *tensors; /* inputs, then outputs */
    call_port *ports;
    uint32_t input_count, count;
    uint64_t epoch; /* that of `handles` when all the addresses were last set; else 0 */
    int narrows_integers;
    PyObject *now, *raise_failure;
    PyObject *arguments; /* owns everything that the fields above borrow */
} NpuCall;

extern PyTypeObject *NpuCall_Type;
/* Sets a port's memory. Returns 1 if it is registered with the port's type, 0 if it goes by address, and -1 on error.
   Needs the lock. */
int call_set_address(NpuCall *self, uint32_t port, char *address);
/* Whether the addresses are set, and no handle has been freed since. */
static inline bool call_is_current(const NpuCall *self) {
    return self->epoch == self->handles->epoch && self->handles->context && !self->handles->closed;
}
/* Runs the graph. Needs the lock, and a current call. `profile` is QNN's profiler, or NULL. */
bool call_execute(NpuCall *self, void *profile);
/* Runs the graph and releases the lock. Then calls report(start, duration), unless `report` is None. */
bool call_execute_and_unlock(NpuCall *self, PyObject *report);
int call_start(PyObject *module);

int fast_run_start(PyObject *module);
int bound_run_start(PyObject *module);

/* log.c: hands any waiting lines of QNN's log to Python, and leaves any exception as it is. */
void log_forward(void);
/* Queues a warning unless the status is 0. */
void log_failure(const char *call, qnn_status status);
int log_start(PyObject *module);

/* callbacks.c: calls `work` from a deallocator or the like, where no exception can be raised. If Ctrl-C interrupts it,
   it is called again, and the interrupt is raised afterwards. */
void call_despite_interrupts(PyObject *work);
int callbacks_start(PyObject *module);
