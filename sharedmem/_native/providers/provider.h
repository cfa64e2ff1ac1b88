/* Where regions come from. A provider makes and releases whole regions and knows nothing of the pool. */
#ifndef SHAREDMEM_PROVIDER_H
#define SHAREDMEM_PROVIDER_H

#include "../os/os.h"

typedef enum { PROVIDER_NONE, PROVIDER_RPCMEM, PROVIDER_DMA_HEAP, PROVIDER_MEMFD } provider_kind;

typedef struct {
    provider_kind kind;
    /* libcdsprpc's entry points, found by the Python side. rpcmem_alloc2 may be NULL. */
    void *(*rpcmem_alloc)(int heap, unsigned flags, int size);
    void *(*rpcmem_alloc2)(int heap, unsigned flags, size_t size);
    void (*rpcmem_free)(void *base);
    int (*rpcmem_to_fd)(void *base);
} provider;

#define PROVIDER_HEAP_PATH "/dev/dma_heap/system"

/* 0 or an errno value; EOVERFLOW for a size that the provider cannot express. */
int provider_allocate(const provider *source, size_t size, os_mapping *out);
void provider_release(const provider *source, const os_mapping *mapping);

#endif
