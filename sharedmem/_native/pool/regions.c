/* The life of regions: the budget, growth, the idle cache and retirement. */
#include <errno.h>

#include "state.h"

#define SMALLEST_CHUNK ((size_t)2 << 20)
#define LARGEST_CHUNK ((size_t)32 << 20)
/* A registered region that sat idle while so many vacant ranges were evicted is no longer worth keeping. */
#define STALE_AFTER 128

#define FOR_EACH_IDLE(idle) \
    for (region *idle = LIST_MEMBER(pool.idle.older, region, link); &idle->link != &pool.idle; \
         idle = LIST_MEMBER(idle->link.older, region, link))

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static void enter_idle(region *home) {
    list_push(&pool.idle, &home->link);
    home->idle_since = pool.evictions;
    pool.counters.cached_bytes += home->map.size;
}

void region_leave_idle(region *home) {
    list_remove(&home->link);
    pool.counters.cached_bytes -= home->map.size;
}

void region_discard(region *home) {
    if (home->retired) list_remove(&home->link);
    if (region_is_ours(home)) {
        pool.counters.reserved_bytes -= home->map.size;
        pool.counters.regions--;
        pool.unmapping_bytes += home->map.size;
    }
    list_push(&pool.to_unmap, &home->link);
}

static void stop_reusing(region *home) {
    vacant_evict_in(home);
    forks_forget_region(home);
    tlsf_remove_range(&pool.heap, home->spans);
    home->spans = NULL;
    home->no_reuse = true;
}

void region_retire(region *home) {
    stop_reusing(home);
    if (home->kind != REGION_HOST) index_remove(home);
    if (!home->pins) {
        region_discard(home);
        return;
    }
    home->retired = true;
    list_push(&pool.retired, &home->link);
    pool_must_notify = true;
}

static void retire_idle(region *home) {
    region_leave_idle(home);
    region_retire(home);
}

/* The oldest goes first. A registered region costs more to make again, so to make room the others go before it. */
static void retire_one_idle(bool unpinned_first) {
    region *oldest = LIST_MEMBER(pool.idle.newer, region, link);
    if (unpinned_first && oldest->pins) FOR_EACH_IDLE(idle) if (!idle->pins) oldest = idle;
    retire_idle(oldest);
}

void regions_shrink_cache(size_t bytes) {
    while (pool.counters.cached_bytes > bytes) retire_one_idle(false);
}

void regions_stop_reusing_all(void) {
    regions_shrink_cache(0);
    adopted_keep_at_most(0);
    for (size_t i = 0; i < index_count(); i++) stop_reusing(index_at(i));
}

void region_emptied(region *home) {
    if (home->kind == REGION_ADOPTED) {
        adopted_emptied(home);
        return;
    }
    /* A peer may still map a shareable region, so it is never reused. */
    bool reusable = home->kind == REGION_CHUNK || home->kind == REGION_LARGE;
    if (!reusable || home->no_reuse || home->deferred || home->map.size > pool.cache_limit) {
        region_retire(home);
        return;
    }
    enter_idle(home);
    regions_shrink_cache(pool.cache_limit);
}

static bool has_room(const os_mapping *map, size_t size, size_t alignment) {
    return (-(uintptr_t)map->base & (alignment - 1)) + size <= map->size;
}

region *region_find_idle(size_t size, size_t alignment, bool even_if_pinned) {
    region *best = NULL;
    FOR_EACH_IDLE(idle) {
        if (idle->kind != REGION_LARGE || !has_room(&idle->map, size, alignment)) continue;
        if (idle->map.size > size + size / 8 + alignment) continue;
        if (!even_if_pinned && !list_is_empty(&idle->vacant)) continue;
        if (!best || idle->map.size < best->map.size) best = idle;
    }
    return best;
}

static size_t pinned_idle_bytes(void) {
    size_t bytes = 0;
    FOR_EACH_IDLE(idle) if (idle->pins && pool.evictions - idle->idle_since < STALE_AFTER) bytes += idle->map.size;
    return bytes;
}

/* The search only takes a span from a higher size class, and the base may be unaligned. */
static size_t least_chunk_for(size_t needed) {
    return round_up(needed + needed / 16 + 2 * TLSF_GRANULE, os_page_size());
}

static size_t usual_chunk_for(size_t needed) {
    return smaller(round_up(pool.counters.in_use_bytes / 4 + least_chunk_for(needed), SMALLEST_CHUNK), LARGEST_CHUNK);
}

bool regions_are_crowded(region_kind kind, size_t needed) {
    size_t pinned = pinned_idle_bytes(), busy = pool.counters.reserved_bytes - pool.counters.cached_bytes;
    size_t wanted = pinned + (kind == REGION_CHUNK ? usual_chunk_for(needed) : needed);
    return pinned && (wanted > pool.cache_limit || busy + wanted > pool.counters.limit);
}

static void make_room(size_t size) {
    const pool_counters *counters = &pool.counters;
    /* The cache may fill the gap below the high-water mark, but only registered regions may raise the mark by much. */
    size_t mark = larger(counters->in_use_bytes + size, counters->peak_bytes);
    size_t ceiling = smaller(larger(mark + mark / 8, CACHE_BYTES) + pinned_idle_bytes(), counters->limit);
    while (counters->cached_bytes && counters->reserved_bytes + pool.mapping_bytes + size > ceiling)
        retire_one_idle(true);
}

static void pause_unlocked(void) {
    pool_unlock();
    void *begun = pool.slow_work.begin();
    os_nap();
    pool.slow_work.end(begun);
    os_lock();
}

/* A dma-buf heap answers too large a request with SIGKILL, so the budget comes first. The one wait for another
   thread is here: where the request would be refused, but for memory that is on its way out. */
static bool fits_the_budget(size_t size) {
    for (;;) {
        make_room(size);
        if (!list_is_empty(&pool.to_unmap)) {
            pool_unlock();
            os_lock();
            continue;
        }
        size_t staying = pool.counters.reserved_bytes + pool.mapping_bytes + size;
        if (staying > pool.counters.limit) return false;
        if (staying + pool.unmapping_bytes <= pool.counters.limit) return true;
        pause_unlocked();
    }
}

static int reserve(region_kind kind, size_t size, region **out) {
    for (bool is_retry = false;;) {
        if (!pool.source) return ENODEV;
        if (!fits_the_budget(size)) return POOL_OVER_BUDGET;
        int error = mapping_create(pool.source, kind, size, out);
        if (error && (is_retry || error == EOVERFLOW || !pool.counters.cached_bytes)) return error;
        if (error) {
            regions_shrink_cache(0);
            is_retry = true;
            continue;
        }
        /* The provider may have been changed meanwhile. */
        bool is_current = (*out)->source == pool.source;
        if (is_current && index_add(*out)) return 0;
        region_discard(*out);
        if (is_current) return ENOMEM;
    }
}

int region_add_single(region_kind kind, size_t size, size_t alignment, region **out) {
    size_t page = os_page_size();
    int error = reserve(kind, round_up(size + (alignment > page ? alignment - page : 0), page), out);
    if (error || has_room(&(*out)->map, size, alignment)) return error;
    /* The provider's base was not even page-aligned. */
    region_retire(*out);
    return reserve(kind, round_up(size + alignment, page), out);
}

int region_add_chunk(size_t needed) {
    size_t least = least_chunk_for(needed), size = usual_chunk_for(needed);
    region *home;
    int error;
    while ((error = reserve(REGION_CHUNK, size, &home)) && error != EMFILE && size > least)
        size = larger(round_up(size / 2, os_page_size()), least);
    if (error == POOL_OVER_BUDGET && pool.mapping_bytes) {
        /* What fills the budget may be another thread's new chunk, which would serve this request too. */
        pause_unlocked();
        return 0;
    }
    if (error) return error;

    uintptr_t start = round_up((uintptr_t)home->map.base, TLSF_GRANULE);
    size_t usable = ((uintptr_t)home->map.base + size - start) / TLSF_GRANULE * TLSF_GRANULE;
    home->spans = tlsf_add_range(&pool.heap, start, usable, home);
    if (!home->spans) {
        region_retire(home);
        return ENOMEM;
    }
    enter_idle(home);
    return 0;
}
