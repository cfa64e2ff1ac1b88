/* Pins, and the steering that keeps their registrations useful.

   A runtime can register an address in one shape and dtype only. If two layouts took turns at one address, each turn
   would cost a registration. So a pinned block's place is parked when the block is freed, and goes to the next
   request of the same shape and dtype, or of the same size where no more is known. Other requests get it only when
   memory is short. */
#include "books.h"

_Atomic(place *) parked_by_key[PLACE_BUCKETS];
/* The parked places in chunks. Large regions age in the idle cache. */
static list by_age = LIST_EMPTY(by_age);

static void set_first_in_bucket(uint32_t key, place *first) {
    atomic_store_explicit(&parked_by_key[key % PLACE_BUCKETS], first, memory_order_relaxed);
}

static void park(place *spot, const block *dying) {
    spot->is_parked = true;
    spot->address = dying->address;
    spot->footprint = dying->footprint;
    spot->piece = dying->piece;
    spot->key = dying->key;
    spot->previous_in_bucket = NULL;
    spot->next_in_bucket = first_in_bucket(spot->key);
    if (spot->next_in_bucket) spot->next_in_bucket->previous_in_bucket = spot;
    set_first_in_bucket(spot->key, spot);
    list_push(&spot->home->parked, &spot->in_region);
    if (!spot->piece) return;
    list_push(&by_age, &spot->in_age);
    books.parked_bytes += spot->footprint;
}

static void unpark(place *spot) {
    spot->is_parked = false;
    if (spot->next_in_bucket) spot->next_in_bucket->previous_in_bucket = spot->previous_in_bucket;
    if (spot->previous_in_bucket) spot->previous_in_bucket->next_in_bucket = spot->next_in_bucket;
    else set_first_in_bucket(spot->key, spot->next_in_bucket);
    list_remove(&spot->in_region);
    if (!spot->piece) return;
    list_remove(&spot->in_age);
    books.parked_bytes -= spot->footprint;
}

static void give_up(place *spot) {
    unpark(spot);
    if (spot->piece) tlsf_free(&books.heap, spot->piece);
}

place *places_take(const block *fresh, size_t alignment) {
    place *spot = first_in_bucket(fresh->key);
    /* Keys are only hashes, and debug mode may have changed. The footprint tells whether the place really fits. */
    while (spot && (spot->key != fresh->key || spot->footprint != fresh->footprint)) spot = spot->next_in_bucket;
    if (!spot || (uintptr_t)spot->address % alignment) return NULL;
    uintptr_t start = (uintptr_t)spot->address - fresh->guard_before;
    if (start != (spot->piece ? spot->piece->start : round_up((uintptr_t)spot->home->map.base, alignment))) return NULL;
    unpark(spot);
    return spot;
}

bool places_leave(block *dying, bool may_park) {
    place *spot = dying->pinned;
    spot->live = NULL;
    may_park = may_park && !spot->home->draining && (dying->piece || spot->home->kind == REGION_LARGE);
    if (may_park) park(spot, dying);
    return may_park;
}

bool places_give_up_oldest(void) {
    if (list_is_empty(&by_age)) return false;
    books.places_lost++;
    give_up(LIST_MEMBER(by_age.newer, place, in_age));
    return true;
}

void places_give_up_in(region *home) {
    while (!list_is_empty(&home->parked)) give_up(LIST_MEMBER(home->parked.older, place, in_region));
}

place *pool_pin(block *held) {
    os_lock();
    if (!held->pinned && (held->pinned = malloc(sizeof(place))))
        *held->pinned = (place){.home = held->home, .live = held};
    place *spot = held->pinned;
    if (spot) {
        spot->pins++;
        held->home->pins++;
    }
    os_unlock();
    return spot;
}

void pool_unpin(place *spot) {
    os_lock();
    region *home = spot->home;
    if (!--spot->pins) {
        if (spot->live) spot->live->pinned = NULL;
        if (spot->is_parked) give_up(spot);
        free(spot);
    }
    if (!--home->pins && home->retired) region_discard(home);
    books_unlock();
}
