/* Calls to providers. They can take seconds, so they are made with the mutex open. */
#include <errno.h>

#include "books.h"
#include "index.h"

static region *new_record(region_kind kind, const provider *source, const os_mapping *map) {
    region *home = malloc(sizeof *home);
    if (!home) return NULL;
    *home = (region){.map = *map, .kind = kind, .source = source, .parked = LIST_EMPTY(home->parked)};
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
    books.calls_that_bar_forks += source && source->is_bound_to_process;
    os_unlock();
}

static void end_call(const provider *source, size_t bytes_gone) {
    os_lock();
    books.calls_that_bar_forks -= source && source->is_bound_to_process;
    books.leaving_bytes -= bytes_gone;
    os_unlock();
}

int mapping_create(const provider *source, region_kind kind, size_t size, region **out) {
    os_mapping map;
    books.arriving_bytes += size;
    books_unlock();
    void *begun = books.slow_work.begin();
    begin_call(source);
    int error = source->allocate(source, size, &map);
    if (!error && !(*out = new_record(kind, source, &map))) {
        source->release(source, &map);
        error = ENOMEM;
    }
    end_call(source, 0);
    books.slow_work.end(begun);
    os_lock();
    books.arriving_bytes -= size;
    if (error) return error;
    (*out)->generation = books.generation;
    books.counters.reserved_bytes += size;
    books.counters.regions++;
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
    list *link = books.leaving.newer;
    books.leaving = (list)LIST_EMPTY(books.leaving);
    os_unlock();
    void *begun = books.slow_work.begin();
    while (link != &books.leaving) {
        region *home = LIST_MEMBER(link, region, link);
        link = link->newer;
        release(home);
    }
    books.slow_work.end(begun);
}
