#include "regions.h"

#include <errno.h>

#include "index.h"

#define MIB ((size_t)1 << 20)
#define SMALLEST_CHUNK (2 * MIB)
#define LARGEST_CHUNK (32 * MIB)
/* Bounds the idle regions, and with that the walk over them. */
#define CACHE_BYTES (192 * MIB)

pool_books books = {.generation = 1};
static region *newest_idle, *oldest_idle;

static void enter_idle(region *home) {
    home->newer_idle = NULL;
    home->older_idle = newest_idle;
    *(newest_idle ? &newest_idle->newer_idle : &oldest_idle) = home;
    newest_idle = home;
    books.counters.cached_bytes += home->map.size;
}

void region_leave_idle(region *home) {
    *(home->newer_idle ? &home->newer_idle->older_idle : &newest_idle) = home->older_idle;
    *(home->older_idle ? &home->older_idle->newer_idle : &oldest_idle) = home->newer_idle;
    books.counters.cached_bytes -= home->map.size;
}

void region_destroy(region *home) {
    if (home->retired) {
        *(home->newer_idle ? &home->newer_idle->older_idle : &books.retired) = home->older_idle;
        if (home->older_idle) home->older_idle->newer_idle = home->newer_idle;
    }
    if (region_is_ours(home)) {
        books.counters.reserved_bytes -= home->map.size;
        books.counters.regions--;
    }
    /* rpcmem_free in a forked child would unmap the buffer from the parent's DSP session. */
    if (region_is_ours(home) || home->source.kind != PROVIDER_RPCMEM)
        provider_release(&home->source, &home->map);
    free(home->starts);
    free(home);
}

void region_drain(region *home) {
    tlsf_remove_range(&books.heap, home->spans);
    home->spans = home->held_back = NULL;
    home->draining = true;
}

static void retire(region *home) {
    region_drain(home);
    if (home->kind != REGION_HOST) index_remove(home);
    if (!home->pins) {
        region_destroy(home);
        return;
    }
    home->retired = true;
    home->newer_idle = NULL;
    home->older_idle = books.retired;
    if (books.retired) books.retired->newer_idle = home;
    books.retired = home;
    pool_wants_attention = true;
}

static void retire_oldest_idle(void) {
    region *oldest = oldest_idle;
    region_leave_idle(oldest);
    retire(oldest);
}

void regions_shrink_cache(size_t bytes) {
    while (books.counters.cached_bytes > bytes) retire_oldest_idle();
}

void region_emptied(region *home) {
    /* A peer may still map a shareable region, so it is never reused. */
    bool reusable = home->kind == REGION_CHUNK || home->kind == REGION_LARGE;
    if (!reusable || home->draining || home->held_back || home->map.size > CACHE_BYTES) {
        retire(home);
        return;
    }
    enter_idle(home);
    regions_shrink_cache(CACHE_BYTES);
}

static bool has_room(const os_mapping *map, size_t size, size_t alignment) {
    return (-(uintptr_t)map->base & (alignment - 1)) + size <= map->size;
}

region *region_find_idle(size_t size, size_t alignment) {
    region *best = NULL;
    for (region *idle = newest_idle; idle; idle = idle->older_idle) {
        if (idle->kind != REGION_LARGE || !has_room(&idle->map, size, alignment)) continue;
        if (idle->map.size > size + size / 8 + alignment) continue;
        if (!best || idle->map.size < best->map.size) best = idle;
    }
    return best;
}

static int enrol(region_kind kind, const provider *source, const os_mapping *map, region **out) {
    region *home = malloc(sizeof *home);
    if (home) {
        *home = (region){.map = *map, .kind = kind, .source = *source};
        home->starts = calloc(index_entries(home), sizeof *home->starts);
        if (home->starts && (kind == REGION_HOST || index_add(home))) {
            *out = home;
            return 0;
        }
        free(home->starts);
    }
    free(home);
    provider_release(source, map);
    return ENOMEM;
}

int region_wrap(region_kind kind, const os_mapping *map, region **out) {
    return enrol(kind, &(provider){.kind = PROVIDER_NONE}, map, out);
}

static int reserve(region_kind kind, size_t size, region **out) {
    pool_counters *counters = &books.counters;
    /* The cache may fill the gap below the high-water mark, but should not raise the mark by much. */
    size_t expected = counters->in_use_bytes + size;
    size_t mark = expected > counters->peak_bytes ? expected : counters->peak_bytes;
    size_t ceiling = mark + mark / 8 > CACHE_BYTES ? mark + mark / 8 : CACHE_BYTES;
    if (ceiling > counters->limit) ceiling = counters->limit;
    while (oldest_idle && counters->reserved_bytes + size > ceiling) retire_oldest_idle();
    /* A dma-buf heap answers too large a request with SIGKILL, so the budget comes first. */
    if (counters->reserved_bytes + size > counters->limit) return POOL_OVER_BUDGET;

    os_mapping map;
    int error = provider_allocate(&books.source, size, &map);
    if (error && error != EOVERFLOW && oldest_idle) {
        regions_shrink_cache(0);
        error = provider_allocate(&books.source, size, &map);
    }
    if (!error) error = enrol(kind, &books.source, &map, out);
    if (error) return error;
    (*out)->generation = books.generation;
    counters->reserved_bytes += size;
    counters->regions++;
    return 0;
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
    /* The search only takes a span from a higher size class, and the base may be unaligned. */
    size_t least = round_up(needed + needed / 16 + 2 * TLSF_GRANULE, os_page_size());
    size_t size = round_up(books.counters.in_use_bytes / 4 + least, SMALLEST_CHUNK);
    if (size > LARGEST_CHUNK) size = LARGEST_CHUNK;

    region *home;
    int error;
    while ((error = reserve(REGION_CHUNK, size, &home)) && error != EMFILE && size > least) {
        size = round_up(size / 2, os_page_size());
        if (size < least) size = least;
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
