/* The books: who holds which bytes of which fd. Nothing here knows Python.

   region      one allocation from a provider: one fd, one mapping
   chunk       a region that the pool cuts into many blocks
   block       the bytes behind one buffer; counted references keep it alive
   idle        a region with no block, cached for reuse
   draining    a region that hands out nothing more and goes with its last block
   pin         a registration's hold on a region: the mapping outlives the last block until unpinned
   retired     a region that only pins keep mapped

   Every function may be called from any thread, with or without the GIL, and after the interpreter
   has gone. Each takes the core's one mutex, and none calls out to Python while holding it. */
#ifndef SHAREDMEM_POOL_H
#define SHAREDMEM_POOL_H

#include <stdatomic.h>

#include "../providers/provider.h"
#include "tlsf.h"

#define POOL_MAX_ALIGNMENT ((size_t)1 << 30)

typedef enum { REGION_CHUNK, REGION_LARGE, REGION_SHAREABLE, REGION_ADOPTED, REGION_HOST } region_kind;

typedef struct region {
    os_mapping map; /* never changes, so holders of a block or pin read it without the mutex */
    region_kind kind;
    provider source;
    size_t blocks, pins;
    unsigned generation; /* of the process that reserved it; 0 if no provider made it */
    bool draining;
    atomic_bool retired;
    span *spans;           /* a chunk's lowest span */
    span *held_back;       /* freed here, but a forked child may still use them */
    struct block **starts; /* the block at each granule of a chunk; other regions have one entry */
    struct region *newer_idle, *older_idle; /* among the idle regions, or the retired ones */
} region;

/* Who has a block's first reference. alloc_mem's callers and numpy keep only its address. */
typedef enum { HELD_BY_OBJECT, HELD_BY_CALLER, HELD_BY_NUMPY, FREED_BY_ADDRESS } block_holder;

typedef struct block {
    atomic_size_t references;
    region *home;
    char *address;
    size_t nbytes;
    size_t footprint; /* what is set aside, guards included */
    size_t guard_before;
    span *piece;
    uint64_t serial; /* tells this block from a later one at the same address */
    uint32_t site;   /* the Python side's number for the allocating line */
    block_holder holder;
    bool guarded;
} block;

typedef struct {
    size_t nbytes, alignment;
    bool shareable, zeroed;
    block_holder holder;
} pool_request;

typedef struct {
    size_t live_buffers, in_use_bytes, peak_bytes, reserved_bytes, cached_bytes, regions, limit;
} pool_counters;

/* Besides errno values, pool_allocate can fail with these. */
enum { POOL_MUST_GROW = -1, POOL_OVER_BUDGET = -2 };

int pool_start(void);
/* Installs the provider only if it really allocates. Older regions drain. */
int pool_set_provider(const provider *source);
void pool_set_limit(size_t limit);
void pool_set_debug(bool enabled);

int pool_allocate(const pool_request *request, bool may_grow, block **out);
int pool_allocate_host(size_t nbytes, block **out);
int pool_adopt(int fd, bool readonly, block **out);
static inline void pool_retain(block *held) { atomic_fetch_add(&held->references, 1); }
void pool_release(block *held);

/* A new reference to the live block that contains the address, or NULL. */
block *pool_block_at(const void *address);
/* Drops the holder's reference; false if it has none on a block at this very address. */
bool pool_free_address(const void *address, block_holder holder);
bool pool_is_freed_by_address(const block *held);

/* The mapping that contains these bytes. */
bool pool_locate(const void *address, size_t nbytes, os_mapping *out);

void pool_pin(region *home);
void pool_unpin(region *home);
/* Writes up to `capacity` base addresses, and returns how many retired regions there are. */
size_t pool_retired_regions(char **bases, size_t capacity);

/* Set when a pinned region retires or a guard is found damaged; cleared by whoever attends to it. */
extern atomic_bool pool_wants_attention;

void pool_trim(void);
pool_counters pool_read_counters(void);
bool pool_is_valid(void);

/* Calls `visit` under the mutex for each region (with no block) and then for each of its blocks. */
void pool_walk(void (*visit)(void *state, const region *home, const block *live), void *state);

#endif
