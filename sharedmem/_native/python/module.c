/* sharedmem._core: the pool's settings and counters. The other files here add their own parts. */
#define SHAREDMEM_IMPORTS_NUMPY
#include "py.h"

#include <errno.h>

static PyObject *set_hooks(PyObject *module, PyObject *hooks) {
    Py_XDECREF(py_hooks);
    py_hooks = Py_NewRef(hooks);
    Py_RETURN_NONE;
}

static PyObject *set_provider(PyObject *module, PyObject *args) {
    const char *name;
    unsigned long long alloc = 0, alloc2 = 0, release = 0, to_fd = 0;
    if (!PyArg_ParseTuple(args, "s|KKKK", &name, &alloc, &alloc2, &release, &to_fd)) return NULL;
    const provider *source = provider_of_system(name);
    if (!source && alloc)
        source =
            provider_over_rpcmem((rpcmem_functions){(void *)alloc, (void *)alloc2, (void *)release, (void *)to_fd});
    if (!source) return PyLong_FromLong(ENODEV);
    int error = pool_set_provider(source);
    small_cache_flush();
    return PyLong_FromLong(error);
}

static PyObject *provider_name(PyObject *module, PyObject *unused) {
    const provider *source = pool_provider();
    return PyUnicode_FromString(source ? source->name : "");
}

static PyObject *await_providers(PyObject *module, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    pool_await_providers();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *set_limit(PyObject *module, PyObject *args) {
    PyObject *argument;
    int kind;
    size_t limit;
    if (!PyArg_ParseTuple(args, "Oi", &argument, &kind) || !py_parse_size(argument, "limit", &limit)) return NULL;
    /* No address space is larger, and sums of sizes below this cannot overflow. */
    size_t largest = (size_t)1 << 57;
    pool_set_limit(limit < largest ? limit : largest, (limit_kind)kind);
    Py_RETURN_NONE;
}

static PyObject *set_debug(PyObject *module, PyObject *enabled) {
    pool_set_debug(py_numbers_sites = enabled == Py_True);
    py_reports_allocations = py_is_capturing || py_numbers_sites;
    Py_RETURN_NONE;
}

static PyObject *free_address(PyObject *module, PyObject *argument) {
    char *address;
    if (!py_address_converter(argument, &address)) return NULL;
    bool was_held = pool_free_address(address, HELD_BY_CALLER);
    py_notify();
    return PyBool_FromLong(was_held);
}

static PyObject *trim(PyObject *module, PyObject *unused) {
    small_cache_flush();
    pool_trim();
    py_notify();
    Py_RETURN_NONE;
}

static PyObject *notify(PyObject *module, PyObject *unused) {
    py_notify();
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
    walk_rows *found = state;
    walk_row *grown = grown_array(found->rows, found->count, &found->capacity, sizeof *grown);
    found->failed |= !grown;
    if (!grown) return;
    found->rows = grown;
    found->rows[found->count++] =
        (walk_row){home->map.fd, (int64_t)home->map.size, live ? live->address - home->map.base : -1,
                   live ? (int64_t)live->nbytes : 0, live ? live->site : 0};
}

static PyObject *walk(PyObject *module, PyObject *unused) {
    walk_rows found = {0};
    small_cache_flush();
    pool_walk(add_row, &found);
    PyObject *packed =
        found.failed ? PyErr_NoMemory()
                     : PyBytes_FromStringAndSize((char *)found.rows, (Py_ssize_t)(found.count * sizeof(walk_row)));
    free(found.rows);
    return packed;
}

static PyMethodDef functions[] = {
    {"set_hooks", set_hooks, METH_O, NULL},
    {"set_provider", set_provider, METH_VARARGS, NULL},
    {"provider_name", provider_name, METH_NOARGS, NULL},
    {"await_providers", await_providers, METH_NOARGS, NULL},
    {"set_limit", set_limit, METH_VARARGS, NULL},
    {"set_debug", set_debug, METH_O, NULL},
    {"free_address", free_address, METH_O, NULL},
    {"trim", trim, METH_NOARGS, NULL},
    {"notify", notify, METH_NOARGS, NULL},
    {"counters", counters, METH_NOARGS, NULL},
    {"is_valid", is_valid, METH_NOARGS, NULL},
    {"take_damage", take_damage, METH_NOARGS, NULL},
    {"walk", walk, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "sharedmem._core", .m_size = -1,
                                 .m_methods = functions};

static int add_constants(PyObject *module) {
    return PyModule_AddIntMacro(module, LIMIT_FIXED) || PyModule_AddIntMacro(module, LIMIT_AUTOMATIC) ||
           PyModule_AddIntMacro(module, LIMIT_READING) || PyModule_AddIntMacro(module, POOL_OVER_BUDGET) ||
           PyModule_AddStringMacro(module, PROVIDER_HEAP_PATH);
}

PyMODINIT_FUNC PyInit__core(void) {
    if (py_gil_start() < 0 || PyArray_ImportNumPyAPI() < 0) return NULL;
    if (pool_start((pool_slow_work){py_release_gil_if_held, py_restore_gil})) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (add_constants(module) || py_arguments_start(module) || py_lease_start(module) || py_capture_start(module) ||
         py_libraries_start(module) || py_sampler_start(module) || py_context_manager_start(module) ||
         py_descriptor_start(module) || py_pin_start(module) || py_extra_cache_start(module) ||
         py_buffer_start(module) || py_array_start(module) || py_tensor_start(module) || py_dlpack_start(module) ||
         py_numpy_allocator_start(module) || py_torch_allocator_start(module)))
        Py_CLEAR(module);
    return module;
}
