/* The pool as torch's CPU allocator. _interop/torch_allocator.py has checked the C++ layouts declared here.

   torch's allocator object stays, and gets a copy of its table of virtual functions with two of them replaced.
   Registering another object would miss deepcopy, torch.load and the resizing of older tensors, which ask for this
   very one. torch calls these from any thread, mostly without the GIL, and its exceptions unwind through them. */
#include "py.h"

typedef void deleter(void *context);

/* c10::DataPtr. At this size, C returns a struct the way C++ returns that class. */
typedef struct {
    void *data;
    deleter *release;
    void *context;
    int8_t device_type, device_index;
} data_ptr;

/* c10::Allocator's table. The object points at `destructors`. */
typedef struct {
    void *offset_to_top, *type_info;
    void *destructors[2];
    data_ptr (*allocate)(void *self, size_t nbytes);
    void *is_simple_data_ptr;
    deleter *(*raw_deleter)(void *self);
    void *copy_data;
} allocator_table;

static allocator_table torchs, ours;
static deleter *torchs_deleter;
static void (*throw_error)(const char *function, const char *file, uint32_t line, const char *message);
static atomic_bool has_shared;

void (*_Atomic py_torch_observer)(size_t nbytes);

/* How many of this thread's blocks are open. It is on the heap because another thread may close one, by finishing a
   generator, after this thread has gone. It changes only under the GIL. */
static _Thread_local atomic_size_t *open_blocks;

static PyThreadState *(*first_thread)(PyInterpreterState *), *(*next_thread)(PyThreadState *);
static PyInterpreterState *interpreter;

/* torch allocates under some of its locks, such as a random generator's, and manual_seed waits for that one with the
   GIL held. Only this thread's own state is read here, which cannot go away. */
bool py_torch_may_take_gil(void) {
    PyThreadState *own = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    return py_holds_gil() || (own && first_thread(interpreter) == own && !next_thread(own));
}

static atomic_bool budget_is_due;

static int update_budget(void *unused) {
    atomic_store(&budget_is_due, false);
    return call_succeeded(PyObject_CallMethod(py_hooks, "before_growth", "ii", 0, 0)) ? 0 : -1;
}

/* Among other threads, Python is not asked before the pool grows, and does not hear of the allocation. The budget's
   last reading still holds. Only a refusal needs the GIL, to make room or to explain itself. */
static void *allocate_shared(size_t nbytes) {
    if (py_torch_may_take_gil()) return py_raw_allocate(nbytes, false);
    pool_request request = {.nbytes = nbytes, .holder = HELD_BY_LIBRARY};
    block *fresh = nbytes <= SMALL_CACHE_BYTES && !py_reports_allocations ? small_cache_allocate(nbytes) : NULL;
    if (fresh || !pool_allocate(&request, false, &fresh)) return fresh->address;
    if (nbytes > PY_SSIZE_T_MAX || pool_allocate(&request, true, &fresh)) return py_raw_allocate(nbytes, false);
    if (Py_IsInitialized() && !atomic_exchange(&budget_is_due, true) && Py_AddPendingCall(update_budget, NULL) < 0)
        atomic_store(&budget_is_due, false);
    return fresh->address;
}

static data_ptr allocate(void *self, size_t nbytes) {
    data_ptr made;
    if (open_blocks && atomic_load_explicit(open_blocks, memory_order_relaxed) && nbytes) {
        void *address = allocate_shared(nbytes);
        if (!address) throw_error("torch_allocator", "sharedmem", 0, py_raw_refusal());
        made = (data_ptr){address, py_raw_free, address, .device_type = 0, .device_index = -1};
    } else {
        made = torchs.allocate(self, nbytes);
    }
    void (*observer)(size_t) = atomic_load_explicit(&py_torch_observer, memory_order_relaxed);
    if (observer && nbytes) observer(nbytes);
    return made;
}

/* mkldnn keeps bare pointers, and frees them whenever it likes. */
static void free_either_kind(void *address) {
    os_mapping mapping;
    if (atomic_load(&has_shared) && pool_locate(address, 1, &mapping)) py_raw_free(address);
    else torchs_deleter(address);
}

static deleter *raw_deleter(void *self) { return free_either_kind; }

static PyObject *hook_torch(PyObject *module, PyObject *args) {
#ifdef _WIN32
    return PyErr_Format(PyExc_NotImplementedError,
                        "torch's allocator cannot be hooked on Windows, whose C++ layouts differ");
#endif
    char *allocator, *thrower;
    if (!PyArg_ParseTuple(args, "O&O&", py_address_converter, &allocator, py_address_converter, &thrower)) return NULL;
    if (torchs_deleter) Py_RETURN_NONE;
    interpreter = PyInterpreterState_Get();
    first_thread = (PyThreadState * (*)(PyInterpreterState *)) os_find_symbol("PyInterpreterState_ThreadHead");
    next_thread = (PyThreadState * (*)(PyThreadState *)) os_find_symbol("PyThreadState_Next");
    if (!first_thread || !next_thread)
        return PyErr_Format(PyExc_RuntimeError, "cannot hook torch's allocator: this Python does not export "
                                                "PyInterpreterState_ThreadHead and PyThreadState_Next");
    char *_Atomic *table_pointer = (char *_Atomic *)allocator;
    memcpy(&torchs, atomic_load(table_pointer) - offsetof(allocator_table, destructors), sizeof torchs);
    memcpy(&throw_error, &thrower, sizeof throw_error);
    torchs_deleter = torchs.raw_deleter(allocator);
    ours = torchs;
    ours.allocate = allocate;
    ours.raw_deleter = raw_deleter;
    atomic_store(table_pointer, (char *)ours.destructors);
    Py_RETURN_NONE;
}

static PyObject *is_torch_hooked(PyObject *module, PyObject *unused) { return PyBool_FromLong(torchs_deleter != NULL); }

typedef struct {
    PyObject_HEAD
    atomic_size_t *counted_in; /* NULL unless it is open */
} TorchBlock;

static PyObject *block_open(TorchBlock *self, PyObject *unused) {
    if (self->counted_in) Py_RETURN_NONE;
    if (!open_blocks && !(open_blocks = calloc(1, sizeof *open_blocks))) return PyErr_NoMemory();
    atomic_store(&has_shared, true);
    atomic_fetch_add(self->counted_in = open_blocks, 1);
    Py_RETURN_NONE;
}

static PyObject *block_close(TorchBlock *self, PyObject *unused) {
    if (self->counted_in && atomic_fetch_sub(self->counted_in, 1) == 1 && self->counted_in == open_blocks) {
        free(open_blocks);
        open_blocks = NULL;
    }
    self->counted_in = NULL;
    Py_RETURN_NONE;
}

static PyMethodDef block_methods[] = {
    {"open", AS_METHOD(block_open), METH_NOARGS, NULL},
    {"close", AS_METHOD(block_close), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot block_slots[] = {{Py_tp_methods, block_methods}, {0}};

static PyMethodDef functions[] = {
    {"hook_torch", hook_torch, METH_VARARGS, NULL},
    {"is_torch_hooked", is_torch_hooked, METH_NOARGS, NULL},
    {0},
};

int py_torch_allocator_start(PyObject *module) {
    return !add_type(module, "sharedmem._core.TorchBlock", sizeof(TorchBlock), 0, block_slots) ||
           PyModule_AddFunctions(module, functions);
}
