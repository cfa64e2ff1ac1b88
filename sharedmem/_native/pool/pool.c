#include "pool.h"

#include <errno.h>
#include <string.h>

#include "guards.h"
#include "index.h"
#include "regions.h"

/* From this size on, a buffer gets a region of its own. */
#define LARGE_BYTES ((size_t)4 << 20)

atomic_bool pool_wants_attention;

static spares block_records;
static bool debug;
static uint64_t last_serial;
/* Blocks up to this serial were alive at a fork whose children may still be running. */
static uint64_t last_forked_serial;

/* ---- Forks ---- */

static bool children_remain(void) {
    if (!last_forked_serial) return false;
    if (os_watched_children_remain()) return true;
    last_forked_serial = 0;
    for (size_t i = 0; i < index_count(); i++) {
        region *home = index_at(i);
        while (home->held_back) {
            span *piece = home->held_back;
            home->held_back = piece->next;
            tlsf_free(&books.heap, piece);
        }
    }
    return false;
}

static void drain_every_region(void) {
    regions_shrink_cache(0);
    for (size_t i = 0; i < index_count(); i++) region_drain(index_at(i));
}

static void before_fork(void) {
    os_lock();
    if (!books.counters.live_buffers) return;
    (void)children_remain();
    os_watch_before_fork();
    last_forked_serial = last_serial;
}

static void after_fork_in_parent(void) {
    os_watch_in_parent();
    os_unlock();
}

static void after_fork_in_child(void) {
    os_watch_in_child();
    last_forked_serial = 0;
    books.generation++;
    drain_every_region();
    books.counters = (pool_counters){.limit = books.counters.limit};
    os_unlock();
}

/* ---- Settings ---- */

int pool_start(void) { return os_on_fork(before_fork, after_fork_in_parent, after_fork_in_child); }

int pool_set_provider(const provider *source) {
    os_lock();
    os_mapping probe;
    int error = provider_allocate(source, os_page_size(), &probe);
    if (!error) {
        provider_release(source, &probe);
        drain_every_region();
        books.source = *source;
    }
    os_unlock();
    return error;
}

void pool_set_limit(size_t limit) {
    os_lock();
    books.counters.limit = limit;
    if (books.counters.reserved_bytes > limit) regions_shrink_cache(0);
    os_unlock();
}

void pool_set_debug(bool enabled) {
    os_lock();
    debug = enabled;
    os_unlock();
}

/* ---- Allocation ---- */

static void place(block *fresh, region *home, char *address) {
    atomic_init(&fresh->references, 1);
    fresh->home = home;
    fresh->address = address;
    fresh->serial = ++last_serial;
    *index_entry(home, address) = fresh;
    home->blocks++;
}

static int place_in_chunk(block *fresh, size_t alignment, bool may_grow) {
    span *piece = tlsf_allocate(&books.heap, fresh->footprint, alignment);
    if (!piece) {
        if (!may_grow) return POOL_MUST_GROW;
        (void)children_remain();
        piece = tlsf_allocate(&books.heap, fresh->footprint, alignment);
    }
    if (!piece) {
        int error = region_add_chunk(fresh->footprint + alignment - TLSF_GRANULE);
        if (error) return error;
        piece = tlsf_allocate(&books.heap, fresh->footprint, alignment);
        if (!piece) return ENOMEM;
    }
    region *home = piece->owner;
    if (!home->blocks) region_leave_idle(home);
    fresh->piece = piece;
    place(fresh, home, (char *)piece->start + fresh->guard_before);
    return 0;
}

static int place_alone(block *fresh, region_kind kind, size_t alignment, bool may_grow, bool *is_zero) {
    region *home = kind == REGION_LARGE ? region_find_idle(fresh->footprint, alignment) : NULL;
    if (home) {
        region_leave_idle(home);
    } else {
        if (!may_grow) return POOL_MUST_GROW;
        int error = region_add_single(kind, fresh->footprint, alignment, &home);
        if (error) return error;
        /* libcdsprpc does not promise zeroed memory. */
        *is_zero = home->source.kind != PROVIDER_RPCMEM;
    }
    place(fresh, home, (char *)round_up((uintptr_t)home->map.base, alignment) + fresh->guard_before);
    return 0;
}

static int allocate(const pool_request *request, bool may_grow, block *fresh, bool *is_zero) {
    size_t alignment = request->alignment > TLSF_GRANULE ? request->alignment : TLSF_GRANULE;
    /* This also keeps the sums below from overflowing. */
    if (request->nbytes > books.counters.limit) return may_grow ? POOL_OVER_BUDGET : POOL_MUST_GROW;
    *fresh = (block){.nbytes = request->nbytes,
                     .footprint = round_up(request->nbytes + !request->nbytes, TLSF_GRANULE),
                     .holder = request->holder,
                     .guarded = debug};
    if (debug) {
        fresh->guard_before = request->shareable ? 0 : alignment;
        fresh->footprint += fresh->guard_before + GUARD_BYTES;
    }

    int error;
    if (request->shareable) error = place_alone(fresh, REGION_SHAREABLE, alignment, may_grow, is_zero);
    else if (fresh->footprint + alignment > LARGE_BYTES)
        error = place_alone(fresh, REGION_LARGE, alignment, may_grow, is_zero);
    else error = place_in_chunk(fresh, alignment, may_grow);
    if (error) return error;

    if (fresh->guarded) guards_write(fresh);
    pool_counters *counters = &books.counters;
    counters->live_buffers++;
    counters->in_use_bytes += fresh->footprint;
    if (counters->in_use_bytes > counters->peak_bytes) counters->peak_bytes = counters->in_use_bytes;
    return 0;
}

int pool_allocate(const pool_request *request, bool may_grow, block **out) {
    bool is_zero = false;
    os_lock();
    block *fresh = spares_take(&block_records, sizeof *fresh);
    int error = fresh ? allocate(request, may_grow, fresh, &is_zero) : ENOMEM;
    if (error && fresh) spares_give(&block_records, fresh);
    os_unlock();
    if (error) return error;
    if (request->zeroed && !is_zero) memset(fresh->address, 0, request->nbytes);
    *out = fresh;
    return 0;
}

static int wrap_mapping(region_kind kind, const os_mapping *map, size_t nbytes, block **out) {
    region *home;
    os_lock();
    int error = region_wrap(kind, map, &home);
    if (!error && !(*out = spares_take(&block_records, sizeof **out))) {
        region_emptied(home);
        error = ENOMEM;
    }
    if (!error) {
        **out = (block){.nbytes = nbytes, .footprint = map->size};
        place(*out, home, map->base);
    }
    os_unlock();
    return error;
}

int pool_allocate_host(size_t nbytes, block **out) {
    os_mapping map;
    int error = os_map_host(round_up(nbytes + !nbytes, os_page_size()), &map);
    return error ? error : wrap_mapping(REGION_HOST, &map, nbytes, out);
}

int pool_adopt(int fd, bool readonly, block **out) {
    os_mapping map;
    int error = os_map_foreign(fd, readonly, &map);
    return error ? error : wrap_mapping(REGION_ADOPTED, &map, map.size, out);
}

/* ---- Release ---- */

static void free_block(block *dying) {
    region *home = dying->home;
    bool is_ours = region_is_ours(home);
    bool child_may_use = is_ours && dying->serial <= last_forked_serial && children_remain();
    if (is_ours) {
        books.counters.live_buffers--;
        books.counters.in_use_bytes -= dying->footprint;
    }
    if (is_ours && dying->guarded) {
        if (guards_check(dying)) pool_wants_attention = true;
        if (!child_may_use && home->kind != REGION_SHAREABLE) guards_poison(dying);
    }

    *index_entry(home, dying->address) = NULL;
    if (!home->spans) {
        home->draining |= child_may_use;
    } else if (child_may_use) {
        dying->piece->next = home->held_back;
        home->held_back = dying->piece;
    } else {
        tlsf_free(&books.heap, dying->piece);
    }
    spares_give(&block_records, dying);
    if (!--home->blocks) region_emptied(home);
}

void pool_release(block *held) {
    if (atomic_fetch_sub(&held->references, 1) != 1) return;
    os_lock();
    free_block(held);
    os_unlock();
}

bool pool_free_address(const void *address, block_holder holder) {
    os_lock();
    block *found = index_block_of(address);
    bool is_held = found && found->address == address && found->holder == holder;
    if (is_held) {
        found->holder = FREED_BY_ADDRESS;
        if (atomic_fetch_sub(&found->references, 1) == 1) free_block(found);
    }
    os_unlock();
    return is_held;
}

void pool_trim(void) {
    os_lock();
    (void)children_remain();
    regions_shrink_cache(0);
    os_unlock();
}

void pool_pin(region *home) {
    os_lock();
    home->pins++;
    os_unlock();
}

void pool_unpin(region *home) {
    os_lock();
    if (!--home->pins && home->retired) region_destroy(home);
    os_unlock();
}

/* ---- Questions ---- */

size_t pool_retired_regions(char **bases, size_t capacity) {
    size_t count = 0;
    os_lock();
    for (region *home = books.retired; home; home = home->older_idle, count++)
        if (count < capacity) bases[count] = home->map.base;
    os_unlock();
    return count;
}

block *pool_block_at(const void *address) {
    os_lock();
    block *found = index_block_of(address);
    /* A block at zero references is waiting for the mutex to be freed, and must not come back. */
    size_t references = found ? atomic_load(&found->references) : 0;
    while (references && !atomic_compare_exchange_weak(&found->references, &references, references + 1)) {}
    os_unlock();
    return references ? found : NULL;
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
    pool_counters counters = books.counters;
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
        sums->broken |= !tlsf_range_is_valid(&books.heap, home->spans);
        sums->previous_end = home->map.base;
        if (!home->blocks) sums->recount.cached_bytes += home->map.size;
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
    pool_counters counters = books.counters;
    os_unlock();
    return !sums.broken && sums.recount.live_buffers == counters.live_buffers &&
           sums.recount.in_use_bytes == counters.in_use_bytes &&
           sums.recount.cached_bytes == counters.cached_bytes;
}
