/* The life of regions: the budget, growth, the idle cache and retirement. */
#include <errno.h>

#include "books.h"
#include "index.h"

#define SMALLEST_CHUNK ((size_t)2 << 20)
#define LARGEST_CHUNK ((size_t)32 << 20)
/* A registered region that sat idle while so many other places were lost is no longer worth sparing. */
#define STALE_AFTER 128

#define FOR_EACH_IDLE(idle) \
    for (region *idle = LIST_MEMBER(books.idle.older, region, link); &idle->link != &books.idle; \
         idle = LIST_MEMBER(idle->link.older, region, link))

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static void enter_idle(region *home) {
    list_push(&books.idle, &home->link);
    home->idle_since = books.places_lost;
    books.counters.cached_bytes += home->map.size;
}

void region_leave_idle(region *home) {
    list_remove(&home->link);
    books.counters.cached_bytes -= home->map.size;
}

void region_discard(region *home) {
    if (home->retired) list_remove(&home->link);
    if (region_is_ours(home)) {
        books.counters.reserved_bytes -= home->map.size;
        books.counters.regions--;
        books.leaving_bytes += home->map.size;
    }
    list_push(&books.leaving, &home->link);
}

static void drain(region *home) {
    places_give_up_in(home);
    forks_forget_region(home);
    tlsf_remove_range(&books.heap, home->spans);
    home->spans = NULL;
    home->draining = true;
}

static void retire(region *home) {
    drain(home);
    if (home->kind != REGION_HOST) index_remove(home);
    if (!home->pins) {
        region_discard(home);
        return;
    }
    home->retired = true;
    list_push(&books.retired, &home->link);
    pool_has_news = true;
}

static void retire_idle(region *home) {
    region_leave_idle(home);
    retire(home);
}

/* The oldest goes first. A registered region costs more to make again, so for room the others go before it. */
static void retire_one_idle(bool spare_pinned) {
    region *oldest = LIST_MEMBER(books.idle.newer, region, link);
    if (spare_pinned && oldest->pins) FOR_EACH_IDLE(idle) if (!idle->pins) oldest = idle;
    retire_idle(oldest);
}

void regions_shrink_cache(size_t bytes) {
    while (books.counters.cached_bytes > bytes) retire_one_idle(false);
}

void regions_drain_all(void) {
    regions_shrink_cache(0);
    for (size_t i = 0; i < index_count(); i++) drain(index_at(i));
}

void region_emptied(region *home) {
    /* A peer may still map a shareable region, so it is never reused. */
    bool reusable = home->kind == REGION_CHUNK || home->kind == REGION_LARGE;
    if (!reusable || home->draining || home->held_back || home->map.size > books.cache_bound) {
        retire(home);
        return;
    }
    enter_idle(home);
    regions_shrink_cache(books.cache_bound);
}

static bool has_room(const os_mapping *map, size_t size, size_t alignment) {
    return (-(uintptr_t)map->base & (alignment - 1)) + size <= map->size;
}

region *region_find_idle(size_t size, size_t alignment, bool even_if_parked) {
    region *best = NULL;
    FOR_EACH_IDLE(idle) {
        if (idle->kind != REGION_LARGE || !has_room(&idle->map, size, alignment)) continue;
        if (idle->map.size > size + size / 8 + alignment) continue;
        if (!even_if_parked && !list_is_empty(&idle->parked)) continue;
        if (!best || idle->map.size < best->map.size) best = idle;
    }
    return best;
}

static size_t pinned_idle_bytes(void) {
    size_t bytes = 0;
    FOR_EACH_IDLE(idle) if (idle->pins && books.places_lost - idle->idle_since < STALE_AFTER) bytes += idle->map.size;
    return bytes;
}

/* The search only takes a span from a higher size class, and the base may be unaligned. */
static size_t least_chunk_for(size_t needed) {
    return round_up(needed + needed / 16 + 2 * TLSF_GRANULE, os_page_size());
}

static size_t usual_chunk_for(size_t needed) {
    return smaller(round_up(books.counters.in_use_bytes / 4 + least_chunk_for(needed), SMALLEST_CHUNK), LARGEST_CHUNK);
}

bool regions_are_crowded(region_kind kind, size_t needed) {
    size_t pinned = pinned_idle_bytes(), busy = books.counters.reserved_bytes - books.counters.cached_bytes;
    size_t wanted = pinned + (kind == REGION_CHUNK ? usual_chunk_for(needed) : needed);
    return pinned && (wanted > books.cache_bound || busy + wanted > books.counters.limit);
}

static void make_room(size_t size) {
    const pool_counters *counters = &books.counters;
    /* The cache may fill the gap below the high-water mark, but only registered regions may raise the mark by much. */
    size_t mark = larger(counters->in_use_bytes + size, counters->peak_bytes);
    size_t ceiling = smaller(larger(mark + mark / 8, CACHE_BYTES) + pinned_idle_bytes(), counters->limit);
    while (counters->cached_bytes && counters->reserved_bytes + books.arriving_bytes + size > ceiling)
        retire_one_idle(true);
}

static void pause_unlocked(void) {
    books_unlock();
    void *begun = books.slow_work.begin();
    os_nap();
    books.slow_work.end(begun);
    os_lock();
}

/* A dma-buf heap answers too large a request with SIGKILL, so the budget comes first. The one wait for another
   thread is here: where the request would be refused, but for memory that is on its way out. */
static bool fits_the_budget(size_t size) {
    for (;;) {
        make_room(size);
        if (!list_is_empty(&books.leaving)) {
            books_unlock();
            os_lock();
            continue;
        }
        size_t staying = books.counters.reserved_bytes + books.arriving_bytes + size;
        if (staying > books.counters.limit) return false;
        if (staying + books.leaving_bytes <= books.counters.limit) return true;
        pause_unlocked();
    }
}

static int reserve(region_kind kind, size_t size, region **out) {
    for (bool is_retry = false;;) {
        if (!books.source) return ENODEV;
        if (!fits_the_budget(size)) return POOL_OVER_BUDGET;
        int error = mapping_create(books.source, kind, size, out);
        if (error && (is_retry || error == EOVERFLOW || !books.counters.cached_bytes)) return error;
        if (error) {
            regions_shrink_cache(0);
            is_retry = true;
            continue;
        }
        /* The provider may have been changed meanwhile. */
        bool is_current = (*out)->source == books.source;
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
    retire(*out);
    return reserve(kind, round_up(size + alignment, page), out);
}

int region_add_chunk(size_t needed) {
    size_t least = least_chunk_for(needed), size = usual_chunk_for(needed);
    region *home;
    int error;
    while ((error = reserve(REGION_CHUNK, size, &home)) && error != EMFILE && size > least)
        size = larger(round_up(size / 2, os_page_size()), least);
    if (error == POOL_OVER_BUDGET && books.arriving_bytes) {
        /* What fills the budget may be another thread's new chunk, which would serve this request too. */
        pause_unlocked();
        return 0;
    }
    if (error) return error;

    uintptr_t start = round_up((uintptr_t)home->map.base, TLSF_GRANULE);
    size_t usable = ((uintptr_t)home->map.base + size - start) / TLSF_GRANULE * TLSF_GRANULE;
    home->spans = tlsf_add_range(&books.heap, start, usable, home);
    if (!home->spans) {
        retire(home);
        return ENOMEM;
    }
    enter_idle(home);
    return 0;
}
