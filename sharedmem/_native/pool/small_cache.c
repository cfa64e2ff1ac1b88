/* The cache of small blocks for numpy and torch. Called without the mutex. */
#include <string.h>

#include "state.h"

enum { SIZES = SMALL_CACHE_BYTES / TLSF_GRANULE, KEPT_PER_SIZE = 8, RECENT = 64 };

/* One atomic exchange, where the mutex takes two. Only a fork takes the mutex while holding it. */
static atomic_flag busy = ATOMIC_FLAG_INIT;
static block *kept[SIZES][KEPT_PER_SIZE];
static int kept_count[SIZES];
/* Blocks that a library holds, by address, to skip the index. A block whose entry is overwritten is just not cached. */
static block *recent[RECENT];

static void enter(void) {
    while (atomic_flag_test_and_set_explicit(&busy, memory_order_acquire)) os_yield();
}

static void leave(void) { atomic_flag_clear_explicit(&busy, memory_order_release); }

static block **recent_at(const void *address) { return &recent[(uintptr_t)address / TLSF_GRANULE % RECENT]; }
static size_t size_of(size_t nbytes) { return nbytes ? (nbytes - 1) / TLSF_GRANULE : 0; }

block *small_cache_allocate(size_t nbytes) {
    uint32_t key = key_of(&(pool_request){.nbytes = nbytes});
    if (vacant_may_have(key)) return NULL;
    size_t size = size_of(nbytes);
    block *found;
    enter();
    if (kept_count[size]) {
        found = kept[size][--kept_count[size]];
    } else {
        leave();
        /* No request has this layout, so the rounded size takes nobody's vacant range. */
        pool_request whole = {.nbytes = (size + 1) * TLSF_GRANULE, .layout = UINT32_MAX, .holder = HELD_BY_LIBRARY};
        if (pool_allocate(&whole, false, &found)) return NULL;
        enter();
    }
    found->key = key;
    *recent_at(found->address) = found;
    leave();
    return found;
}

bool small_cache_keep(const void *address) {
    bool is_kept = false;
    enter();
    block *found = *recent_at(address);
    if (found && found->address == address) {
        size_t size = size_of(found->nbytes);
        *recent_at(address) = NULL;
        is_kept = kept_count[size] < KEPT_PER_SIZE && atomic_load(&found->references) == 1;
        if (is_kept) kept[size][kept_count[size]++] = found;
    }
    leave();
    return is_kept;
}

void small_cache_flush(void) {
    block *taken[SIZES * KEPT_PER_SIZE];
    int count = 0;
    enter();
    memset(recent, 0, sizeof recent);
    for (int size = 0; size < SIZES; size++)
        while (kept_count[size]) taken[count++] = kept[size][--kept_count[size]];
    leave();
    while (count) pool_free_address(taken[--count]->address, HELD_BY_LIBRARY);
}

/* A block in use at a fork may be reused only through the pool, which knows of the child. */
void small_cache_before_fork(void) {
    enter();
    memset(recent, 0, sizeof recent);
}

void small_cache_after_fork(void) { leave(); }
