/* Reading the pool's state. */
#include "state.h"

size_t pool_retired_regions(char **bases, size_t capacity) {
    size_t count = 0;
    os_lock();
    for (list *link = pool.retired.newer; link != &pool.retired; link = link->newer, count++)
        if (count < capacity) bases[count] = LIST_MEMBER(link, region, link)->map.base;
    os_unlock();
    return count;
}

block *pool_block_at(const void *address) {
    os_lock();
    block *found = index_block_of(address);
    bool is_live = found && block_retain_if_live(found);
    os_unlock();
    return is_live ? found : NULL;
}

bool pool_is_freed_by_address(const block *held) {
    os_lock();
    bool freed = held->holder == FREED_BY_ADDRESS;
    os_unlock();
    return freed;
}

bool pool_locate(const void *address, size_t nbytes, os_mapping *out) {
    os_lock();
    region *home = index_region_of(address);
    bool inside = home && nbytes <= home->map.size - (size_t)((const char *)address - home->map.base);
    if (inside) *out = home->map;
    os_unlock();
    return inside;
}

pool_counters pool_read_counters(void) {
    os_lock();
    pool_counters counters = pool.counters;
    os_unlock();
    return counters;
}

static void walk(void (*visit)(void *, const region *, const block *), void *state) {
    for (size_t i = 0; i < index_count(); i++) {
        const region *home = index_at(i);
        visit(state, home, NULL);
        size_t unseen = home->blocks;
        for (size_t entry = 0; unseen && entry < index_entries(home); entry++) {
            if (!home->starts[entry]) continue;
            visit(state, home, home->starts[entry]);
            unseen--;
        }
    }
}

void pool_walk(void (*visit)(void *, const region *, const block *), void *state) {
    os_lock();
    walk(visit, state);
    os_unlock();
}

typedef struct {
    pool_counters recount;
    const char *previous_end;
    bool broken;
} audit;

static void audit_one(void *state, const region *home, const block *live) {
    audit *sums = state;
    if (!live) {
        sums->broken |= !tlsf_range_is_valid(&pool.heap, home->spans);
        sums->previous_end = home->map.base;
        if (!home->blocks && home->kind != REGION_ADOPTED) sums->recount.cached_bytes += home->map.size;
        return;
    }
    const char *start = live->address - live->guard_before;
    sums->broken |= start < sums->previous_end;
    sums->previous_end = start + live->footprint;
    sums->broken |= sums->previous_end > home->map.base + home->map.size;
    if (!region_is_ours(home)) return;
    sums->recount.live_buffers++;
    sums->recount.in_use_bytes += live->footprint;
}

bool pool_is_valid(void) {
    audit sums = {0};
    os_lock();
    walk(audit_one, &sums);
    pool_counters counters = pool.counters;
    os_unlock();
    return !sums.broken && sums.recount.live_buffers == counters.live_buffers &&
           sums.recount.in_use_bytes == counters.in_use_bytes && sums.recount.cached_bytes == counters.cached_bytes;
}
