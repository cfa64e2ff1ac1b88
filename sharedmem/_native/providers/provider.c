#include "provider.h"

#include <errno.h>
#include <limits.h>

enum { RPCMEM_SYSTEM_HEAP = 25, RPCMEM_CACHED = 1 };

static int rpcmem_allocate(const provider *source, size_t size, os_mapping *out) {
    /* Even rpcmem_alloc2 keeps the size in an int. */
    if (size > INT_MAX) return EOVERFLOW;
    void *base = source->rpcmem_alloc2
                     ? source->rpcmem_alloc2(RPCMEM_SYSTEM_HEAP, RPCMEM_CACHED, size)
                     : source->rpcmem_alloc(RPCMEM_SYSTEM_HEAP, RPCMEM_CACHED, (int)size);
    /* Some releases fail with -1, and none leaves a dependable errno. */
    if (base == NULL || base == (void *)-1) return os_is_out_of_fds() ? EMFILE : ENOMEM;
    int fd = source->rpcmem_to_fd(base);
    if (fd < 0) {
        source->rpcmem_free(base);
        return EBADF;
    }
    *out = (os_mapping){.base = base, .size = size, .fd = fd, .is_dma_buf = os_is_dma_buf(fd)};
    return 0;
}

int provider_allocate(const provider *source, size_t size, os_mapping *out) {
    switch (source->kind) {
    case PROVIDER_RPCMEM: return rpcmem_allocate(source, size, out);
    case PROVIDER_DMA_HEAP: return os_map_dma_heap(PROVIDER_HEAP_PATH, size, out);
    case PROVIDER_MEMFD: return os_map_memfd(size, out);
    default: return ENODEV;
    }
}

void provider_release(const provider *source, const os_mapping *mapping) {
    if (source->kind == PROVIDER_RPCMEM) source->rpcmem_free(mapping->base);
    else os_unmap(mapping);
}
