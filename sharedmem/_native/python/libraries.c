/* Watching numpy, OpenCV and torch for a profile.

   Neither library has a hook that covers every thread, or any for copies. So while a profile asks for it, a few of
   their function pointers lead here first. Each function passes the call on unchanged, and the pointers are put back
   afterwards. No Python object is replaced, so nothing that compares or traces these functions can tell. */
#include "py.h"

/* Both libraries wrap a Python number in an array of its own, which is no temporary worth a line. */
enum { LARGEST_SCALAR = 16 };

typedef struct replacement {
    void **pointer, *original, *ours;
    PyObject *owner;
    struct replacement *next;
} replacement;

static replacement *replacements;
static atomic_bool is_watching;
static PyObject *measure_copy;
static atomic_size_t unattributed_arrays, unattributed_bytes;

/* False if the pointer lies in read-only memory. */
static bool replace(PyObject *owner, void *where, void *ours) {
    void **pointer = where;
    if (*pointer == ours) return true;
    replacement *made = os_is_writable(pointer) ? malloc(sizeof *made) : NULL;
    if (!made) return false;
    *made = (replacement){pointer, *pointer, ours, Py_XNewRef(owner), replacements};
    replacements = made;
    __atomic_store_n(pointer, ours, __ATOMIC_RELEASE);
    return true;
}

/* ---- torch's random generators ----

   torch allocates under a generator's lock, and a Generator's methods wait for that lock with the GIL held. Waiting
   for the GIL there would deadlock. So the two exclude each other: a method starts only when no allocator wants the
   GIL, and while one runs, allocators do without the line. */

enum { MOST_GENERATOR_METHODS = 16 };

static PyCFunction generator_methods[MOST_GENERATOR_METHODS];
static atomic_bool generators_are_wrapped;
static atomic_size_t generator_calls, allocators_with_gil;
static _Thread_local bool is_noting;

static void let_allocators_finish(void) {
    while (allocators_with_gil && !is_noting) {
        Py_BEGIN_ALLOW_THREADS
        os_nap();
        Py_END_ALLOW_THREADS
    }
}

static PyObject *call_generator(int method, PyObject *self, PyObject *argument) {
    generator_calls++;
    let_allocators_finish();
    PyObject *result = generator_methods[method](self, argument);
    generator_calls--;
    return result;
}

#define EACH_METHOD(DO) \
    DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15)
#define DEFINE_CALL(n) \
    static PyObject *call_##n(PyObject *self, PyObject *argument) { return call_generator(n, self, argument); }
#define NAME_CALL(n) call_##n,
EACH_METHOD(DEFINE_CALL)
static const PyCFunction generator_wrappers[MOST_GENERATOR_METHODS] = {EACH_METHOD(NAME_CALL)};

static bool wrap_generator_methods(PyTypeObject *type) {
    PyMethodDef *methods = PyType_GetSlot(type, Py_tp_methods);
    for (int i = 0; methods && methods[i].ml_name; i++) {
        if (i == MOST_GENERATOR_METHODS || (methods[i].ml_flags != METH_O && methods[i].ml_flags != METH_NOARGS))
            return false;
        if (methods[i].ml_meth != generator_wrappers[i]) generator_methods[i] = methods[i].ml_meth;
        if (!replace(NULL, &methods[i].ml_meth, (void *)generator_wrappers[i])) return false;
    }
    return methods != NULL;
}

/* ---- New arrays ---- */

/* OpenCV has numpy allocate its results, so only the native caller tells the two apart. */
static const char *library_that_allocates(void) {
    if (!PyDict_GetItemString(PyImport_GetModuleDict(), "cv2")) return "numpy";
    return os_is_called_from("/cv2", (void *)PyArray_API[0]) ? "opencv" : "numpy";
}

static void note_array(const char *library, size_t nbytes) {
    if (nbytes <= LARGEST_SCALAR || is_noting || !Py_IsInitialized()) return;
    is_noting = true;
    PyGILState_STATE gil = PyGILState_Ensure();
    py_shield shield;
    py_shield_begin(&shield);
    if (!py_capture(RECORD_ARRAY,
                    Py_BuildValue("sn", library ? library : library_that_allocates(), (Py_ssize_t)nbytes)))
        (void)py_shield_was_interrupted(&shield, PyExc_MemoryError);
    py_shield_end_and_postpone(&shield);
    PyGILState_Release(gil);
    is_noting = false;
}

void *py_note_numpy_array(void *address, size_t nbytes) {
    if (address && atomic_load_explicit(&is_watching, memory_order_relaxed)) note_array(NULL, nbytes);
    return address;
}

static void note_torch_array(size_t nbytes) {
    if (nbytes <= LARGEST_SCALAR || is_noting || !Py_IsInitialized()) return;
    allocators_with_gil++;
    /* torch's own workers have no Python state, and so no line. */
    if (py_torch_may_take_gil() || (PyGILState_GetThisThreadState() && generators_are_wrapped && !generator_calls)) {
        note_array("torch", nbytes);
    } else {
        unattributed_arrays++;
        unattributed_bytes += nbytes;
    }
    allocators_with_gil--;
}

static PyDataMemAllocator numpys;

static void *watched_malloc(void *context, size_t nbytes) {
    return py_note_numpy_array(numpys.malloc(context, nbytes), nbytes);
}

static void *watched_calloc(void *context, size_t count, size_t item_size) {
    return py_note_numpy_array(numpys.calloc(context, count, item_size), count * item_size);
}

/* ---- Copies into existing arrays ---- */

static bool note_copy(const char *library, PyObject *target, PyObject *key, PyObject *source) {
    if (!is_watching || PyLong_Check(source) || PyFloat_Check(source) || PyArray_IsScalar(source, Generic)) return true;
    PyObject *nbytes = PyObject_CallFunction(measure_copy, "OOO", target, key, source);
    bool is_noted =
        nbytes && (!PyObject_IsTrue(nbytes) || py_capture(RECORD_ASSIGNMENT, Py_BuildValue("sO", library, nbytes)));
    Py_XDECREF(nbytes);
    return is_noted;
}

typedef PyObject *fast_function(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords);

static objobjargproc numpys_set_item, torchs_set_item;
static fast_function *numpys_copyto;
static PyCFunctionWithKeywords torchs_copy;

static int watched_numpy_set_item(PyObject *target, PyObject *key, PyObject *source) {
    return numpys_set_item(target, key, source) < 0 || (source && !note_copy("numpy", target, key, source)) ? -1 : 0;
}

static int watched_torch_set_item(PyObject *target, PyObject *key, PyObject *source) {
    return torchs_set_item(target, key, source) < 0 || (source && !note_copy("torch", target, key, source)) ? -1 : 0;
}

static PyObject *argument(PyObject *const *args, Py_ssize_t count, PyObject *keywords, Py_ssize_t position,
                          const char *name) {
    if (position < count) return args[position];
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); i++)
        if (!PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, i), name)) return args[count + i];
    return Py_None;
}

static PyObject *watched_copyto(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *result = numpys_copyto(module, args, count, keywords);
    if (result && !note_copy("numpy", argument(args, count, keywords, 0, "dst"), Py_Ellipsis,
                             argument(args, count, keywords, 1, "src")))
        Py_CLEAR(result);
    return result;
}

static PyObject *watched_copy(PyObject *target, PyObject *args, PyObject *keywords) {
    PyObject *result = torchs_copy(target, args, keywords);
    if (!result) return NULL;
    PyObject *source = Py_SIZE(args) ? PyTuple_GetItem(args, 0)
                       : keywords    ? PyDict_GetItemString(keywords, "other")
                                     : NULL;
    if (source && !note_copy("torch", target, Py_Ellipsis, source)) Py_CLEAR(result);
    return result;
}

/* The front of CPython's type object. The stable ABI can read a slot, which checks this, but cannot find it. */
typedef struct {
    PyVarObject head;
    void *earlier_fields[11];
    struct {
        void *length, *get_item, *set_item;
    } *as_mapping;
} type_front;

/* The first of `types` is the base. Subclasses have copies of its slot, unless they override it. */
static bool replace_set_item(PyObject *types, objobjargproc *original, objobjargproc ours) {
    for (Py_ssize_t i = 0; i < Py_SIZE(types); i++) {
        PyObject *type = PyTuple_GetItem(types, i);
        void *slot = PyType_Check(type) ? PyType_GetSlot((PyTypeObject *)type, Py_mp_ass_subscript) : NULL;
        if (!slot) return false;
        if (!*original) *original = (objobjargproc)slot;
        if (slot != (void *)*original) continue;
        type_front *front = (type_front *)type;
        if (!front->as_mapping || front->as_mapping->set_item != slot) return false;
        if (!replace(type, &front->as_mapping->set_item, (void *)ours)) return false;
    }
    return true;
}

static bool replace_method(PyMethodDef *methods, const char *name, int flags, void *original, void *ours) {
    while (methods && methods->ml_name && strcmp(methods->ml_name, name)) methods++;
    if (!methods || !methods->ml_name || methods->ml_flags != flags) return false;
    if ((void *)methods->ml_meth != ours) memcpy(original, &methods->ml_meth, sizeof methods->ml_meth);
    return replace(NULL, &methods->ml_meth, ours);
}

/* ---- Switching ---- */

static PyObject *watch_numpy(PyObject *module, PyObject *args) {
    PyObject *measure, *types, *multiarray;
    if (!PyArg_ParseTuple(args, "OO!O", &measure, &PyTuple_Type, &types, &multiarray)) return NULL;
    PyDataMem_Handler *handler = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!handler) return NULL;
    if (!measure_copy) {
        measure_copy = Py_NewRef(measure);
        numpys = handler->allocator;
    }
    is_watching = true;
    PyModuleDef *definition = PyModule_Check(multiarray) ? PyModule_GetDef(multiarray) : NULL;
    bool sees_arrays = replace(NULL, &handler->allocator.malloc, (void *)watched_malloc) &&
                       replace(NULL, &handler->allocator.calloc, (void *)watched_calloc);
    bool sees_copies = replace_set_item(types, &numpys_set_item, watched_numpy_set_item) && definition &&
                       replace_method(definition->m_methods, "copyto", METH_FASTCALL | METH_KEYWORDS, &numpys_copyto,
                                      (void *)watched_copyto);
    return Py_BuildValue("NN", PyBool_FromLong(sees_arrays), PyBool_FromLong(sees_copies));
}

static PyObject *watch_torch(PyObject *module, PyObject *args) {
    PyObject *types;
    PyTypeObject *generator;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &types, &PyType_Type, &generator)) return NULL;
    generators_are_wrapped = wrap_generator_methods(generator);
    py_torch_observer = note_torch_array;
    bool sees_copies = Py_SIZE(types) && replace_set_item(types, &torchs_set_item, watched_torch_set_item) &&
                       replace_method(PyType_GetSlot((PyTypeObject *)PyTuple_GetItem(types, 0), Py_tp_methods), "copy_",
                                      METH_VARARGS | METH_KEYWORDS, &torchs_copy, (void *)watched_copy);
    return Py_BuildValue("NN", PyBool_FromLong(generators_are_wrapped), PyBool_FromLong(sees_copies));
}

static PyObject *stop_watching(PyObject *module, PyObject *unused) {
    is_watching = false;
    py_torch_observer = NULL;
    generators_are_wrapped = false;
    /* An allocator that is already waiting for the GIL relies on the generators staying out. */
    let_allocators_finish();
    while (replacements) {
        replacement *undone = replacements;
        replacements = undone->next;
        if (*undone->pointer == undone->ours) __atomic_store_n(undone->pointer, undone->original, __ATOMIC_RELEASE);
        Py_XDECREF(undone->owner);
        free(undone);
    }
    Py_RETURN_NONE;
}

static PyObject *take_unattributed_arrays(PyObject *module, PyObject *unused) {
    return Py_BuildValue("nn", (Py_ssize_t)atomic_exchange(&unattributed_arrays, 0),
                         (Py_ssize_t)atomic_exchange(&unattributed_bytes, 0));
}

static PyObject *forget_other_threads(PyObject *module, PyObject *unused) {
    generator_calls = allocators_with_gil = 0;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"watch_numpy", watch_numpy, METH_VARARGS, NULL},
    {"watch_torch", watch_torch, METH_VARARGS, NULL},
    {"forget_other_threads", forget_other_threads, METH_NOARGS, NULL},
    {"stop_watching", stop_watching, METH_NOARGS, NULL},
    {"take_unattributed_arrays", take_unattributed_arrays, METH_NOARGS, NULL},
    {0},
};

int py_libraries_start(PyObject *module) { return PyModule_AddFunctions(module, functions); }
