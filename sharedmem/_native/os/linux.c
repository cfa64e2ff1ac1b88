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
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#define DMA_BUF_FILESYSTEM 0x444d4142
#define UNMAP_STEP ((size_t)4 << 20)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void os_lock(void) { pthread_mutex_lock(&mutex); }
void os_unlock(void) { pthread_mutex_unlock(&mutex); }
void os_yield(void) { sched_yield(); }

void os_sleep(int64_t nanoseconds) {
    nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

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
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) return close_and_fail(fd, errno);
    return map_fd(fd, size, PROT_READ | PROT_WRITE, MAP_SHARED, out);
}

int os_map_dma_heap(const char *heap_path, size_t size, os_mapping *out) {
    int heap = open(heap_path, O_RDONLY | O_CLOEXEC);
    if (heap < 0) return errno;
    struct dma_heap_allocation_data request = {.len = size, .fd_flags = O_RDWR | O_CLOEXEC};
    if (TEMP_FAILURE_RETRY(ioctl(heap, DMA_HEAP_IOCTL_ALLOC, &request)) < 0) return close_and_fail(heap, errno);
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

    readonly =
        readonly || (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY || (seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE));
    int protection = PROT_READ | PROT_WRITE, flags = MAP_SHARED;
    /* torch writes to read-only tensors. A private mapping takes such a write without a fault and
       without passing it on, and shows the owner's writes until then. A dma-buf has no such mapping. */
    if (readonly && is_dma_buf) protection = PROT_READ;
    if (readonly && !is_dma_buf) flags = MAP_PRIVATE | MAP_NORESERVE;
    int error = map_fd(fd, (size_t)status.st_size, protection, flags, out);
    if (error) return error;
    out->readonly = readonly;
    out->inode = status.st_ino;
    return 0;
}

bool os_is_same_memory(const os_mapping *a, const os_mapping *b) {
    struct stat first, second;
    if (a->inode != b->inode || a->size != b->size || a->readonly != b->readonly) return false;
    if (fstat(a->fd, &first) < 0 || fstat(b->fd, &second) < 0) return false;
    /* Older kernels count inodes in 32 bits, and go round without skipping those in use. Their times still differ. */
    return first.st_dev == second.st_dev && first.st_ctim.tv_sec == second.st_ctim.tv_sec &&
           first.st_ctim.tv_nsec == second.st_ctim.tv_nsec &&
           (fcntl(a->fd, F_GETFL) & O_ACCMODE) == (fcntl(b->fd, F_GETFL) & O_ACCMODE);
}

bool os_drop_private_pages(const os_mapping *mapping) { return !madvise(mapping->base, mapping->size, MADV_DONTNEED); }

void os_unmap(const os_mapping *mapping) {
    /* munmap keeps other threads from mapping anything while it drops pages, so most are dropped first, in steps. */
    for (size_t done = 0; mapping->size - done > UNMAP_STEP; done += UNMAP_STEP)
        if (madvise(mapping->base + done, UNMAP_STEP, MADV_DONTNEED) < 0) break;
    munmap(mapping->base, mapping->size);
    if (mapping->fd >= 0) close(mapping->fd);
}

void os_close(int fd) { close(fd); }
bool os_control_carries_fds(int level, int type) { return level == SOL_SOCKET && type == SCM_RIGHTS; }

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

/* A watch is a pipe whose write end only the child holds: it hangs up when that exits or execs. */
int os_watch_open(os_watch *out) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) return errno;
    *out = (os_watch){ends[0], ends[1]};
    return 0;
}

void os_watch_in_parent(os_watch *watch) { close(watch->childs_end); }
void os_watch_close(os_watch *watch) { close(watch->parents_end); }

bool os_watch_is_alive(const os_watch *watch) {
    struct pollfd end = {.fd = watch->parents_end};
    return poll(&end, 1, 0) <= 0 || !(end.revents & POLLHUP);
}
