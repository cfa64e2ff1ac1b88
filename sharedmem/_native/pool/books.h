/* What the pool's own files share. Unless it says otherwise, a function here is called under the mutex. */
#ifndef SHAREDMEM_BOOKS_H
#define SHAREDMEM_BOOKS_H

#include "pool.h"

/* Bounds the idle regions, and with that the walk over them. A runtime may ask for more room. */
#define CACHE_BYTES ((size_t)192 << 20)

typedef struct {
    const provider *source;
    pool_slow_work slow_work;
    tlsf heap;
    pool_counters counters;
    /* Being mapped or unmapped by some thread: outside the counters, but inside the budget. */
    size_t arriving_bytes, leaving_bytes;
    size_t cache_bound;   /* CACHE_BYTES and that room */
    size_t parked_bytes;  /* in chunks */
    uint64_t places_lost; /* to other requests, for want of room */
    size_t calls_that_bar_forks;
    list idle, retired;
    list leaving;        /* to be unmapped by the thread that holds the mutex, once it lets go */
    uint64_t clock;      /* ticks at each new block and each fork */
    uint64_t last_fork;  /* the time of the latest one whose child may be alive, or 0 */
    unsigned generation; /* one more in a forked child than in its parent */
    bool debug, limit_is_fixed;
} pool_books;

extern pool_books books;

/* Adopted, host and inherited regions stay out of the counters and the budget. */
static inline bool region_is_ours(const region *home) { return home->generation == books.generation; }

static inline size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) & ~(multiple - 1); }

/* ---- mapping.c: the slow work. Each of these lets go of the mutex, so the books may change meanwhile. ---- */

/* Returns with the mutex held again. The region is in no list or index yet. */
int mapping_create(const provider *source, region_kind kind, size_t size, region **out);
/* Called without the mutex. Wraps memory that no provider made, and takes it over, also on failure. */
region *mapping_wrap(region_kind kind, const os_mapping *map);
void mapping_unlock_and_release(void);

/* The way to let go of the mutex after anything that may retire a region. */
static inline void books_unlock(void) {
    if (list_is_empty(&books.leaving)) os_unlock();
    else mapping_unlock_and_release();
}

/* ---- regions.c: the budget, growth, the idle cache and retirement ---- */

/* Both let go of the mutex. After the first, search the heap again; the second gives a region that is not idle. */
int region_add_chunk(size_t needed);
int region_add_single(region_kind kind, size_t size, size_t alignment, region **out);
/* Whether keeping one more region for this request would push out a registered one that is still in use. */
bool regions_are_crowded(region_kind kind, size_t needed);

/* An idle large region that fits closely, still idle. */
region *region_find_idle(size_t size, size_t alignment, bool even_if_parked);
void region_leave_idle(region *home);
/* For a region whose last block has gone: caches it or retires it. */
void region_emptied(region *home);
/* For a region that nothing holds any more. */
void region_discard(region *home);
void regions_shrink_cache(size_t bytes);
void regions_drain_all(void);

/* ---- places.c ---- */

struct place {
    region *home;
    size_t pins;
    block *live; /* NULL once freed */
    bool is_parked;
    /* The rest is valid while it is parked. */
    char *address;
    size_t footprint;
    span *piece;
    uint32_t key;
    list in_age, in_region;
    place *next_in_bucket, *previous_in_bucket;
};

static inline uint32_t key_of(const pool_request *request) {
    size_t alignment = request->alignment > TLSF_GRANULE ? request->alignment : 0;
    return pool_hash(request->layout, request->nbytes ^ alignment << 33);
}

/* Each bucket lists its places, newest first. */
enum { PLACE_BUCKETS = 4096 };
extern _Atomic(place *) parked_by_key[PLACE_BUCKETS];

static inline place *first_in_bucket(uint32_t key) {
    return atomic_load_explicit(&parked_by_key[key % PLACE_BUCKETS], memory_order_relaxed);
}

/* A hint, which may be asked for without the mutex. */
static inline bool places_may_have(uint32_t key) { return first_in_bucket(key) != NULL; }
/* The place that a block like this one left last, no longer parked; or NULL. */
place *places_take(const block *fresh, size_t alignment);
/* Parts a dying block from its place. True if that is now parked, and so keeps the block's span. */
bool places_leave(block *dying, bool may_park);
/* Gives the oldest parked span back to the heap; false if there is none. */
bool places_give_up_oldest(void);
void places_give_up_in(region *home);

/* ---- forks.c ---- */

int forks_start(void);
bool forks_child_may_use(const block *dying);
void forks_hold_back(const block *dying);
/* Forgets the children that have gone, and frees what only they held back. */
void forks_collect(void);
void forks_forget_region(region *home);

#endif
