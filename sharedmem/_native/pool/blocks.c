/* Allocating and freeing blocks. */
#include <errno.h>
#include <string.h>

#include "state.h"

atomic_bool pool_must_notify;

static record_cache block_records;

/* ---- Allocation ---- */

static void init_block(block *fresh, region *home, char *address) {
    atomic_init(&fresh->references, 1);
    fresh->home = home;
    fresh->address = address;
    fresh->serial = ++pool.clock;
    *index_entry(home, address) = fresh;
    home->blocks++;
}

static bool take_vacant_range(block *fresh, size_t alignment) {
    pinned_range *range = vacant_may_have(fresh->key) ? vacant_take(fresh, alignment) : NULL;
    if (!range) return false;
    if (!range->home->blocks) region_leave_idle(range->home);
    range->live = fresh;
    fresh->pinned = range;
    fresh->piece = range->piece;
    init_block(fresh, range->home, range->address);
    return true;
}

static int grow_for_span(size_t size, size_t alignment, span **out) {
    size_t needed = size + alignment - TLSF_GRANULE;
    int error = 0;
    forks_collect();
    while (!(*out = tlsf_allocate(&pool.heap, size, alignment))) {
        /* Registering again is better than a refusal, and cheaper than mapping one chunk in place of another. */
        bool is_short = error || pool.vacant_bytes > pool.cache_limit ||
                        (pool.vacant_bytes && regions_are_crowded(REGION_CHUNK, needed));
        if (is_short && vacant_evict_oldest()) continue;
        if (error) return error;
        error = region_add_chunk(needed);
    }
    return 0;
}

static int take_span(block *fresh, size_t footprint, size_t alignment, bool may_grow) {
    span *piece = tlsf_allocate(&pool.heap, footprint, alignment);
    int error = piece ? 0 : may_grow ? grow_for_span(footprint, alignment, &piece) : POOL_MUST_GROW;
    if (error) return error;
    region *home = piece->owner;
    if (!home->blocks) region_leave_idle(home);
    fresh->piece = piece;
    init_block(fresh, home, (char *)piece->start + fresh->guard_before);
    return 0;
}

static region *take_idle_region(size_t size, size_t alignment) {
    region *home = region_find_idle(size, alignment, false);
    if (!home && regions_are_crowded(REGION_LARGE, size)) home = region_find_idle(size, alignment, true);
    if (!home) return NULL;
    pool.evictions += !list_is_empty(&home->vacant);
    vacant_evict_in(home);
    region_leave_idle(home);
    return home;
}

static int take_region(block *fresh, region_kind kind, size_t alignment, bool may_grow, bool *is_zero) {
    region *home = kind == REGION_LARGE ? take_idle_region(fresh->footprint, alignment) : NULL;
    if (!home) {
        int error = may_grow ? region_add_single(kind, fresh->footprint, alignment, &home) : POOL_MUST_GROW;
        if (error) return error;
        *is_zero = home->source->gives_zeros;
    }
    init_block(fresh, home, (char *)round_up((uintptr_t)home->map.base, alignment) + fresh->guard_before);
    return 0;
}

static int allocate(const pool_request *request, bool may_grow, block *fresh, bool *is_zero) {
    size_t alignment = request->alignment > TLSF_GRANULE ? request->alignment : TLSF_GRANULE;
    /* This also keeps the sums below from overflowing. */
    if (request->nbytes > pool.counters.limit) return may_grow ? POOL_OVER_BUDGET : POOL_MUST_GROW;
    size_t guard_before = pool.debug && !request->shareable ? alignment : 0;
    /* Passed on in a register: reading it back from the new record would stall the search. */
    size_t footprint = round_up(request->nbytes + !request->nbytes, TLSF_GRANULE);
    if (pool.debug) footprint += guard_before + GUARD_BYTES;
    *fresh = (block){.nbytes = request->nbytes,
                     .footprint = footprint,
                     .key = key_of(request),
                     .guard_before = (uint32_t)guard_before,
                     .holder = (uint8_t)request->holder,
                     .guarded = pool.debug};

    int error;
    if (request->shareable) error = take_region(fresh, REGION_SHAREABLE, alignment, may_grow, is_zero);
    else if (take_vacant_range(fresh, alignment)) error = 0;
    else if (footprint + alignment > POOL_LARGE_BYTES)
        error = take_region(fresh, REGION_LARGE, alignment, may_grow, is_zero);
    else error = take_span(fresh, footprint, alignment, may_grow);
    if (error) return error;

    pool_counters *counters = &pool.counters;
    counters->live_buffers++;
    counters->in_use_bytes += footprint;
    if (counters->in_use_bytes > counters->peak_bytes) counters->peak_bytes = counters->in_use_bytes;
    return 0;
}

static void *begin_filling(const block *held) {
    return held->footprint >= POOL_LARGE_BYTES ? pool.slow_work.begin() : NULL;
}

static void end_filling(void *begun) {
    if (begun) pool.slow_work.end(begun);
}

int pool_allocate(const pool_request *request, bool may_grow, block **out) {
    bool is_zero = false;
    os_lock();
    block *fresh = record_cache_take(&block_records, sizeof *fresh);
    int error = fresh ? allocate(request, may_grow, fresh, &is_zero) : ENOMEM;
    if (error && fresh) record_cache_give(&block_records, fresh);
    pool_unlock();
    if (error) return error;
    bool must_zero = request->zeroed && !is_zero;
    if (must_zero || fresh->guarded) {
        void *begun = begin_filling(fresh);
        if (fresh->guarded) guards_write(fresh);
        if (must_zero) memset(fresh->address, 0, request->nbytes);
        end_filling(begun);
    }
    *out = fresh;
    return 0;
}

static int wrap_mapping(region_kind kind, const os_mapping *map, size_t nbytes, block **out) {
    region *home = mapping_wrap(kind, map);
    if (!home) return ENOMEM;
    os_lock();
    block *fresh = record_cache_take(&block_records, sizeof *fresh);
    bool is_entered = fresh && (kind == REGION_HOST || index_add(home));
    if (is_entered) {
        *fresh = (block){.nbytes = nbytes, .footprint = map->size};
        init_block(fresh, home, map->base);
        if (kind == REGION_ADOPTED) adopted_add(home);
        *out = fresh;
    } else {
        free(fresh);
        region_discard(home);
    }
    pool_unlock();
    return is_entered ? 0 : ENOMEM;
}

int pool_allocate_host(size_t nbytes, block **out) {
    os_mapping map;
    void *begun = pool.slow_work.begin();
    int error = os_map_host(round_up(nbytes + !nbytes, os_page_size()), &map);
    pool.slow_work.end(begun);
    return error ? error : wrap_mapping(REGION_HOST, &map, nbytes, out);
}

/* A new reference to the block of an earlier arrival of the same memory, or NULL. */
static block *adopt_again(const os_mapping *arrived) {
    os_lock();
    region *home = adopted_find(arrived);
    block *found = home ? *home->starts : NULL;
    if (home && !found && (found = record_cache_take(&block_records, sizeof *found))) {
        *found = (block){.nbytes = home->map.size, .footprint = home->map.size};
        init_block(found, home, home->map.base);
    }
    os_unlock();
    if (!found || !os_is_copy_on_write(arrived) || os_drop_private_pages(&home->map)) return found;
    pool_release(found);
    return NULL;
}

int pool_adopt(int fd, bool readonly, block **out) {
    os_mapping map;
    void *begun = pool.slow_work.begin();
    /* Even memory that is known is mapped first: that checks the fd, and finds out what it allows. */
    int error = os_map_foreign(fd, readonly, &map);
    *out = error ? NULL : adopt_again(&map);
    if (*out) os_unmap(&map);
    pool.slow_work.end(begun);
    return error || *out ? error : wrap_mapping(REGION_ADOPTED, &map, map.size, out);
}

void pool_hold_by_address(block *held, block_holder holder) {
    os_lock();
    pool_retain(held);
    held->holder = (uint8_t)holder;
    os_unlock();
}

bool pool_resize(block *held, size_t nbytes) {
    size_t room = held->footprint - held->guard_before - (held->guarded ? GUARD_BYTES : 0);
    if (nbytes > room || nbytes < room / 2) return false;
    size_t before = held->nbytes;
    os_lock();
    held->nbytes = nbytes;
    os_unlock();
    if (held->guarded && nbytes < before) guards_write(held);
    return true;
}

/* ---- Release ---- */

/* Nothing can revive a block without references, so it stays as it is while the mutex is unlocked. */
static void check_guards_unlocked(const block *dying, bool poison) {
    os_unlock();
    void *begun = begin_filling(dying);
    if (guards_check(dying)) pool_must_notify = true;
    if (poison) guards_poison(dying);
    end_filling(begun);
    os_lock();
}

static void free_block(block *dying) {
    region *home = dying->home;
    bool is_ours = region_is_ours(home);
    bool child_may_use = is_ours && dying->serial < pool.last_fork && forks_child_may_use(dying);
    if (is_ours && dying->guarded) check_guards_unlocked(dying, !child_may_use && home->kind != REGION_SHAREABLE);
    if (is_ours) {
        pool.counters.live_buffers--;
        pool.counters.in_use_bytes -= dying->footprint;
    }

    *index_entry(home, dying->address) = NULL;
    bool is_vacant = dying->pinned && pins_detach(dying, !child_may_use);
    if (child_may_use) forks_defer_free(dying);
    else if (home->spans && !is_vacant) tlsf_free(&pool.heap, dying->piece);
    record_cache_give(&block_records, dying);
    if (!--home->blocks) region_emptied(home);
}

void pool_release(block *held) {
    if (atomic_fetch_sub(&held->references, 1) != 1) return;
    os_lock();
    free_block(held);
    pool_unlock();
}

bool pool_free_address(const void *address, block_holder holder) {
    os_lock();
    block *found = index_block_of(address);
    bool is_held = found && found->address == address && found->holder == holder;
    if (is_held) {
        found->holder = FREED_BY_ADDRESS;
        if (atomic_fetch_sub(&found->references, 1) == 1) free_block(found);
    }
    pool_unlock();
    return is_held;
}
