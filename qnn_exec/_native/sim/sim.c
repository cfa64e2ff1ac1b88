/* The sim backend: a QNN backend library that wraps the real libQnnHtp and adds memory registration,
   which no x86 build has. Like a device, it sees only descriptors, maps each fd itself, refuses with a
   device's codes, and copies unregistered buffers in and out. libQnnHtp computes every result. */
#include <stdlib.h>
#include <string.h>

#include "../qnn_abi.h"
#include "os.h"

enum { SLOTS_FORWARDED = 44, BUCKETS = 65521 };
enum {
    OUT_OF_MEMORY = 1002,
    BAD_TENSOR = 6004,
    BAD_ARGUMENT = 8000,
    BAD_HANDLE = 8001,
    ALREADY_REGISTERED = 8002,
    MAPPING_FAILED = 8003,
    BAD_SHAPE = 8004,
    BAD_MEMORY_TYPE = 8005
};
enum { CAN_TAKE_HANDLES = 502, ION = 1, CUSTOM = 2, HTP_SHARED_BUFFER = 1 };

/* About what one DSP session can map. */
#define ADDRESS_SPACE ((uint64_t)3500 << 20)

typedef struct mapping {
    struct mapping *next;
    int fd;
    os_view view;
    uint64_t users;
} mapping;

typedef struct {
    void *context; /* NULL when the entry is free */
    mapping *memory;
    uint64_t offset, nbytes;
    uint32_t data_type;
    uint32_t reuses; /* part of the handle, so that a stale one never matches */
    uint32_t next;   /* in its bucket, or among the free: a position plus one, or 0 */
} registration;

typedef struct graph_record {
    struct graph_record *next;
    void *graph, *context;
} graph_record;

typedef struct {
    uint64_t copied_bytes, register_calls, registrations, deregistrations, live_handles, mapped_fds, executions,
        handles_left_at_context_free, live_contexts;
} sim_counters;

static const qnn_interface *real;
static qnn_interface ours;

/* os_lock guards everything below, and is never held during a call into libQnnHtp. */
static mapping *mappings;
static registration *registrations;
static size_t registration_capacity;
static uint32_t buckets[BUCKETS], first_free;
static graph_record *graphs;
static sim_counters counters;
static uint64_t mapped_bytes, mappings_until_refusal, descriptors_until_refusal;

static uint64_t bytes_of(uint32_t data_type, uint32_t rank, const uint32_t *dimensions) {
    /* A type's low byte spells its width in decimal digits: 0x32 is 32 bits. */
    uint64_t nbytes = ((data_type >> 4 & 15) * 10 + (data_type & 15)) / 8;
    for (uint32_t i = 0; i < rank; i++)
        if (__builtin_mul_overflow(nbytes, dimensions[i], &nbytes)) return 0;
    return nbytes;
}

/* ---- Registration ---- */

static qnn_status use_mapping(int fd, uint64_t nbytes, bool size_is_declared, mapping **out) {
    if (!size_is_declared && !os_size_of(fd, &nbytes)) return MAPPING_FAILED;
    for (mapping *known = mappings; known; known = known->next) {
        if (known->fd != fd) continue;
        /* The fd was closed under a live registration, and its number used again. */
        if (!os_view_is_of(&known->view, fd)) return MAPPING_FAILED;
        if (known->view.nbytes != nbytes) return BAD_ARGUMENT;
        known->users++;
        *out = known;
        return 0;
    }
    if (mappings_until_refusal && !--mappings_until_refusal) return MAPPING_FAILED;
    os_view view;
    if (nbytes > ADDRESS_SPACE - mapped_bytes || !os_view_open(fd, nbytes, &view)) return MAPPING_FAILED;
    if (!(*out = malloc(sizeof **out))) {
        os_view_close(&view);
        return OUT_OF_MEMORY;
    }
    **out = (mapping){mappings, fd, view, 1};
    mappings = *out;
    mapped_bytes += nbytes;
    counters.mapped_fds++;
    return 0;
}

static void leave_mapping(mapping *memory) {
    if (--memory->users) return;
    mapping **link = &mappings;
    while (*link != memory) link = &(*link)->next;
    *link = memory->next;
    os_view_close(&memory->view);
    mapped_bytes -= memory->view.nbytes;
    counters.mapped_fds--;
    free(memory);
}

static registration *registration_of(const void *handle) {
    size_t position = (uint32_t)(uintptr_t)handle - 1u;
    if (position >= registration_capacity) return NULL;
    registration *entry = &registrations[position];
    return entry->context && entry->reuses == (uintptr_t)handle >> 32 ? entry : NULL;
}

static uint32_t number_of(const registration *entry) { return (uint32_t)(entry - registrations + 1); }

static uint32_t *bucket_of(const registration *entry) {
    return &buckets[((uintptr_t)entry->memory + entry->offset) % BUCKETS];
}

static void make_free(registration *entry) {
    entry->context = NULL;
    entry->next = first_free;
    first_free = number_of(entry);
}

static void forget(registration *entry) {
    uint32_t *link = bucket_of(entry);
    while (*link != number_of(entry)) link = &registrations[*link - 1].next;
    *link = entry->next;
    leave_mapping(entry->memory);
    make_free(entry);
    entry->reuses++;
    counters.live_handles--;
}

static qnn_status find_entry_for(const registration *wanted, registration **out) {
    for (uint32_t number = *bucket_of(wanted); number; number = registrations[number - 1].next) {
        const registration *entry = &registrations[number - 1];
        if (entry->context == wanted->context && entry->memory == wanted->memory && entry->offset == wanted->offset)
            return ALREADY_REGISTERED;
    }
    if (!first_free) {
        size_t added = registration_capacity + 64;
        registration *grown = realloc(registrations, (registration_capacity + added) * sizeof *grown);
        if (!grown) return OUT_OF_MEMORY;
        registrations = grown;
        memset(grown + registration_capacity, 0, added * sizeof *grown);
        while (added--) make_free(&grown[registration_capacity++]);
    }
    *out = &registrations[first_free - 1];
    return 0;
}

static qnn_status register_one(void *context, const qnn_descriptor *asked, void **handle) {
    if (descriptors_until_refusal && !--descriptors_until_refusal) return MAPPING_FAILED;
    bool is_custom = asked->memory_type == CUSTOM;
    if (!is_custom && asked->memory_type != ION) return BAD_MEMORY_TYPE;
    if (is_custom && !asked->custom) return BAD_ARGUMENT;
    if (is_custom && asked->custom->type != HTP_SHARED_BUFFER) return BAD_MEMORY_TYPE;
    if (!asked->rank || !asked->dimensions) return BAD_SHAPE;
    registration wanted = {.context = context,
                           .offset = is_custom ? asked->custom->offset : 0,
                           .nbytes = bytes_of(asked->data_type, asked->rank, asked->dimensions),
                           .data_type = asked->data_type};
    if (!wanted.nbytes) return BAD_SHAPE;
    qnn_status status = is_custom ? use_mapping(asked->custom->fd, asked->custom->region_nbytes, true, &wanted.memory)
                                  : use_mapping(asked->ion_fd, 0, false, &wanted.memory);
    if (status) return status;

    registration *entry = NULL;
    uint64_t size = wanted.memory->view.nbytes;
    status =
        wanted.offset > size || wanted.nbytes > size - wanted.offset ? BAD_ARGUMENT : find_entry_for(&wanted, &entry);
    if (status) {
        leave_mapping(wanted.memory);
        return status;
    }
    first_free = entry->next;
    wanted.reuses = entry->reuses;
    wanted.next = *bucket_of(&wanted);
    *entry = wanted;
    *bucket_of(entry) = number_of(entry);
    *handle = (void *)((uintptr_t)entry->reuses << 32 | number_of(entry));
    counters.live_handles++;
    return 0;
}

static qnn_status mem_register(void *context, const qnn_descriptor *asked, uint32_t count, void **handles) {
    if (!context) return BAD_HANDLE;
    if (!asked || !count || !handles) return BAD_ARGUMENT;
    os_lock();
    counters.register_calls++;
    qnn_status status = 0;
    uint32_t done = 0;
    while (done < count && !(status = register_one(context, &asked[done], &handles[done]))) done++;
    while (status && done) {
        forget(registration_of(handles[--done]));
        handles[done] = NULL;
    }
    counters.registrations += done;
    os_unlock();
    return status;
}

static qnn_status mem_deregister(void *const *handles, uint32_t count) {
    if (!handles || !count) return BAD_ARGUMENT;
    qnn_status status = 0;
    os_lock();
    for (uint32_t i = 0; i < count; i++) {
        registration *entry = registration_of(handles[i]);
        if (entry) forget(entry);
        else status = BAD_HANDLE;
        counters.deregistrations += entry != NULL;
    }
    os_unlock();
    return status;
}

/* ---- Contexts and graphs: a handle belongs to one context, so each graph's is noted ---- */

static void *context_of(const void *graph) {
    for (graph_record *record = graphs; record; record = record->next)
        if (record->graph == graph) return record->context;
    return NULL;
}

static qnn_status note_graph(qnn_status status, void *context, void *const *graph) {
    if (status) return status;
    os_lock();
    if (context_of(*graph) != context) {
        graph_record *record = malloc(sizeof *record);
        if (record) {
            *record = (graph_record){graphs, *graph, context};
            graphs = record;
        } else {
            status = OUT_OF_MEMORY;
        }
    }
    os_unlock();
    return status;
}

static qnn_status graph_create(void *context, const char *name, void *options, void **graph) {
    qnn_status (*create)(void *, const char *, void *, void **) = real->functions[QNN_GRAPH_CREATE];
    return note_graph(create(context, name, options, graph), context, graph);
}

static qnn_status graph_retrieve(void *context, const char *name, void **graph) {
    qnn_graph_retrieve retrieve = real->functions[QNN_GRAPH_RETRIEVE];
    return note_graph(retrieve(context, name, graph), context, graph);
}

static qnn_status count_context(qnn_status status) {
    os_lock();
    counters.live_contexts += !status;
    os_unlock();
    return status;
}

static qnn_status context_create(void *backend, void *device, void *options, void **context) {
    return count_context(((qnn_context_create)real->functions[QNN_CONTEXT_CREATE])(backend, device, options, context));
}

static qnn_status context_load(void *backend, void *device, void *options, void *binary, uint64_t nbytes,
                               void **context, void *profile) {
    qnn_context_load load = real->functions[QNN_CONTEXT_LOAD];
    return count_context(load(backend, device, options, binary, nbytes, context, profile));
}

static qnn_status context_free(void *context, void *profile) {
    os_lock();
    counters.live_contexts--;
    for (size_t i = 0; context && i < registration_capacity; i++) {
        if (registrations[i].context != context) continue;
        forget(&registrations[i]);
        counters.handles_left_at_context_free++;
    }
    for (graph_record **link = &graphs, *record; (record = *link);) {
        if (record->context != context) {
            link = &record->next;
            continue;
        }
        *link = record->next;
        free(record);
    }
    os_unlock();
    return ((qnn_context_free)real->functions[QNN_CONTEXT_FREE])(context, profile);
}

/* ---- Execution ---- */

static qnn_status resolve_handle(qnn_tensor *tensor, const void *context, bool is_output) {
    const registration *entry = registration_of(tensor->memory);
    if (!entry || entry->context != context) return BAD_HANDLE;
    if (entry->data_type != tensor->data_type || entry->nbytes != tensor->nbytes) return BAD_SHAPE;
    if (is_output && !entry->memory->view.writable) return MAPPING_FAILED;
    tensor->memory_type = QNN_RAW_MEMORY;
    tensor->memory = entry->memory->view.base + entry->offset;
    return 0;
}

typedef struct {
    const qnn_tensor *inputs, *outputs;
    uint32_t input_count, count;
} run;

static const qnn_tensor *given(const run *call, uint32_t i) {
    return i < call->input_count ? &call->inputs[i] : &call->outputs[i - call->input_count];
}

static qnn_status resolve_tensors(void *graph, const run *call, qnn_tensor *seen, size_t *staged_bytes) {
    qnn_status status = 0;
    os_lock();
    const void *context = context_of(graph);
    for (uint32_t i = 0; !status && i < call->count; i++) {
        qnn_tensor *tensor = &seen[i];
        *tensor = *given(call, i);
        uint64_t nbytes = bytes_of(tensor->data_type, tensor->rank, tensor->dimensions);
        tensor->nbytes = (uint32_t)nbytes;
        if (tensor->memory_type == QNN_HANDLE_MEMORY) status = resolve_handle(tensor, context, i >= call->input_count);
        else if (!tensor->memory || given(call, i)->nbytes < nbytes) status = BAD_TENSOR;
        else *staged_bytes += nbytes;
    }
    if (!status) {
        counters.executions++;
        counters.copied_bytes += *staged_bytes;
    }
    os_unlock();
    return status;
}

static qnn_status graph_execute(void *graph, const qnn_tensor *inputs, uint32_t input_count, qnn_tensor *outputs,
                                uint32_t output_count, void *profile, void *signal) {
    run call = {inputs, outputs, input_count, input_count + output_count};
    qnn_tensor *seen = malloc(call.count * sizeof *seen);
    size_t staged_bytes = 0;
    qnn_status status = seen ? resolve_tensors(graph, &call, seen, &staged_bytes) : OUT_OF_MEMORY;
    char *staging = NULL;
    if (!status && staged_bytes && !(staging = malloc(staged_bytes + 16 * (size_t)call.count))) status = OUT_OF_MEMORY;

    char *next = staging;
    for (uint32_t i = 0; next && i < call.count; i++) {
        if (given(&call, i)->memory_type == QNN_HANDLE_MEMORY) continue;
        if (i < input_count) memcpy(next, seen[i].memory, seen[i].nbytes);
        seen[i].memory = next;
        next += ((size_t)seen[i].nbytes + 15) / 16 * 16;
    }
    if (!status)
        status = ((qnn_execute)real->functions[QNN_GRAPH_EXECUTE])(graph, seen, input_count, seen + input_count,
                                                                   output_count, profile, signal);
    for (uint32_t i = input_count; staging && !status && i < call.count; i++)
        if (given(&call, i)->memory_type != QNN_HANDLE_MEMORY)
            memcpy(given(&call, i)->memory, seen[i].memory, seen[i].nbytes);
    free(staging);
    free(seen);
    return status;
}

static qnn_status has_capability(uint32_t key) {
    return key == CAN_TAKE_HANDLES ? 0 : ((qnn_status (*)(uint32_t))real->functions[QNN_HAS_CAPABILITY])(key);
}

/* ---- Exports ---- */

/* Names the libQnnHtp to wrap; the first success stands. Returns NULL, or what went wrong. */
EXPORT const char *qnn_sim_wrap(const char *path) {
    if (real) return NULL;
    const char *error;
    qnn_status (*providers)(const qnn_interface ***, uint32_t *) =
        os_find_in_library(path, "QnnInterface_getProviders", &error);
    if (!providers) return error;
    const qnn_interface **list;
    uint32_t count;
    if (providers(&list, &count) || !count) return "libQnnHtp offers no interface";
    real = list[0];
    memcpy(&ours, real, offsetof(qnn_interface, functions[SLOTS_FORWARDED]));
    ours.name = "sim";
    ours.functions[QNN_HAS_CAPABILITY] = has_capability;
    ours.functions[QNN_CONTEXT_CREATE] = context_create;
    ours.functions[QNN_CONTEXT_LOAD] = context_load;
    ours.functions[QNN_CONTEXT_FREE] = context_free;
    ours.functions[QNN_GRAPH_CREATE] = graph_create;
    ours.functions[QNN_GRAPH_RETRIEVE] = graph_retrieve;
    ours.functions[QNN_GRAPH_EXECUTE] = graph_execute;
    ours.functions[QNN_GRAPH_EXECUTE_ASYNC] = NULL;
    ours.functions[QNN_MEM_REGISTER] = mem_register;
    ours.functions[QNN_MEM_DEREGISTER] = mem_deregister;
    return NULL;
}

EXPORT qnn_status QnnInterface_getProviders(const qnn_interface ***list, uint32_t *count) {
    static const qnn_interface *providers[] = {&ours};
    *list = providers;
    *count = real != NULL;
    return 0;
}

EXPORT void qnn_sim_read_counters(sim_counters *out) {
    os_lock();
    *out = counters;
    os_unlock();
}

/* Injects a fault: the nth new mapping from now fails, as when the DSP's address space is full. */
EXPORT void qnn_sim_refuse_mapping(uint64_t nth) {
    os_lock();
    mappings_until_refusal = nth;
    os_unlock();
}

/* The same for the nth descriptor from now, whether or not its fd is mapped already. */
EXPORT void qnn_sim_refuse_registration(uint64_t nth) {
    os_lock();
    descriptors_until_refusal = nth;
    os_unlock();
}
