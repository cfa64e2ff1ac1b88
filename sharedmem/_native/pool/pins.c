/* Pins, and reusing their addresses so that registrations stay useful.

   A runtime can register an address in one shape and dtype only. If two layouts alternated at one address, each change
   would cost a registration. So when a pinned block is freed, its range stays vacant for the next request of the same
   shape and dtype, or of the same size where no more is known. Other requests get it only when memory is short. */
#include "state.h"

_Atomic(pinned_range *) vacant_by_key[VACANT_BUCKETS];
/* The vacant ranges in chunks. Large regions age in the idle cache. */
static list by_age = LIST_EMPTY(by_age);

static void set_first_in_bucket(uint32_t key, pinned_range *first) {
    atomic_store_explicit(&vacant_by_key[key % VACANT_BUCKETS], first, memory_order_relaxed);
}

static void add_vacant(pinned_range *range, const block *dying) {
    range->is_vacant = true;
    range->address = dying->address;
    range->footprint = dying->footprint;
    range->piece = dying->piece;
    range->key = dying->key;
    range->previous_in_bucket = NULL;
    range->next_in_bucket = first_in_bucket(range->key);
    if (range->next_in_bucket) range->next_in_bucket->previous_in_bucket = range;
    set_first_in_bucket(range->key, range);
    list_push(&range->home->vacant, &range->in_region);
    if (!range->piece) return;
    list_push(&by_age, &range->in_age);
    pool.vacant_bytes += range->footprint;
}

static void remove_vacant(pinned_range *range) {
    range->is_vacant = false;
    if (range->next_in_bucket) range->next_in_bucket->previous_in_bucket = range->previous_in_bucket;
    if (range->previous_in_bucket) range->previous_in_bucket->next_in_bucket = range->next_in_bucket;
    else set_first_in_bucket(range->key, range->next_in_bucket);
    list_remove(&range->in_region);
    if (!range->piece) return;
    list_remove(&range->in_age);
    pool.vacant_bytes -= range->footprint;
}

static void evict(pinned_range *range) {
    remove_vacant(range);
    if (range->piece) tlsf_free(&pool.heap, range->piece);
}

pinned_range *vacant_take(const block *fresh, size_t alignment) {
    pinned_range *range = first_in_bucket(fresh->key);
    /* Keys are only hashes, and debug mode may have changed. The footprint tells whether the range really fits. */
    while (range && (range->key != fresh->key || range->footprint != fresh->footprint)) range = range->next_in_bucket;
    if (!range || (uintptr_t)range->address % alignment) return NULL;
    uintptr_t start = (uintptr_t)range->address - fresh->guard_before;
    if (start != (range->piece ? range->piece->start : round_up((uintptr_t)range->home->map.base, alignment)))
        return NULL;
    remove_vacant(range);
    return range;
}

bool pins_detach(block *dying, bool may_keep) {
    pinned_range *range = dying->pinned;
    range->live = NULL;
    may_keep = may_keep && !range->home->no_reuse && (dying->piece || range->home->kind == REGION_LARGE);
    if (may_keep) add_vacant(range, dying);
    return may_keep;
}

bool vacant_evict_oldest(void) {
    if (list_is_empty(&by_age)) return false;
    pool.evictions++;
    evict(LIST_MEMBER(by_age.newer, pinned_range, in_age));
    return true;
}

void vacant_evict_in(region *home) {
    while (!list_is_empty(&home->vacant)) evict(LIST_MEMBER(home->vacant.older, pinned_range, in_region));
}

pinned_range *pool_pin(block *held) {
    os_lock();
    if (!held->pinned && (held->pinned = malloc(sizeof(pinned_range))))
        *held->pinned = (pinned_range){.home = held->home, .live = held};
    pinned_range *range = held->pinned;
    if (range) {
        range->pins++;
        held->home->pins++;
    }
    os_unlock();
    return range;
}

void pool_unpin(pinned_range *range) {
    os_lock();
    region *home = range->home;
    if (!--range->pins) {
        if (range->live) range->live->pinned = NULL;
        if (range->is_vacant) evict(range);
        free(range);
    }
    if (!--home->pins && home->retired) region_discard(home);
    else if (!home->pins && !home->blocks && home->kind == REGION_ADOPTED) adopted_retire(home);
    pool_unlock();
}
