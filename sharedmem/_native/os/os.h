/* Every operating-system call of the core. Functions that can fail return 0 or an errno value. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *base;
    size_t size;
    int fd;                   /* -1 for host memory */
    unsigned long long inode; /* of foreign memory, on Linux */
    bool is_dma_buf;
    bool readonly;
    bool fd_is_opaque; /* it means something only to the NPU's driver: never duplicate, close or map it */
} os_mapping;

/* On Linux, rpcmem's fds are dma-bufs. What they are on Windows is undocumented. */
#ifdef _WIN32
#define OS_DRIVER_FDS_ARE_OPAQUE true
#else
#define OS_DRIVER_FDS_ARE_OPAQUE false
#endif

size_t os_page_size(void);

/* New memory is zeroed. The first two are Linux's, and the third is Windows'. */
int os_map_memfd(size_t size, os_mapping *out);
int os_map_dma_heap(const char *heap_path, size_t size, os_mapping *out);
int os_map_section(size_t size, os_mapping *out);
int os_map_host(size_t size, os_mapping *out);

/* Maps a duplicate of a dma-buf, memfd or section handle. ENOTSUP for any other file, ENODATA for an empty one. */
int os_map_foreign(int fd, bool readonly, os_mapping *out);
void os_unmap(const os_mapping *mapping);

/* These three are for foreign mappings. The first is true only if one can stand in for the other. */
bool os_is_same_memory(const os_mapping *a, const os_mapping *b);
static inline bool os_is_copy_on_write(const os_mapping *mapping) { return mapping->readonly && !mapping->is_dma_buf; }
/* Makes a copy-on-write mapping show its owner's bytes again. */
bool os_drop_private_pages(const os_mapping *mapping);

void os_close(int fd);
bool os_control_carries_fds(int level, int type);
bool os_is_dma_buf(int fd);
bool os_is_out_of_fds(void);
int os_sync_dma_buf(int fd, bool start, bool write);

/* The one mutex of the core. */
void os_lock(void);
void os_unlock(void);
void os_yield(void);
void os_sleep(int64_t nanoseconds);
static inline void os_nap(void) { os_sleep(200000); }

/* For the profiler's sampler. A task is the first field of its own state. Its thread is detached, and gets no signal.
 */
typedef struct os_task {
    void (*work)(struct os_task *self);
} os_task;

bool os_start_thread(os_task *task);
void os_prefer_prompt_wakeups(void);
int64_t os_now_ns(void);
/* Copies this process's memory, or fails where reading it would fault. */
bool os_read_memory(const void *address, void *out, size_t nbytes);

/* A function that the process has loaded already, or NULL. */
void *os_find_symbol(const char *name);
bool os_is_writable(void *address);
/* Whether the nearest caller outside this library, and outside the one with that function, has this in its path. */
bool os_is_called_from(const char *path_part, const void *go_between);

int os_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

/* Tells a parent whether one child, or any child of that, may still see its memory. Open it before the fork. */
typedef struct {
    int parents_end, childs_end;
} os_watch;

int os_watch_open(os_watch *out);
void os_watch_in_parent(os_watch *watch);
bool os_watch_is_alive(const os_watch *watch);
/* Closes the parent's end. A child keeps its own for life. */
void os_watch_close(os_watch *watch);
