/* Our own declarations of the few QNN layouts that C needs. declarations.cdef has the rest. */
#ifndef QNN_EXEC_ABI_H
#define QNN_EXEC_ABI_H

#include <stddef.h>
#include <stdint.h>

typedef uint64_t qnn_status;

enum { QNN_RAW_MEMORY = 0, QNN_HANDLE_MEMORY = 1 };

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

typedef qnn_status (*qnn_execute)(void *graph, const qnn_tensor *inputs, uint32_t input_count,
                                  qnn_tensor *outputs, uint32_t output_count, void *profile, void *signal);

#endif
