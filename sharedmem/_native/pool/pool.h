/* The pool: who holds which bytes of which fd. Nothing here knows Python.

   provider    where memory comes from, such as rpcmem, a dma-buf heap or memfd
   region      one allocation from a provider: one fd, one mapping. An idle one has no block, and is cached for reuse
   chunk       a region that the pool cuts into many blocks
   block       the bytes behind one buffer; counted references keep it alive
   pin         a registration's reference to a region, which keeps it mapped but keeps no block alive
   retired     a region that the pool has dropped, and that only pins keep mapped

   Every function may be called from any thread, with or without the GIL, and after the interpreter has gone.
   There is one mutex. Nothing is mapped, unmapped or filled under it, and nothing calls out to Python. */
#pragma once

#include <stdatomic.h>

#include "../providers/provider.h"
#include "list.h"
#include "tlsf.h"

#define POOL_MAX_ALIGNMENT ((size_t)1 << 30)
/* From this size on, a buffer gets a region of its own, and filling it counts as slow work. */
#define POOL_LARGE_BYTES ((size_t)4 << 20)

typedef enum { REGION_CHUNK, REGION_LARGE, REGION_SHAREABLE, REGION_ADOPTED, REGION_HOST } region_kind;
typedef struct pinned_range pinned_range;

typedef struct region {
    os_mapping map; /* never changes, so holders of a block or pin read it without the mutex */
    region_kind kind;
    const provider *source; /* NULL for adopted and host memory */
    size_t blocks, pins;
    unsigned generation; /* of the process that reserved it; 0 if no provider made it */
    bool no_reuse;       /* it hands out nothing more, and goes with its last block */
    atomic_bool retired;
    span *spans;                    /* a chunk's lowest span */
    struct deferred_free *deferred; /* freed spans that a forked child may still use */
    struct block **starts;          /* the block at each granule of a chunk; other regions have one entry */
    list vacant;                    /* its pinned ranges whose blocks are freed */
    uint64_t idle_since;            /* counted in evictions of vacant ranges */
    list link;                      /* among the idle, adopted or retired regions, or those about to be unmapped */
} region;

/* Who has a block's first reference. alloc_mem's callers, numpy and torch keep only its address. */
typedef enum { HELD_BY_OBJECT, HELD_BY_CALLER, HELD_BY_LIBRARY, FREED_BY_ADDRESS } block_holder;

typedef struct block {
    atomic_size_t references;
    region *home;
    char *address;
    size_t nbytes;
    size_t footprint; /* what is set aside, guards included */
    span *piece;
    pinned_range *pinned;
    uint64_t serial; /* tells this block from a later one at the same address */
    uint32_t key;    /* equal for blocks that were asked for alike */
    uint32_t site;   /* debug_mode.py's number for the allocating line */
    uint32_t guard_before;
    uint8_t holder;
    bool guarded;
} block;

typedef struct {
    size_t nbytes, alignment;
    uint32_t layout; /* a hash of the shape and dtype, or 0 if only the size is known */
    bool shareable, zeroed;
    block_holder holder;
} pool_request;

typedef struct {
    size_t live_buffers, in_use_bytes, peak_bytes, reserved_bytes, cached_bytes, regions, limit;
} pool_counters;

/* Besides errno values, pool_allocate can fail with these. */
enum { POOL_MUST_GROW = -1, POOL_OVER_BUDGET = -2 };

static inline uint32_t pool_hash(uint32_t hash, uint64_t value) {
    return (uint32_t)(((value ^ (uint64_t)hash << 29) + 1) * 0x9E3779B97F4A7C15u >> 32);
}

/* Returns the array with room for one more item, perhaps moved; or NULL, and then the array is as it was. */
static inline void *grown_array(void *items, size_t count, size_t *capacity, size_t item_size) {
    if (count < *capacity) return items;
    void *grown = realloc(items, (2 * count + 16) * item_size);
    if (grown) *capacity = 2 * count + 16;
    return grown;
}

/* The pool brackets its slow work with these, without the mutex, so that the caller can let go of its own lock. */
typedef struct {
    void *(*begin)(void);
    void (*end)(void *begun);
} pool_slow_work;

/* ---- settings.c ---- */

int pool_start(pool_slow_work bracket);
/* Installs the provider only if it really allocates. Older regions drain. */
int pool_set_provider(const provider *source);
const provider *pool_provider(void);

/* A reading of the free memory never replaces a limit that the user fixed. */
typedef enum { LIMIT_FIXED, LIMIT_AUTOMATIC, LIMIT_READING } limit_kind;
void pool_set_limit(size_t limit, limit_kind kind);
void pool_set_debug(bool enabled);
/* Lets the idle cache hold so many bytes more, or takes that back. */
void pool_change_cache_limit(ptrdiff_t change);
void pool_trim(void);

/* ---- blocks.c ---- */

int pool_allocate(const pool_request *request, bool may_grow, block **out);
int pool_allocate_host(size_t nbytes, block **out);
int pool_adopt(int fd, bool readonly, block **out);
static inline void pool_retain(block *held) { atomic_fetch_add(&held->references, 1); }
void pool_release(block *held);

/* Adds a reference that only pool_free_address drops. */
void pool_hold_by_address(block *held, block_holder holder);
/* Drops the holder's reference; false if it has none on a block at this very address. */
bool pool_free_address(const void *address, block_holder holder);
/* Changes a block's size where it lies; false if it has no room, or would waste half of it. */
bool pool_resize(block *held, size_t nbytes);

/* Set when a pinned region retires or a guard is found damaged; cleared by whoever notifies Python. */
extern atomic_bool pool_must_notify;

/* ---- pins.c ---- */

/* NULL if no record can be had. Every pin of a block has the same range. */
pinned_range *pool_pin(block *held);
void pool_unpin(pinned_range *pinned);

/* ---- guards.c: debug mode's guard bytes around a block, and poison in a freed one ---- */

#define GUARD_BYTES TLSF_GRANULE

typedef struct {
    size_t nbytes;
    ptrdiff_t offset; /* of the first damaged byte, from the block's address */
    uint32_t site;
} guard_damage;

void guards_write(const block *fresh);
/* True if they were damaged; the damage is then queued. */
bool guards_check(const block *dying);
void guards_poison(const block *dying);

bool guards_take_damage(guard_damage *out);

/* ---- small_cache.c ----

   Keeps a few of numpy's small blocks whole between one temporary and the next, as numpy's own allocator does: for
   them, locking the mutex twice would be most of the cost. The pool counts a cached block as live, so whoever reads
   the pool's state or pins a block flushes first. */

#define SMALL_CACHE_BYTES 1024

/* A block held by a library, of up to SMALL_CACHE_BYTES; NULL if the pool must grow, or has a pinned range for it. */
block *small_cache_allocate(size_t nbytes);
/* False if the caller must free the block itself. */
bool small_cache_keep(const void *address);
void small_cache_flush(void);

void small_cache_before_fork(void);
void small_cache_after_fork(void);

/* ---- forks.c ---- */

/* Returns once a fork would not have to wait for a provider. */
void pool_await_providers(void);

/* ---- queries.c ---- */

/* A new reference to the live block that contains the address, or NULL. */
block *pool_block_at(const void *address);
bool pool_is_freed_by_address(const block *held);
/* The mapping that contains these bytes. */
bool pool_locate(const void *address, size_t nbytes, os_mapping *out);
/* Writes up to `capacity` base addresses, and returns how many retired regions there are. */
size_t pool_retired_regions(char **bases, size_t capacity);
pool_counters pool_read_counters(void);
bool pool_is_valid(void);

/* Calls `visit` under the mutex for each region (with no block) and then for each of its blocks. */
void pool_walk(void (*visit)(void *state, const region *home, const block *live), void *state);
