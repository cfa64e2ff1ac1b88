/* The pool's state, shared by its own files. Unless it says otherwise, a function here is called under the mutex. */
#pragma once

#include "pool.h"

/* Bounds the idle regions, and with that the walk over them. A runtime may raise it. */
#define CACHE_BYTES ((size_t)192 << 20)

typedef struct {
    const provider *source;
    pool_slow_work slow_work;
    tlsf heap;
    pool_counters counters;
    /* Being mapped or unmapped by some thread: outside the counters, but inside the budget. */
    size_t mapping_bytes, unmapping_bytes;
    size_t cache_limit;  /* CACHE_BYTES and what runtimes have added */
    size_t vacant_bytes; /* in chunks */
    uint64_t evictions;  /* of vacant ranges, for other requests that were short of memory */
    size_t fork_unsafe_calls;
    list idle, retired;
    list to_unmap;       /* to be unmapped by the thread that holds the mutex, once it lets go */
    uint64_t clock;      /* ticks at each new block and each fork */
    uint64_t last_fork;  /* the time of the latest one whose child may be alive, or 0 */
    unsigned generation; /* one more in a forked child than in its parent */
    bool debug, limit_is_fixed;
} pool_state;

extern pool_state pool;

/* Adopted, host and inherited regions stay out of the counters and the budget. */
static inline bool region_is_ours(const region *home) { return home->generation == pool.generation; }

static inline size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) & ~(multiple - 1); }

/* A block at zero references is waiting for the mutex to be freed, and must not come back. */
static inline bool block_retain_if_live(block *found) {
    size_t references = atomic_load(&found->references);
    while (references && !atomic_compare_exchange_weak(&found->references, &references, references + 1)) {}
    return references;
}

/* ---- index.c: from an address to its region and block ---- */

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

/* ---- mapping.c: the slow work. Each of these lets go of the mutex, so the state may change meanwhile. ---- */

/* Returns with the mutex held again. The region is in no list or index yet. */
int mapping_create(const provider *source, region_kind kind, size_t size, region **out);
/* Called without the mutex. Wraps memory that no provider made, and takes it over, also on failure. */
region *mapping_wrap(region_kind kind, const os_mapping *map);
void mapping_unlock_and_release(void);

/* The way to let go of the mutex after anything that may retire a region. */
static inline void pool_unlock(void) {
    if (list_is_empty(&pool.to_unmap)) os_unlock();
    else mapping_unlock_and_release();
}

/* ---- regions.c: the budget, growth, the idle cache and retirement ---- */

/* Both let go of the mutex. After the first, search the heap again; the second gives a region that is not idle. */
int region_add_chunk(size_t needed);
int region_add_single(region_kind kind, size_t size, size_t alignment, region **out);
/* Whether keeping one more region for this request would push out a registered one that is still in use. */
bool regions_are_crowded(region_kind kind, size_t needed);

/* An idle large region that fits closely, still idle. */
region *region_find_idle(size_t size, size_t alignment, bool even_if_pinned);
void region_leave_idle(region *home);
/* For a region whose last block has gone: caches it or retires it. */
void region_emptied(region *home);
/* For a region with no block, and in no list. */
void region_retire(region *home);
/* For a region that nothing holds any more. */
void region_discard(region *home);
void regions_shrink_cache(size_t bytes);
void regions_stop_reusing_all(void);

/* ---- adopted.c ---- */

void adopted_add(region *home);
/* The region that maps the same memory in the same way, or NULL. If it has a block, that gains a reference. */
region *adopted_find(const os_mapping *arrived);
/* For one whose last block has gone. It is kept only while it is pinned. */
void adopted_emptied(region *home);
void adopted_retire(region *home);
/* Retires those with no block that arrived longest ago. */
void adopted_keep_at_most(size_t bytes);

/* ---- pins.c ---- */

/* The addresses of a pinned block. Once the block is freed the range is vacant: kept for a request like it. */
struct pinned_range {
    region *home;
    size_t pins;
    block *live; /* NULL once freed */
    bool is_vacant;
    /* The rest is valid while it is vacant. */
    char *address;
    size_t footprint;
    span *piece;
    uint32_t key;
    list in_age, in_region;
    pinned_range *next_in_bucket, *previous_in_bucket;
};

static inline uint32_t key_of(const pool_request *request) {
    size_t alignment = request->alignment > TLSF_GRANULE ? request->alignment : 0;
    return pool_hash(request->layout, request->nbytes ^ alignment << 33);
}

/* Each bucket lists its vacant ranges, newest first. */
enum { VACANT_BUCKETS = 4096 };
extern _Atomic(pinned_range *) vacant_by_key[VACANT_BUCKETS];

static inline pinned_range *first_in_bucket(uint32_t key) {
    return atomic_load_explicit(&vacant_by_key[key % VACANT_BUCKETS], memory_order_relaxed);
}

/* A hint, which may be asked for without the mutex. */
static inline bool vacant_may_have(uint32_t key) { return first_in_bucket(key) != NULL; }
/* Takes the vacant range that a block like this one left last; or NULL. */
pinned_range *vacant_take(const block *fresh, size_t alignment);
/* Detaches a dying block from its range. True if that is now vacant, and so keeps the block's span. */
bool pins_detach(block *dying, bool may_keep);
/* Gives the oldest vacant span back to the heap; false if there is none. */
bool vacant_evict_oldest(void);
void vacant_evict_in(region *home);

/* ---- forks.c ---- */

int forks_start(void);
bool forks_child_may_use(const block *dying);
void forks_defer_free(const block *dying);
/* Forgets the children that have gone, and frees the spans that only they could use. */
void forks_collect(void);
void forks_forget_region(region *home);
