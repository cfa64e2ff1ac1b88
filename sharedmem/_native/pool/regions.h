/* The life of regions: the budget, growth, the idle cache and retirement.
   Private to the pool, which calls all of this under the mutex. */
#ifndef SHAREDMEM_REGIONS_H
#define SHAREDMEM_REGIONS_H

#include "pool.h"

typedef struct {
    provider source;
    tlsf heap;
    pool_counters counters;
    region *retired;
    unsigned generation; /* one more in a forked child than in its parent */
} pool_books;

extern pool_books books;

/* Adopted, host and inherited regions stay out of the counters and the budget. */
static inline bool region_is_ours(const region *home) { return home->generation == books.generation; }

static inline size_t round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) & ~(multiple - 1);
}

/* A chunk with room for `needed` bytes, left idle; or a region of another kind, not idle. */
int region_add_chunk(size_t needed);
int region_add_single(region_kind kind, size_t size, size_t alignment, region **out);
/* Wraps memory that no provider made. Takes over the mapping, also on failure. */
int region_wrap(region_kind kind, const os_mapping *map, region **out);

/* An idle large region that fits closely, still idle. */
region *region_find_idle(size_t size, size_t alignment);
void region_leave_idle(region *home);
/* For a region whose last block has gone: caches it or retires it. */
void region_emptied(region *home);
void region_drain(region *home);
void region_destroy(region *home);
void regions_shrink_cache(size_t bytes);

#endif
