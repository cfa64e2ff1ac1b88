/* A libcdsprpc that misbehaves as FAULT says: null, minus_one, no_fd, unaligned or quota.
   While `is_stalling` is set, calls for 8 MiB or more do not return.
   Built with -DWITHOUT_ALLOC2 or -DWITHOUT_TO_FD, it lacks that symbol. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST = 256, QUOTA = 1 << 20, SKEW = 24 };

static struct {
    char *given;
    size_t size;
    int fd;
} live[MOST];
long calls, live_count, live_bytes, strange_frees;

_Atomic long is_stalling, stalled;

static void stall(size_t size) {
    if (size < 8 << 20 || !is_stalling) return;
    stalled++;
    while (is_stalling) usleep(1000);
    stalled--;
}

static int fault_is(const char *name) { return getenv("FAULT") && !strcmp(getenv("FAULT"), name); }
static size_t skew(void) { return fault_is("unaligned") || fault_is("quota") ? SKEW : 0; }

static int position_of(const void *given) {
    for (int i = 0; i < MOST; i++)
        if (live[i].given == given) return i;
    return -1;
}

static void *allocate(size_t size) {
    stall(size);
    calls++;
    if (fault_is("minus_one")) return (void *)-1;
    if (fault_is("null") || (fault_is("quota") && live_bytes + size > QUOTA)) return NULL;
    int i = position_of(NULL), fd = memfd_create("faulty", 0);
    if (ftruncate(fd, (off_t)(size + skew()))) return NULL;
    char *base = mmap(NULL, size + skew(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    live[i].given = memset(base + skew(), 0x55, size);
    live[i].size = size;
    live[i].fd = fd;
    live_count++;
    live_bytes += (long)size;
    return live[i].given;
}

void *rpcmem_alloc(int heap, unsigned flags, int size) { return allocate((size_t)size); }

#ifndef WITHOUT_ALLOC2
void *rpcmem_alloc2(int heap, unsigned flags, size_t size) { return allocate(size); }
#endif

#ifndef WITHOUT_TO_FD
int rpcmem_to_fd(void *given) { return fault_is("no_fd") ? -1 : live[position_of(given)].fd; }
#endif

void rpcmem_free(void *given) {
    int i = position_of(given);
    if (i < 0) {
        strange_frees++;
        return;
    }
    stall(live[i].size);
    munmap(live[i].given - skew(), live[i].size + skew());
    close(live[i].fd);
    live[i].given = NULL;
    live_count--;
    live_bytes -= (long)live[i].size;
}

void rpcmem_init(void) { abort(); }
void rpcmem_deinit(void) { abort(); }
