/* The pool as numpy's data allocator. numpy calls these with or without the GIL. */
#include "py.h"

static void *shared_malloc(void *unused, size_t nbytes) {
    return py_note_numpy_array(py_raw_allocate(nbytes, false), nbytes);
}

static void *shared_calloc(void *unused, size_t count, size_t item_size) {
    size_t nbytes;
    if (__builtin_mul_overflow(count, item_size, &nbytes)) return NULL;
    return py_note_numpy_array(py_raw_allocate(nbytes, true), nbytes);
}

static void shared_free(void *unused, void *address, size_t nbytes) { py_raw_free(address); }

/* numpy grows some arrays by a fixed step. Room for half as much again makes all the copying linear. */
static void *allocate_with_room(size_t nbytes, size_t before) {
    size_t roomy = before + before / 2;
    void *address = before < nbytes && nbytes < roomy ? py_raw_allocate(roomy, false) : NULL;
    if (!address) return py_raw_allocate(nbytes, false);
    block *fresh = pool_block_at(address);
    (void)pool_resize(fresh, nbytes);
    pool_release(fresh);
    return address;
}

static void *shared_realloc(void *unused, void *address, size_t nbytes) {
    block *old = address ? pool_block_at(address) : NULL;
    if (!old) return py_raw_allocate(nbytes, false);
    /* The small cache sorts its blocks by size, so those keep theirs. */
    bool is_small = old->nbytes <= SMALL_CACHE_BYTES;
    void *moved = address;
    if (is_small || !pool_resize(old, nbytes)) {
        moved = is_small ? py_raw_allocate(nbytes, false) : allocate_with_room(nbytes, old->nbytes);
        if (moved) memcpy(moved, address, nbytes < old->nbytes ? nbytes : old->nbytes);
    }
    pool_release(old);
    if (moved && moved != address) py_raw_free(address);
    return moved;
}

static PyDataMem_Handler handler = {"sharedmem", 1, {NULL, shared_malloc, shared_calloc, shared_realloc, shared_free}};

static PyObject *get_numpy_handler(PyObject *module, PyObject *unused) { return PyDataMem_GetHandler(); }

static PyObject *set_numpy_handler(PyObject *module, PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, "mem_handler") ? PyDataMem_SetHandler(capsule) : NULL;
}

static PyMethodDef functions[] = {
    {"get_numpy_handler", get_numpy_handler, METH_NOARGS, NULL},
    {"set_numpy_handler", set_numpy_handler, METH_O, NULL},
    {0},
};

int py_numpy_allocator_start(PyObject *module) {
    PyObject *capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    int result = PyModule_AddObjectRef(module, "numpy_handler", capsule);
    Py_XDECREF(capsule);
    return result < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
