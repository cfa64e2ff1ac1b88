/* The provider over Qualcomm's libcdsprpc. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "provider.h"

enum { RPCMEM_SYSTEM_HEAP = 25, RPCMEM_CACHED = 1 };

typedef struct {
    provider table;
    rpcmem_functions library;
} rpcmem_provider;

static const rpcmem_functions *library_of(const provider *self) { return &((const rpcmem_provider *)self)->library; }

static int allocate(const provider *self, size_t size, os_mapping *out) {
    const rpcmem_functions *library = library_of(self);
    /* Even rpcmem_alloc2 keeps the size in an int. */
    if (size > INT_MAX) return EOVERFLOW;
    void *base = library->alloc2 ? library->alloc2(RPCMEM_SYSTEM_HEAP, RPCMEM_CACHED, size)
                                 : library->alloc(RPCMEM_SYSTEM_HEAP, RPCMEM_CACHED, (int)size);
    /* Some releases fail with -1, and none leaves a dependable errno. */
    if (base == NULL || base == (void *)-1) return os_is_out_of_fds() ? EMFILE : ENOMEM;
    int fd = library->to_fd(base);
    if (fd < 0) {
        library->free(base);
        return EBADF;
    }
    *out = (os_mapping){.base = base,
                        .size = size,
                        .fd = fd,
                        .is_dma_buf = os_is_dma_buf(fd),
                        .fd_is_opaque = OS_DRIVER_FDS_ARE_OPAQUE};
    return 0;
}

static void release(const provider *self, const os_mapping *mapping) { library_of(self)->free(mapping->base); }

const provider *provider_over_rpcmem(rpcmem_functions functions) {
    rpcmem_provider *made = malloc(sizeof *made);
    if (!made) return NULL;
    /* It promises no zeros, and rpcmem_free in a forked child would unmap the buffer from the parent's DSP session. */
    made->table = (provider){.name = "rpcmem", .allocate = allocate, .release = release, .is_bound_to_process = true};
    made->library = functions;
    return &made->table;
}
