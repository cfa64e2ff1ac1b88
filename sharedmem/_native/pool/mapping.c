/* Calls to providers. They can take seconds, so they are made with the mutex unlocked. */
#include <errno.h>

#include "state.h"

static region *new_record(region_kind kind, const provider *source, const os_mapping *map) {
    region *home = malloc(sizeof *home);
    if (!home) return NULL;
    *home = (region){.map = *map, .kind = kind, .source = source, .vacant = LIST_EMPTY(home->vacant)};
    home->starts = calloc(index_entries(home), sizeof *home->starts);
    if (home->starts) return home;
    free(home);
    return NULL;
}

region *mapping_wrap(region_kind kind, const os_mapping *map) {
    region *home = new_record(kind, NULL, map);
    if (!home) os_unmap(map);
    return home;
}

/* Between these two, nothing may wait for the GIL: a thread that forks holds it. */
static void begin_call(const provider *source) {
    os_lock();
    pool.fork_unsafe_calls += source && source->is_bound_to_process;
    os_unlock();
}

static void end_call(const provider *source, size_t bytes_gone) {
    os_lock();
    pool.fork_unsafe_calls -= source && source->is_bound_to_process;
    pool.unmapping_bytes -= bytes_gone;
    os_unlock();
}

int mapping_create(const provider *source, region_kind kind, size_t size, region **out) {
    os_mapping map;
    pool.mapping_bytes += size;
    pool_unlock();
    void *begun = pool.slow_work.begin();
    begin_call(source);
    int error = source->allocate(source, size, &map);
    if (!error && !(*out = new_record(kind, source, &map))) {
        source->release(source, &map);
        error = ENOMEM;
    }
    end_call(source, 0);
    pool.slow_work.end(begun);
    os_lock();
    pool.mapping_bytes -= size;
    if (error) return error;
    (*out)->generation = pool.generation;
    pool.counters.reserved_bytes += size;
    pool.counters.regions++;
    return 0;
}

static void release(region *home) {
    const provider *source = home->source;
    bool is_ours = region_is_ours(home);
    begin_call(source);
    if (!source) os_unmap(&home->map);
    else if (is_ours || !source->is_bound_to_process) source->release(source, &home->map);
    end_call(source, is_ours ? home->map.size : 0);
    free(home->starts);
    free(home);
}

void mapping_unlock_and_release(void) {
    list *link = pool.to_unmap.newer;
    pool.to_unmap = (list)LIST_EMPTY(pool.to_unmap);
    os_unlock();
    void *begun = pool.slow_work.begin();
    while (link != &pool.to_unmap) {
        region *home = LIST_MEMBER(link, region, link);
        link = link->newer;
        release(home);
    }
    pool.slow_work.end(begun);
}
