/* Everything that the core does about forks.

   A child shares the memory of every block that was alive when it was forked. The parent watches each child, and
   holds a freed block's span back for as long as a child that inherited it is alive. */
#include "books.h"
#include "index.h"
#include "small_cache.h"

typedef struct held_span {
    span *piece;
    uint64_t born, died;
    struct held_span *next;
} held_span;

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
    for (held_span **link = &home->held_back, *held; (held = *link);) {
        if (is_inherited(held->born, held->died)) {
            link = &held->next;
            continue;
        }
        *link = held->next;
        tlsf_free(&books.heap, held->piece);
        free(held);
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
    books.last_fork = kept && children[kept - 1].forked > unwatched_fork ? children[kept - 1].forked : unwatched_fork;
    for (size_t i = 0; i < index_count(); i++) free_uninherited(index_at(i));
}

bool forks_child_may_use(const block *dying) {
    /* If any live child inherited the block, the youngest did. */
    if (child_count && !os_watch_is_alive(&children[child_count - 1].watch)) forks_collect();
    return dying->serial < books.last_fork;
}

void forks_hold_back(const block *dying) {
    region *home = dying->home;
    held_span *held = home->spans ? malloc(sizeof *held) : NULL;
    if (!held) {
        home->draining = true;
        return;
    }
    *held = (held_span){dying->piece, dying->serial, books.clock, home->held_back};
    home->held_back = held;
}

void forks_forget_region(region *home) {
    while (home->held_back) {
        held_span *held = home->held_back;
        home->held_back = held->next;
        free(held);
    }
}

static bool watch_next_child(uint64_t forked) {
    if (child_count == child_capacity) {
        struct child *grown = realloc(children, (2 * child_capacity + 8) * sizeof *children);
        if (!grown) return false;
        children = grown;
        child_capacity = 2 * child_capacity + 8;
    }
    if (os_watch_open(&children[child_count].watch)) return false;
    children[child_count++].forked = forked;
    return true;
}

/* A provider's own lock, if it were held at the fork, would stay locked in the child for ever. */
static void lock_between_provider_calls(void) {
    for (os_lock(); books.calls_that_bar_forks; os_lock()) {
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
    if (!books.counters.live_buffers) return;
    forks_collect();
    books.last_fork = ++books.clock;
    is_watching_this_fork = watch_next_child(books.last_fork);
    if (!is_watching_this_fork) unwatched_fork = books.last_fork;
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
    pool_slow_work bracket = books.slow_work;
    books.slow_work = (pool_slow_work){begin_nothing, end_nothing};
    while (child_count) os_watch_close(&children[--child_count].watch);
    books.last_fork = unwatched_fork = 0;
    books.generation++;
    regions_drain_all();
    books.counters = (pool_counters){.limit = books.counters.limit};
    books.arriving_bytes = books.leaving_bytes = 0;
    books_unlock();
    small_cache_after_fork();
    small_cache_flush();
    books.slow_work = bracket;
}

int forks_start(void) { return os_on_fork(before_fork, after_fork_in_parent, after_fork_in_child); }
