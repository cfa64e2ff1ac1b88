/* The providers that ask the kernel directly. */
#include <string.h>

#include "provider.h"

static int allocate_dma_buf(const provider *self, size_t size, os_mapping *out) {
    return os_map_dma_heap(PROVIDER_HEAP_PATH, size, out);
}

static int allocate_memfd(const provider *self, size_t size, os_mapping *out) { return os_map_memfd(size, out); }
static void release(const provider *self, const os_mapping *mapping) { os_unmap(mapping); }

static const provider dma_heap = {
    .name = "dma_heap", .allocate = allocate_dma_buf, .release = release, .gives_zeros = true};
static const provider memfd = {.name = "memfd", .allocate = allocate_memfd, .release = release, .gives_zeros = true};

const provider *provider_of_system(const char *name) {
    if (!strcmp(name, dma_heap.name)) return &dma_heap;
    return strcmp(name, memfd.name) ? NULL : &memfd;
}
