/* sharedmem._core: the pool's settings and books. The other files here add their own parts. */
#define SHAREDMEM_IMPORTS_NUMPY
#include "py.h"

#include "../pool/guards.h"
#include "../pool/small_cache.h"

static PyObject *set_hooks(PyObject *module, PyObject *hooks) {
    Py_XDECREF(py_hooks);
    py_hooks = Py_NewRef(hooks);
    Py_RETURN_NONE;
}

static PyObject *report_allocations(PyObject *module, PyObject *enabled) {
    py_reports_allocations = enabled == Py_True;
    Py_RETURN_NONE;
}

static PyObject *set_provider(PyObject *module, PyObject *args) {
    int kind;
    unsigned long long alloc = 0, alloc2 = 0, release = 0, to_fd = 0;
    if (!PyArg_ParseTuple(args, "i|KKKK", &kind, &alloc, &alloc2, &release, &to_fd)) return NULL;
    provider source = {(provider_kind)kind, (void *)alloc, (void *)alloc2, (void *)release, (void *)to_fd};
    small_cache_flush();
    return PyLong_FromLong(pool_set_provider(&source));
}

static PyObject *set_limit(PyObject *module, PyObject *argument) {
    size_t limit;
    if (!py_parse_size(argument, "limit", &limit)) return NULL;
    /* No address space is larger, and sums of sizes below this cannot overflow. */
    size_t largest = (size_t)1 << 57;
    pool_set_limit(limit < largest ? limit : largest);
    Py_RETURN_NONE;
}

static PyObject *set_debug(PyObject *module, PyObject *enabled) {
    pool_set_debug(enabled == Py_True);
    Py_RETURN_NONE;
}

static PyObject *alloc_address(PyObject *module, PyObject *args) {
    PyObject *nbytes, *alignment;
    pool_request request = {.holder = HELD_BY_CALLER};
    if (!PyArg_ParseTuple(args, "OO", &nbytes, &alignment) || !py_parse_size(nbytes, "nbytes", &request.nbytes) ||
        !py_parse_alignment(alignment, &request.alignment))
        return NULL;
    block *fresh = py_allocate(&request);
    return fresh ? PyLong_FromVoidPtr(fresh->address) : NULL;
}

static PyObject *free_address(PyObject *module, PyObject *argument) {
    char *address;
    if (!py_address_converter(argument, &address)) return NULL;
    bool was_held = pool_free_address(address, HELD_BY_CALLER);
    py_attend();
    return PyBool_FromLong(was_held);
}

static PyObject *trim(PyObject *module, PyObject *unused) {
    small_cache_flush();
    pool_trim();
    py_attend();
    Py_RETURN_NONE;
}

static PyObject *attend(PyObject *module, PyObject *unused) {
    py_attend();
    Py_RETURN_NONE;
}

static PyObject *counters(PyObject *module, PyObject *unused) {
    small_cache_flush();
    pool_counters now = pool_read_counters();
    return Py_BuildValue("nnnnnnn", now.live_buffers, now.in_use_bytes, now.peak_bytes, now.reserved_bytes,
                         now.cached_bytes, now.regions, now.limit);
}

static PyObject *is_valid(PyObject *module, PyObject *unused) { return PyBool_FromLong(pool_is_valid()); }

static PyObject *take_damage(PyObject *module, PyObject *unused) {
    guard_damage damage;
    if (!guards_take_damage(&damage)) Py_RETURN_NONE;
    return Py_BuildValue("nnI", damage.nbytes, damage.offset, damage.site);
}

typedef struct {
    int64_t fd, region_nbytes, offset, nbytes, site;
} walk_row;

typedef struct {
    walk_row *rows;
    size_t count, capacity;
    bool failed;
} walk_rows;

/* Under the mutex no Python object may be made: a collection could free a block and deadlock. */
static void add_row(void *state, const region *home, const block *live) {
    walk_rows *list = state;
    if (list->count == list->capacity) {
        walk_row *grown = realloc(list->rows, (2 * list->capacity + 64) * sizeof *grown);
        list->failed |= !grown;
        if (!grown) return;
        list->rows = grown;
        list->capacity = 2 * list->capacity + 64;
    }
    list->rows[list->count++] = (walk_row){home->map.fd, (int64_t)home->map.size,
                                           live ? live->address - home->map.base : -1,
                                           live ? (int64_t)live->nbytes : 0, live ? live->site : 0};
}

static PyObject *walk(PyObject *module, PyObject *unused) {
    walk_rows list = {0};
    small_cache_flush();
    pool_walk(add_row, &list);
    PyObject *packed = list.failed ? PyErr_NoMemory()
                                   : PyBytes_FromStringAndSize((char *)list.rows, (Py_ssize_t)(list.count * sizeof(walk_row)));
    free(list.rows);
    return packed;
}

static PyMethodDef functions[] = {
    {"set_hooks", set_hooks, METH_O, NULL},
    {"report_allocations", report_allocations, METH_O, NULL},
    {"set_provider", set_provider, METH_VARARGS, NULL},
    {"set_limit", set_limit, METH_O, NULL},
    {"set_debug", set_debug, METH_O, NULL},
    {"alloc_address", alloc_address, METH_VARARGS, NULL},
    {"free_address", free_address, METH_O, NULL},
    {"trim", trim, METH_NOARGS, NULL},
    {"attend", attend, METH_NOARGS, NULL},
    {"counters", counters, METH_NOARGS, NULL},
    {"is_valid", is_valid, METH_NOARGS, NULL},
    {"take_damage", take_damage, METH_NOARGS, NULL},
    {"walk", walk, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "sharedmem._core", .m_size = -1,
                                 .m_methods = functions};

static int add_constants(PyObject *module) {
    return PyModule_AddIntMacro(module, PROVIDER_RPCMEM) || PyModule_AddIntMacro(module, PROVIDER_DMA_HEAP) ||
           PyModule_AddIntMacro(module, PROVIDER_MEMFD) || PyModule_AddIntMacro(module, POOL_OVER_BUDGET) ||
           PyModule_AddStringMacro(module, PROVIDER_HEAP_PATH);
}

PyMODINIT_FUNC PyInit__core(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    if (pool_start() || small_cache_start()) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_constants(module) || py_arguments_start(module) || py_lease_start(module) ||
                   py_pin_start(module) || py_buffer_start(module) || py_array_start(module) ||
                   py_tensor_start(module) || py_dlpack_start(module) || py_numpy_allocator_start(module)))
        Py_CLEAR(module);
    return module;
}
