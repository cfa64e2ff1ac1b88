/* The pool's state, and the settings that change it as a whole. */
#include "state.h"

pool_state pool = {.idle = LIST_EMPTY(pool.idle),
                   .retired = LIST_EMPTY(pool.retired),
                   .to_unmap = LIST_EMPTY(pool.to_unmap),
                   .cache_limit = CACHE_BYTES,
                   .generation = 1};

int pool_start(pool_slow_work bracket) {
    pool.slow_work = bracket;
    return forks_start();
}

int pool_set_provider(const provider *source) {
    region *probe;
    os_lock();
    int error = mapping_create(source, REGION_SHAREABLE, os_page_size(), &probe);
    if (!error) {
        region_discard(probe);
        regions_stop_reusing_all();
        pool.source = source;
    }
    pool_unlock();
    return error;
}

const provider *pool_provider(void) {
    os_lock();
    const provider *source = pool.source;
    os_unlock();
    return source;
}

void pool_set_limit(size_t limit, limit_kind kind) {
    os_lock();
    if (kind != LIMIT_READING) pool.limit_is_fixed = kind == LIMIT_FIXED;
    if (kind != LIMIT_READING || !pool.limit_is_fixed) pool.counters.limit = limit;
    if (pool.counters.reserved_bytes > pool.counters.limit) regions_shrink_cache(0);
    pool_unlock();
}

void pool_set_debug(bool enabled) {
    os_lock();
    pool.debug = enabled;
    os_unlock();
}

void pool_change_cache_limit(ptrdiff_t change) {
    os_lock();
    pool.cache_limit += (size_t)change;
    regions_shrink_cache(pool.cache_limit);
    pool_unlock();
}

void pool_trim(void) {
    os_lock();
    forks_collect();
    adopted_keep_at_most(0);
    regions_shrink_cache(0);
    pool_unlock();
}
