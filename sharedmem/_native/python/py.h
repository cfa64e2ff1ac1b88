/* What the Python-facing files share. Unless it says otherwise, a function needs the GIL. */
#pragma once

#include "../extension.h"

#define PY_ARRAY_UNIQUE_SYMBOL sharedmem_numpy_api
#ifndef SHAREDMEM_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../pool/pool.h"

/* allocate.c: the pool, with the hooks that Python installs around it. */
extern PyObject *py_hooks;
extern bool py_is_capturing, py_numbers_sites; /* a profile is open; debug mode is on */
extern atomic_bool py_reports_allocations;     /* either, for callers without the GIL */
block *py_allocate(const pool_request *request);
/* Notifies Python of retired regions and damaged guards, if there are any. Safe in a deallocator. */
void py_notify(void);
/* Like any call that frees a block or drops a pin, this may let go of the GIL meanwhile. */
static inline void py_release(block *held) {
    pool_release(held);
    if (atomic_load_explicit(&pool_must_notify, memory_order_relaxed)) py_notify();
}

/* malloc and free for other libraries: any thread, with or without the GIL. NULL is a refusal, and raises nothing. */
void *py_raw_allocate(size_t nbytes, bool zeroed);
void py_raw_free(void *address);
/* The cause of this thread's last refusal. */
const char *py_raw_refusal(void);

/* gil.c: these need no GIL. */
bool py_holds_gil(void);
void *py_release_gil_if_held(void);
void py_restore_gil(void *released);
/* Fails, with an ImportError, if this Python runs without a GIL. */
int py_gil_start(void);

/* interrupts.c: a shield sets aside the exception that is on its way up, and the first interrupt that follows. */
typedef struct {
    PyObject *type, *value, *traceback, *interrupt;
    int ordinary_errors;
} py_shield;

void py_shield_begin(py_shield *shield);
/* True if the last call raised something other than `expected`, which is then set aside: make that call again. */
bool py_shield_was_interrupted(py_shield *shield, PyObject *expected);
/* Drops any new error. The interrupt is raised in the next Python code that runs. */
void py_shield_end_and_postpone(py_shield *shield);
/* Leaves set the interrupt, else the earlier exception, else any new error. */
void py_shield_end_and_raise(py_shield *shield);

/* capture.c */
typedef enum { RECORD_RUN, RECORD_ALLOCATION, RECORD_ARRAY, RECORD_ASSIGNMENT, RECORD_EVENT, RECORD_KINDS } record_kind;
/* Tells the open profiles of something that happened now. Takes over `detail`, which may be NULL after an error. */
bool py_capture(record_kind kind, PyObject *detail);
/* How many runs have been reported. Needs no GIL. */
extern atomic_size_t py_runs_reported;
int py_capture_start(PyObject *module);

/* libraries.c: returns the address. Needs no GIL. */
void *py_note_numpy_array(void *address, size_t nbytes);
int py_libraries_start(PyObject *module);

/* arguments.c */
typedef struct {
    PyArray_Descr *dtype; /* an owned reference */
    int rank;
    size_t nbytes;
    npy_intp shape[NPY_MAXDIMS];
} py_layout;

/* Fills `values` with borrowed references or NULL, in the order of the interned `names`. */
bool py_parse_call(const char *function, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                   PyObject *const *names, int positional, int total, PyObject **values);
bool py_parse_size(PyObject *value, const char *what, size_t *out);
bool py_parse_alignment(PyObject *value, size_t *out);
bool py_parse_layout(PyObject *shape, PyObject *dtype, py_layout *out);
int py_address_converter(PyObject *value, void *out);
int py_arguments_start(PyObject *module);

/* Equal for equal shapes and dtypes, and never 0. */
static inline uint32_t py_hash_layout(const py_layout *layout) {
    uint32_t hash = (uint32_t)layout->dtype->type_num;
    /* int64 has two type numbers. The sizes tell the rest of the integers apart. */
    if (PyTypeNum_ISINTEGER(hash)) hash = PyTypeNum_ISSIGNED(hash) ? NPY_INT : NPY_UINT;
    for (int i = 0; i < layout->rank; i++) hash = pool_hash(hash, (uint64_t)layout->shape[i]);
    return hash >> 1 | 1u << 30;
}

/* lease.c: one reference to a block, over some of its bytes. It cannot be closed, which makes it
   a safe base for every view. */
typedef struct {
    PyObject_HEAD
    block *held;
    char *address;
    size_t nbytes;
} Lease;

extern PyTypeObject *Lease_Type;
/* Takes over the reference, also on failure. */
PyObject *py_lease_new(block *held, char *address, size_t nbytes);
int py_lease_start(PyObject *module);

/* array.c */
PyObject *py_array_over(Lease *lease, PyArray_Descr *dtype, int rank, const npy_intp *shape, const npy_intp *strides);
int py_array_start(PyObject *module);

/* tensor.c */
typedef struct {
    PyObject_HEAD
    Lease *lease;
    PyArray_Descr *dtype;
    npy_intp *shape, *strides; /* one allocation */
    size_t nbytes;
    int rank;
    bool is_contiguous;
    bool splits_items; /* a stride is no multiple of the item size */
    int dlpack_code;   /* negative if DLPack has no such type */
} Tensor;

int py_tensor_start(PyObject *module);

/* dlpack.c */
int py_dlpack_code(PyArray_Descr *dtype);
PyObject *py_dlpack_export(Tensor *tensor, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *py_dlpack_device(PyObject *tensor, PyObject *unused);
int py_dlpack_start(PyObject *module);

int py_sampler_start(PyObject *module);
int py_buffer_start(PyObject *module);
int py_descriptor_start(PyObject *module);
int py_context_manager_start(PyObject *module);
int py_pin_start(PyObject *module);
int py_extra_cache_start(PyObject *module);
int py_numpy_allocator_start(PyObject *module);

/* torch_allocator.c: once torch is hooked, the observer hears of each of its allocations, shared or not. It is called
   in any thread, mostly without the GIL and perhaps under one of torch's locks. */
extern void (*_Atomic py_torch_observer)(size_t nbytes);
/* For the observer: false if waiting for the GIL could deadlock. Needs no GIL. */
bool py_torch_may_take_gil(void);
int py_torch_allocator_start(PyObject *module);
