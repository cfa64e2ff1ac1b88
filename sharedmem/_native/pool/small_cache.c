#include "small_cache.h"

#include <string.h>

enum { SIZES = SMALL_CACHE_BYTES / TLSF_GRANULE, KEPT_PER_SIZE = 8, RECENT = 64 };

/* One atomic exchange, where the mutex takes two. It is taken before the mutex, never after. */
static atomic_flag busy = ATOMIC_FLAG_INIT;
static block *kept[SIZES][KEPT_PER_SIZE];
static int kept_count[SIZES];
/* Blocks that numpy holds, by address, to spare the index. Being overwritten only costs a block its turn. */
static block *recent[RECENT];

static void enter(void) {
    while (atomic_flag_test_and_set_explicit(&busy, memory_order_acquire)) os_yield();
}

static void leave(void) { atomic_flag_clear_explicit(&busy, memory_order_release); }

static block **recent_at(const void *address) { return &recent[(uintptr_t)address / TLSF_GRANULE % RECENT]; }
static size_t size_of(size_t nbytes) { return nbytes ? (nbytes - 1) / TLSF_GRANULE : 0; }

block *small_cache_allocate(size_t nbytes) {
    size_t size = size_of(nbytes);
    block *found = NULL;
    enter();
    if (kept_count[size]) found = kept[size][--kept_count[size]];
    else if (pool_allocate(&(pool_request){.nbytes = (size + 1) * TLSF_GRANULE, .holder = HELD_BY_NUMPY}, false, &found))
        found = NULL;
    if (found) *recent_at(found->address) = found;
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

static void enter_and_empty(void) {
    enter();
    memset(recent, 0, sizeof recent);
    for (int size = 0; size < SIZES; size++)
        while (kept_count[size]) pool_free_address(kept[size][--kept_count[size]]->address, HELD_BY_NUMPY);
}

void small_cache_flush(void) {
    enter_and_empty();
    leave();
}

/* No block from before a fork may be reused without the pool's say. */
int small_cache_start(void) { return os_on_fork(enter_and_empty, leave, leave); }
