/* The pool as numpy's data allocator. numpy calls these with or without the GIL. */
#include "py.h"

#include "../pool/small_cache.h"

static void *allocate_with_python(const pool_request *request) {
    if (!Py_IsInitialized()) return NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    block *fresh = py_allocate(request);
    /* On failure numpy raises a MemoryError of its own. */
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
    return fresh ? fresh->address : NULL;
}

static void *allocate(size_t nbytes, bool zeroed) {
    pool_request request = {.nbytes = nbytes, .zeroed = zeroed, .holder = HELD_BY_NUMPY};
    block *fresh = nbytes <= SMALL_CACHE_BYTES && !py_reports_allocations ? small_cache_allocate(nbytes) : NULL;
    if (fresh) return zeroed ? memset(fresh->address, 0, nbytes) : fresh->address;
    if (!py_reports_allocations && pool_allocate(&request, false, &fresh) == 0) return fresh->address;
    return nbytes <= PY_SSIZE_T_MAX ? allocate_with_python(&request) : NULL;
}

static void *shared_malloc(void *unused, size_t nbytes) { return allocate(nbytes, false); }

static void *shared_calloc(void *unused, size_t count, size_t item_size) {
    size_t nbytes;
    return __builtin_mul_overflow(count, item_size, &nbytes) ? NULL : allocate(nbytes, true);
}

static void shared_free(void *unused, void *address, size_t nbytes) {
    if (small_cache_keep(address)) return;
    (void)pool_free_address(address, HELD_BY_NUMPY);
    if (!atomic_load_explicit(&pool_wants_attention, memory_order_relaxed) || !Py_IsInitialized()) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    py_attend();
    PyGILState_Release(gil);
}

static void *shared_realloc(void *unused, void *address, size_t nbytes) {
    char *moved = allocate(nbytes, false);
    block *old = moved && address ? pool_block_at(address) : NULL;
    if (old) {
        memcpy(moved, address, nbytes < old->nbytes ? nbytes : old->nbytes);
        pool_release(old);
        shared_free(NULL, address, 0);
    }
    return moved;
}

static PyDataMem_Handler handler = {"sharedmem", 1, {NULL, shared_malloc, shared_calloc, shared_realloc, shared_free}};

static PyObject *set_numpy_handler(PyObject *module, PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, "mem_handler") ? PyDataMem_SetHandler(capsule) : NULL;
}

static PyMethodDef functions[] = {{"set_numpy_handler", set_numpy_handler, METH_O, NULL}, {0}};

int py_numpy_allocator_start(PyObject *module) {
    PyObject *capsule = PyCapsule_New(&handler, "mem_handler", NULL);
    int result = PyModule_AddObjectRef(module, "numpy_handler", capsule);
    Py_XDECREF(capsule);
    return result < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
