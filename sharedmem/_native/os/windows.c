/* On Windows an fd is the handle of a section object. The system keeps handles within 32 bits. */
#include "os.h"

#include <errno.h>
#include <stdint.h>
#include <windows.h>

static SRWLOCK mutex = SRWLOCK_INIT;

void os_lock(void) { AcquireSRWLockExclusive(&mutex); }
void os_unlock(void) { ReleaseSRWLockExclusive(&mutex); }
void os_yield(void) { SwitchToThread(); }

/* Sleep(1) lasts a whole tick of the scheduler, which is 15 ms. */
void os_sleep(int64_t nanoseconds) {
    HANDLE timer = CreateWaitableTimerExW(NULL, NULL, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, TIMER_ALL_ACCESS);
    LARGE_INTEGER from_now = {.QuadPart = -nanoseconds / 100};
    if (timer && SetWaitableTimer(timer, &from_now, 0, NULL, NULL, FALSE)) WaitForSingleObject(timer, INFINITE);
    else Sleep((DWORD)(nanoseconds / 1000000) + 1);
    if (timer) CloseHandle(timer);
}

/* It is this on both x64 and ARM64. */
size_t os_page_size(void) { return 4096; }

static HANDLE handle_of(int fd) { return (HANDLE)(intptr_t)fd; }

static int close_and_fail(HANDLE section, int error) {
    CloseHandle(section);
    return error;
}

/* The pages are charged to the paging file now, so touching them later cannot fail. */
int os_map_section(size_t size, os_mapping *out) {
    HANDLE section = CreateFileMappingW(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE | SEC_COMMIT, (DWORD)(size >> 32),
                                        (DWORD)size, NULL);
    if (!section) return ENOMEM;
    void *base = MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, size);
    if (!base) return close_and_fail(section, ENOMEM);
    *out = (os_mapping){.base = base, .size = size, .fd = (int)(intptr_t)section};
    return 0;
}

int os_map_host(size_t size, os_mapping *out) {
    void *base = VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!base) return ENOMEM;
    *out = (os_mapping){.base = base, .size = size, .fd = -1};
    return 0;
}

static int why_not_mapped(DWORD error) {
    if (error == ERROR_INVALID_HANDLE) return ENOTSUP;
    return error == ERROR_ACCESS_DENIED ? EACCES : ENOMEM;
}

/* Only kernelbase has it. It is looked up before the mutex is taken, since the loader has a lock too. */
typedef BOOL WINAPI handle_comparison(HANDLE, HANDLE);
static handle_comparison *_Atomic compare_handles;

int os_map_foreign(int foreign_fd, bool readonly, os_mapping *out) {
    if (!compare_handles)
        compare_handles = (void *)GetProcAddress(GetModuleHandleW(L"kernelbase.dll"), "CompareObjectHandles");
    HANDLE section, process = GetCurrentProcess();
    /* Negative handles stand for the current process, thread and token. */
    if (foreign_fd < 0 ||
        !DuplicateHandle(process, handle_of(foreign_fd), process, &section, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return EBADF;
    char *base = readonly ? NULL : MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, 0);
    readonly = readonly || (!base && GetLastError() == ERROR_ACCESS_DENIED);
    /* torch writes to read-only tensors. A copy-on-write view takes such a write without a fault and
       without passing it on, and shows the owner's writes until then. */
    if (readonly) base = MapViewOfFile(section, FILE_MAP_COPY, 0, 0, 0);
    if (!base) return close_and_fail(section, why_not_mapped(GetLastError()));
    /* A section may be only reserved, and touching those pages would fault. */
    MEMORY_BASIC_INFORMATION view;
    if (!VirtualQuery(base, &view, sizeof view) || view.State != MEM_COMMIT) {
        UnmapViewOfFile(base);
        return close_and_fail(section, ENODATA);
    }
    *out = (os_mapping){.base = base, .size = view.RegionSize, .fd = (int)(intptr_t)section, .readonly = readonly};
    return 0;
}

bool os_is_same_memory(const os_mapping *a, const os_mapping *b) {
    if (a->size != b->size || a->readonly || b->readonly) return false;
    return compare_handles && compare_handles(handle_of(a->fd), handle_of(b->fd));
}

/* Windows has no call for it, so a read-only view is never the same as another. */
bool os_drop_private_pages(const os_mapping *mapping) { return false; }

void os_unmap(const os_mapping *mapping) {
    if (mapping->fd < 0) {
        VirtualFree(mapping->base, 0, MEM_RELEASE);
        return;
    }
    UnmapViewOfFile(mapping->base);
    os_close(mapping->fd);
}

void os_close(int fd) { CloseHandle(handle_of(fd)); }

/* Windows has no fds in messages, no dma-bufs, and no limit on handles that a process could reach. */
bool os_control_carries_fds(int level, int type) { return false; }
bool os_is_dma_buf(int fd) { return false; }
bool os_is_out_of_fds(void) { return false; }
int os_sync_dma_buf(int fd, bool start, bool write) { return ENOTSUP; }

/* Nor has it fork, so no child is ever watched. */
int os_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) { return 0; }
int os_watch_open(os_watch *out) { return ENOTSUP; }
void os_watch_in_parent(os_watch *watch) {}
void os_watch_close(os_watch *watch) {}
bool os_watch_is_alive(const os_watch *watch) { return false; }
