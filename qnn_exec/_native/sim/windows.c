/* An fd is the handle of a section object. The numbers of rpcmem_to_fd are not, and must never come here. */
#include "os.h"

#include "../windows_libraries.h"

static SRWLOCK mutex = SRWLOCK_INIT;

void os_lock(void) { AcquireSRWLockExclusive(&mutex); }
void os_unlock(void) { ReleaseSRWLockExclusive(&mutex); }

void *os_find_in_library(const char *path, const char *name, const char **error) {
    HMODULE library = load_for_good(path);
    void *found = library ? (void *)GetProcAddress(library, name) : NULL;
    if (!found) *error = describe_failure(path, GetLastError());
    return found;
}

static HANDLE handle_of(int64_t number) { return (HANDLE)(intptr_t)number; }

bool os_size_of(int fd, uint64_t *nbytes) {
    void *base = MapViewOfFile(handle_of(fd), FILE_MAP_READ, 0, 0, 0);
    if (!base) return false;
    MEMORY_BASIC_INFORMATION whole;
    *nbytes = VirtualQuery(base, &whole, sizeof whole) ? whole.RegionSize : 0;
    UnmapViewOfFile(base);
    return true;
}

/* A section has no number such as an inode's, so a second handle to it serves as its identity. */
bool os_view_open(int fd, uint64_t nbytes, os_view *out) {
    HANDLE section, process = GetCurrentProcess();
    if (fd < 0 || !nbytes ||
        !DuplicateHandle(process, handle_of(fd), process, &section, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return false;
    char *base = MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, nbytes);
    bool writable = base != NULL;
    if (!writable) base = MapViewOfFile(section, FILE_MAP_READ, 0, 0, nbytes);
    if (!base) CloseHandle(section);
    *out = (os_view){base, nbytes, (uintptr_t)section, writable};
    return base != NULL;
}

bool os_view_is_of(const os_view *view, int fd) {
    /* Toolchains disagree on which import library has it. */
    BOOL(WINAPI * are_same)(HANDLE, HANDLE) =
        (void *)GetProcAddress(GetModuleHandleW(L"kernelbase.dll"), "CompareObjectHandles");
    return are_same && are_same(handle_of(fd), handle_of((int64_t)view->identity));
}

void os_view_close(const os_view *view) {
    UnmapViewOfFile(view->base);
    CloseHandle(handle_of((int64_t)view->identity));
}
