/* Everything that the core does about forks.

   A child shares the memory of every block that was alive when it was forked. The parent watches each child, and
   defers freeing a block's span for as long as a child that inherited it is alive. */
#include "state.h"

typedef struct deferred_free {
    span *piece;
    uint64_t born, died;
    struct deferred_free *next;
} deferred_free;

/* Oldest first. */
static struct child {
    uint64_t forked;
    os_watch watch;
} *children;
static size_t child_count, child_capacity;
static bool is_watching_this_fork;
/* The time of the last fork that could not be watched. Its child counts as alive for good. */
static uint64_t unwatched_fork;

static bool is_inherited(uint64_t born, uint64_t died) {
    if (born < unwatched_fork) return true;
    for (size_t i = child_count; i-- && children[i].forked > born;)
        if (children[i].forked <= died) return true;
    return false;
}

static void free_uninherited(region *home) {
    for (deferred_free **link = &home->deferred, *entry; (entry = *link);) {
        if (is_inherited(entry->born, entry->died)) {
            link = &entry->next;
            continue;
        }
        *link = entry->next;
        tlsf_free(&pool.heap, entry->piece);
        free(entry);
    }
}

void forks_collect(void) {
    size_t kept = 0;
    for (size_t i = 0; i < child_count; i++) {
        if (os_watch_is_alive(&children[i].watch)) children[kept++] = children[i];
        else os_watch_close(&children[i].watch);
    }
    if (kept == child_count) return;
    child_count = kept;
    pool.last_fork = kept && children[kept - 1].forked > unwatched_fork ? children[kept - 1].forked : unwatched_fork;
    for (size_t i = 0; i < index_count(); i++) free_uninherited(index_at(i));
}

bool forks_child_may_use(const block *dying) {
    /* If any live child inherited the block, the youngest did. */
    if (child_count && !os_watch_is_alive(&children[child_count - 1].watch)) forks_collect();
    return dying->serial < pool.last_fork;
}

void forks_defer_free(const block *dying) {
    region *home = dying->home;
    deferred_free *entry = home->spans ? malloc(sizeof *entry) : NULL;
    if (!entry) {
        home->no_reuse = true;
        return;
    }
    *entry = (deferred_free){dying->piece, dying->serial, pool.clock, home->deferred};
    home->deferred = entry;
}

void forks_forget_region(region *home) {
    while (home->deferred) {
        deferred_free *entry = home->deferred;
        home->deferred = entry->next;
        free(entry);
    }
}

static bool watch_next_child(uint64_t forked) {
    struct child *grown = grown_array(children, child_count, &child_capacity, sizeof *children);
    if (!grown) return false;
    children = grown;
    if (os_watch_open(&children[child_count].watch)) return false;
    children[child_count++].forked = forked;
    return true;
}

/* A provider's own lock, if it were held at the fork, would stay locked in the child for ever. */
static void lock_between_provider_calls(void) {
    for (os_lock(); pool.fork_unsafe_calls; os_lock()) {
        os_unlock();
        os_nap();
    }
}

void pool_await_providers(void) {
    lock_between_provider_calls();
    os_unlock();
}

static void before_fork(void) {
    small_cache_before_fork();
    lock_between_provider_calls();
    is_watching_this_fork = false;
    if (!pool.counters.live_buffers) return;
    forks_collect();
    pool.last_fork = ++pool.clock;
    is_watching_this_fork = watch_next_child(pool.last_fork);
    if (!is_watching_this_fork) unwatched_fork = pool.last_fork;
}

static void after_fork_in_parent(void) {
    if (is_watching_this_fork) os_watch_in_parent(&children[child_count - 1].watch);
    os_unlock();
    small_cache_after_fork();
}

static void *begin_nothing(void) { return NULL; }
static void end_nothing(void *begun) {}

static void after_fork_in_child(void) {
    /* The interpreter has not yet repaired its GIL, and there is no other thread to let run. */
    pool_slow_work bracket = pool.slow_work;
    pool.slow_work = (pool_slow_work){begin_nothing, end_nothing};
    while (child_count) os_watch_close(&children[--child_count].watch);
    pool.last_fork = unwatched_fork = 0;
    pool.generation++;
    regions_stop_reusing_all();
    pool.counters = (pool_counters){.limit = pool.counters.limit};
    pool.mapping_bytes = pool.unmapping_bytes = 0;
    pool_unlock();
    small_cache_after_fork();
    small_cache_flush();
    pool.slow_work = bracket;
}

int forks_start(void) { return os_on_fork(before_fork, after_fork_in_parent, after_fork_in_child); }
