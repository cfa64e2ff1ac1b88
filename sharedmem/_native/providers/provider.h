/* Where regions come from. A provider makes and releases whole regions and knows nothing of the pool.
   Its functions may be called from several threads at once, and it lives as long as the process. */
#pragma once

#include "../os/os.h"

typedef struct provider {
    const char *name;
    /* 0 or an errno value; EOVERFLOW for a size that the provider cannot express. */
    int (*allocate)(const struct provider *self, size_t size, os_mapping *out);
    void (*release)(const struct provider *self, const os_mapping *mapping);
    bool gives_zeros;
    /* It keeps state and locks of its own: no fork may fall inside a call, and a child releases nothing inherited. */
    bool is_bound_to_process;
} provider;

#define PROVIDER_HEAP_PATH "/dev/dma_heap/system"
/* linux.c and windows.c: the provider of this name that needs no library, or NULL. */
const provider *provider_of_system(const char *name);

/* rpcmem.c: libcdsprpc's entry points, found by providers.py. alloc2 may be NULL. */
typedef struct {
    void *(*alloc)(int heap, unsigned flags, int size);
    void *(*alloc2)(int heap, unsigned flags, size_t size);
    void (*free)(void *base);
    int (*to_fd)(void *base);
} rpcmem_functions;

/* NULL if no record can be had. */
const provider *provider_over_rpcmem(rpcmem_functions functions);
