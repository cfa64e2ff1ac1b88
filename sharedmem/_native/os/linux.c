#define _GNU_SOURCE
#include "os.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/dma-buf.h>
#include <linux/dma-heap.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define DMA_BUF_FILESYSTEM 0x444d4142

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void os_lock(void) { pthread_mutex_lock(&mutex); }
void os_unlock(void) { pthread_mutex_unlock(&mutex); }
void os_yield(void) { sched_yield(); }

size_t os_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static int close_and_fail(int fd, int error) {
    close(fd);
    return error;
}

/* Takes over the fd, also on failure. */
static int map_fd(int fd, size_t size, int protection, int flags, os_mapping *out) {
    void *base = mmap(NULL, size, protection, flags, fd, 0);
    if (base == MAP_FAILED) return close_and_fail(fd, errno);
    *out = (os_mapping){.base = base, .size = size, .fd = fd, .is_dma_buf = os_is_dma_buf(fd)};
    return 0;
}

int os_map_memfd(size_t size, os_mapping *out) {
    int fd = memfd_create("sharedmem", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) return errno;
    /* Backing the pages now turns a later SIGBUS into an error; the seals stop a peer's truncate. */
    int error;
    do error = posix_fallocate(fd, 0, (off_t)size);
    while (error == EINTR);
    if (error) return close_and_fail(fd, error);
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        return close_and_fail(fd, errno);
    return map_fd(fd, size, PROT_READ | PROT_WRITE, MAP_SHARED, out);
}

int os_map_dma_heap(const char *heap_path, size_t size, os_mapping *out) {
    int heap = open(heap_path, O_RDONLY | O_CLOEXEC);
    if (heap < 0) return errno;
    struct dma_heap_allocation_data request = {.len = size, .fd_flags = O_RDWR | O_CLOEXEC};
    if (TEMP_FAILURE_RETRY(ioctl(heap, DMA_HEAP_IOCTL_ALLOC, &request)) < 0)
        return close_and_fail(heap, errno);
    close(heap);
    return map_fd((int)request.fd, size, PROT_READ | PROT_WRITE, MAP_SHARED, out);
}

int os_map_host(size_t size, os_mapping *out) {
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return errno;
    *out = (os_mapping){.base = base, .size = size, .fd = -1};
    return 0;
}

int os_map_foreign(int foreign_fd, bool readonly, os_mapping *out) {
    int fd = fcntl(foreign_fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0) return errno;
    bool is_dma_buf = os_is_dma_buf(fd);
    int seals = is_dma_buf ? 0 : fcntl(fd, F_GET_SEALS);
    if (seals < 0) return close_and_fail(fd, ENOTSUP);
    struct stat status;
    if (fstat(fd, &status) < 0) return close_and_fail(fd, errno);
    if (status.st_size <= 0) return close_and_fail(fd, ENODATA);
    /* Shrinking a mapped file means SIGBUS. Only a memfd made with sealing allowed takes this. */
    if (!is_dma_buf) (void)fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);

    readonly = readonly || (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY ||
               (seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE));
    int protection = PROT_READ | PROT_WRITE, flags = MAP_SHARED;
    /* torch writes to read-only tensors. A private mapping takes such a write without a fault and
       without passing it on, and shows the owner's writes until then. A dma-buf has no such mapping. */
    if (readonly && is_dma_buf) protection = PROT_READ;
    if (readonly && !is_dma_buf) flags = MAP_PRIVATE | MAP_NORESERVE;
    int error = map_fd(fd, (size_t)status.st_size, protection, flags, out);
    if (!error) out->readonly = readonly;
    return error;
}

void os_unmap(const os_mapping *mapping) {
    munmap(mapping->base, mapping->size);
    if (mapping->fd >= 0) close(mapping->fd);
}

bool os_is_dma_buf(int fd) {
    struct statfs filesystem;
    return fstatfs(fd, &filesystem) == 0 && filesystem.f_type == DMA_BUF_FILESYSTEM;
}

bool os_is_out_of_fds(void) {
    int fd = open("/", O_PATH | O_CLOEXEC);
    if (fd < 0) return errno == EMFILE || errno == ENFILE;
    close(fd);
    return false;
}

int os_sync_dma_buf(int fd, bool start, bool write) {
    struct dma_buf_sync request = {.flags = (start ? DMA_BUF_SYNC_START : DMA_BUF_SYNC_END) |
                                            (write ? DMA_BUF_SYNC_RW : DMA_BUF_SYNC_READ)};
    while (ioctl(fd, DMA_BUF_IOCTL_SYNC, &request) < 0)
        if (errno != EINTR && errno != EAGAIN) return errno;
    return 0;
}

int os_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    return pthread_atfork(before, in_parent, in_child);
}

/* The watch is a pipe whose write ends only children hold: it hangs up when the last one exits or
   execs. If it cannot be set up, the children count as alive for good. */
static int watch_reader = -1, watch_writer = -1;
static bool watch_failed;

void os_watch_before_fork(void) {
    int ends[2];
    if (watch_reader >= 0) {
        char path[32];
        snprintf(path, sizeof path, "/proc/self/fd/%d", watch_reader);
        watch_writer = open(path, O_WRONLY | O_CLOEXEC | O_NONBLOCK);
    } else if (pipe2(ends, O_CLOEXEC) == 0) {
        watch_reader = ends[0];
        watch_writer = ends[1];
    }
    if (watch_writer < 0) watch_failed = true;
}

void os_watch_in_parent(void) {
    if (watch_writer >= 0) close(watch_writer);
    watch_writer = -1;
}

void os_watch_in_child(void) {
    if (watch_reader >= 0) close(watch_reader);
    watch_reader = watch_writer = -1;
    watch_failed = false;
}

bool os_watched_children_remain(void) {
    if (watch_failed) return true;
    if (watch_reader < 0) return false;
    struct pollfd watch = {.fd = watch_reader};
    if (poll(&watch, 1, 0) <= 0 || !(watch.revents & POLLHUP)) return true;
    close(watch_reader);
    watch_reader = -1;
    return false;
}
