/* Our own declarations of the few QNN layouts that C needs. declarations.cdef has the rest. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Marks the entry points of our own backend libraries. */
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

typedef uint64_t qnn_status;

enum { QNN_RAW_MEMORY = 0, QNN_HANDLE_MEMORY = 1 };
enum { QNN_INT64 = 0x064 };

typedef struct {
    char identity[32];
    uint32_t data_type;
    char quantization[44];
    uint32_t rank;
    uint32_t *dimensions;
    uint32_t memory_type;
    void *memory; /* a client buffer's address, or a handle */
    uint32_t nbytes;
    char rest[28];
} qnn_tensor;

_Static_assert(sizeof(qnn_tensor) == 144 && offsetof(qnn_tensor, rank) == 80 &&
                   offsetof(qnn_tensor, memory_type) == 96 && offsetof(qnn_tensor, nbytes) == 112,
               "QNN's tensor layout");

/* Positions in a backend's table of functions. */
enum {
    QNN_HAS_CAPABILITY = 0,
    QNN_CONTEXT_CREATE = 9,
    QNN_CONTEXT_LOAD = 13,
    QNN_CONTEXT_FREE = 14,
    QNN_GRAPH_CREATE = 15,
    QNN_GRAPH_RETRIEVE = 20,
    QNN_GRAPH_EXECUTE = 21,
    QNN_GRAPH_EXECUTE_ASYNC = 22,
    QNN_MEM_REGISTER = 35,
    QNN_MEM_DEREGISTER = 36,
    QNN_SLOTS = 256
};

typedef struct {
    uint32_t backend_id;
    const char *name;
    uint32_t versions[6];
    void *functions[QNN_SLOTS];
} qnn_interface;

typedef struct {
    uint32_t type;
    uint64_t region_nbytes;
    int32_t fd;
    uint64_t offset;
} qnn_htp_memory;

typedef struct {
    uint32_t rank;
    uint32_t *dimensions;
    const char *shape_config;
    uint32_t data_type, memory_type;
    union {
        int32_t ion_fd;
        const qnn_htp_memory *custom;
    };
    void *padding;
} qnn_descriptor;

_Static_assert(sizeof(qnn_descriptor) == 48, "QNN's descriptor layout");

typedef qnn_status (*qnn_context_create)(void *backend, void *device, void *options, void **context);
typedef qnn_status (*qnn_context_load)(void *backend, void *device, void *options, void *binary, uint64_t nbytes,
                                       void **context, void *profile);
typedef qnn_status (*qnn_context_free)(void *context, void *profile);
typedef qnn_status (*qnn_graph_retrieve)(void *context, const char *name, void **graph);
typedef qnn_status (*qnn_mem_register)(void *context, const qnn_descriptor *descriptors, uint32_t count,
                                       void **handles);
typedef qnn_status (*qnn_mem_deregister)(void *const *handles, uint32_t count);
typedef qnn_status (*qnn_execute)(void *graph, const qnn_tensor *inputs, uint32_t input_count, qnn_tensor *outputs,
                                  uint32_t output_count, void *profile, void *signal);
