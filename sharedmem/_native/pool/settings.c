/* The books themselves, and what changes them as a whole. */
#include "books.h"

pool_books books = {.idle = LIST_EMPTY(books.idle),
                    .retired = LIST_EMPTY(books.retired),
                    .leaving = LIST_EMPTY(books.leaving),
                    .cache_bound = CACHE_BYTES,
                    .generation = 1};

int pool_start(pool_slow_work bracket) {
    books.slow_work = bracket;
    return forks_start();
}

int pool_set_provider(const provider *source) {
    region *probe;
    os_lock();
    int error = mapping_create(source, REGION_SHAREABLE, os_page_size(), &probe);
    if (!error) {
        region_discard(probe);
        regions_drain_all();
        books.source = source;
    }
    books_unlock();
    return error;
}

const provider *pool_provider(void) {
    os_lock();
    const provider *source = books.source;
    os_unlock();
    return source;
}

void pool_set_limit(size_t limit, limit_kind kind) {
    os_lock();
    if (kind != LIMIT_READING) books.limit_is_fixed = kind == LIMIT_FIXED;
    if (kind != LIMIT_READING || !books.limit_is_fixed) books.counters.limit = limit;
    if (books.counters.reserved_bytes > books.counters.limit) regions_shrink_cache(0);
    books_unlock();
}

void pool_set_debug(bool enabled) {
    os_lock();
    books.debug = enabled;
    os_unlock();
}

void pool_change_cache_limit(ptrdiff_t change) {
    os_lock();
    books.cache_bound += (size_t)change;
    regions_shrink_cache(books.cache_bound);
    books_unlock();
}

void pool_trim(void) {
    os_lock();
    forks_collect();
    regions_shrink_cache(0);
    books_unlock();
}
