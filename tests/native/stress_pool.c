/* Eight threads allocate, look up, hand over and free blocks at once. Built under each sanitizer. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "pool/pool.h"

#define REQUIRE(condition) \
    do \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
            exit(1); \
        } \
    while (0)

enum { THREADS = 8, STEPS = 6000, SHELVES = 64, LIMIT = 1 << 30 };

/* Blocks wait here, so that one thread frees what another allocated. */
static _Atomic(block *) shelves[SHELVES];
static _Atomic(pinned_range *) pins[SHELVES];
static _Atomic(char *) recent_address;

static unsigned next(unsigned *state) { return (*state = *state * 1103515245u + 12345u) >> 8; }

static void check_and_release(block *held) {
    if (!held) return;
    REQUIRE(held->address[0] == (char)held->serial && held->address[held->nbytes - 1] == (char)held->serial);
    pinned_range *pinned = held->serial % 5 ? NULL : pool_pin(held);
    size_t shelf = held->serial % SHELVES;
    pool_release(held);
    if (pinned && (pinned = atomic_exchange(&pins[shelf], pinned))) pool_unpin(pinned);
}

static void use_a_temporary(size_t nbytes, char mark) {
    block *small = small_cache_allocate(nbytes);
    if (!small) return;
    char *address = memset(small->address, mark, nbytes);
    os_yield();
    REQUIRE(address[nbytes - 1] == mark);
    REQUIRE(small_cache_keep(address) || pool_free_address(address, HELD_BY_LIBRARY));
}

static void *work(void *seed) {
    unsigned state = (unsigned)(uintptr_t)seed;
    for (int step = 0; step < STEPS; step++) {
        pool_request request = {.nbytes = 1 + next(&state) % (step % 500 ? 20000 : 6000000),
                                .alignment = (size_t)1 << next(&state) % 14,
                                .shareable = step % 97 == 0,
                                .zeroed = step % 3 == 0,
                                .holder = HELD_BY_CALLER};
        /* Sizes that recur find vacant pinned ranges. */
        if (step % 2)
            request = (pool_request){
                .nbytes = 300 << (step % 101 ? step % 3 * 4 : 14), .alignment = 1, .holder = HELD_BY_CALLER};
        block *fresh;
        REQUIRE(pool_allocate(&request, true, &fresh) == 0);
        REQUIRE((uintptr_t)fresh->address % request.alignment == 0);
        REQUIRE(!request.zeroed || !fresh->address[request.nbytes - 1]);
        fresh->address[0] = fresh->address[request.nbytes - 1] = (char)fresh->serial;
        REQUIRE(pool_block_at(fresh->address + request.nbytes / 2) == fresh);
        REQUIRE(pool_free_address(fresh->address, HELD_BY_CALLER));

        /* This address may be dying on another thread right now. */
        block *racing = pool_block_at(atomic_exchange(&recent_address, fresh->address));
        if (racing) pool_release(racing);
        check_and_release(atomic_exchange(&shelves[next(&state) % SHELVES], fresh));
        use_a_temporary(1 + next(&state) % SMALL_CACHE_BYTES, (char)(uintptr_t)seed);
        if (step % 400 == 0) {
            small_cache_flush();
            pool_set_debug(step % 800 == 0);
            pool_trim();
            REQUIRE(pool_is_valid());
        }
    }
    return NULL;
}

static void *begin_slow_work(void) { return pins; }
/* The mutex must be open here. */
static void end_slow_work(void *begun) { REQUIRE(pool_read_counters().reserved_bytes <= LIMIT); }

int main(void) {
    REQUIRE(pool_start((pool_slow_work){begin_slow_work, end_slow_work}) == 0 &&
            pool_set_provider(provider_of_system("memfd")) == 0);
    pool_set_limit(LIMIT, LIMIT_FIXED);
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) REQUIRE(pthread_create(&threads[i], NULL, work, (void *)(i + 1)) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < SHELVES; i++) check_and_release(shelves[i]);
    for (int i = 0; i < SHELVES; i++)
        if (pins[i]) pool_unpin(pins[i]);
    small_cache_flush();
    pool_trim();
    pool_counters left = pool_read_counters();
    printf("%zu buffers, %zu regions, %zu bytes\n", left.live_buffers, left.regions, left.reserved_bytes);
    return 0;
}
