/* From an address to its region and block. The pool calls all of this under the mutex. */
#pragma once

#include "pool.h"

bool index_add(region *home);
void index_remove(region *home);

/* Regions in address order. */
size_t index_count(void);
region *index_at(size_t position);

region *index_region_of(const void *address);
block *index_block_of(const void *address);

static inline size_t index_entries(const region *home) {
    return home->kind == REGION_CHUNK ? home->map.size / TLSF_GRANULE + 1 : 1;
}

static inline block **index_entry(const region *home, const char *address) {
    if (home->kind != REGION_CHUNK) return home->starts;
    return home->starts + ((uintptr_t)address / TLSF_GRANULE - (uintptr_t)home->map.base / TLSF_GRANULE);
}
