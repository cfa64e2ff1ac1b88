/* A stand-in for the driver's libcdsprpc.dll. It misbehaves as FAULT says: null, minus_one, no_fd, unaligned or quota.
   While `is_stalling` is set, calls for 8 MiB or more do not return.
   Built with -DWITHOUT_ALLOC2 or -DWITHOUT_TO_FD, it lacks that symbol.

   Nobody may use what the driver's rpcmem_to_fd returns. Here it is the handle of a decoy: a section of the same size
   that holds none of the data. So whoever maps it gets wrong results, and `misused_fds` counts the decoys that were
   closed, written to, or had a duplicate when their memory was freed. */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>
#include <winternl.h>

#define EXPORT __declspec(dllexport)

enum { MOST = 4096, QUOTA = 1 << 20, SKEW = 24, DECOY_BYTES_CHECKED = 4096 };

typedef struct {
    char *given, *base;
    size_t size;
    HANDLE decoy;
} allocation;

static allocation live[MOST];
static SRWLOCK mutex = SRWLOCK_INIT;
EXPORT _Atomic long long calls, live_count, live_bytes, strange_frees, misused_fds, is_stalling, stalled;

static void stall(size_t size) {
    if (size < 8 << 20 || !is_stalling) return;
    stalled++;
    while (is_stalling) Sleep(1);
    stalled--;
}

static bool fault_is(const char *name) {
    char fault[16] = "";
    GetEnvironmentVariableA("FAULT", fault, sizeof fault);
    return !strcmp(fault, name);
}

/* Returns the entry for this address, or an empty one, and puts `replacement` in its place unless that is NULL. */
static allocation exchange(const void *given, const allocation *replacement) {
    allocation found = {0};
    AcquireSRWLockExclusive(&mutex);
    int i = 0;
    while (i < MOST && live[i].given != given) i++;
    if (i == MOST && !given) abort();
    if (i < MOST) found = live[i];
    if (i < MOST && replacement) live[i] = *replacement;
    ReleaseSRWLockExclusive(&mutex);
    return found;
}

static void *allocate(size_t size) {
    stall(size);
    calls++;
    if (fault_is("minus_one")) return (void *)-1;
    if (fault_is("null") || (fault_is("quota") && (size_t)live_bytes + size > QUOTA)) return NULL;
    size_t skew = fault_is("unaligned") || fault_is("quota") ? SKEW : 0;
    char *base = VirtualAlloc(NULL, size + skew, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!base) return NULL;
    HANDLE decoy = CreateFileMappingW(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE, 0, (DWORD)size, NULL);
    exchange(NULL, &(allocation){memset(base + skew, 0x55, size), base, size, decoy});
    live_count++;
    live_bytes += (long long)size;
    return base + skew;
}

EXPORT void *rpcmem_alloc(int heap, unsigned flags, int size) { return allocate((size_t)size); }

#ifndef WITHOUT_ALLOC2
EXPORT void *rpcmem_alloc2(int heap, unsigned flags, size_t size) { return allocate(size); }
#endif

#ifndef WITHOUT_TO_FD
EXPORT int rpcmem_to_fd(void *given) {
    HANDLE decoy = exchange(given, NULL).decoy;
    return fault_is("no_fd") || !decoy ? -1 : (int)(intptr_t)decoy;
}
#endif

static bool was_left_alone(HANDLE decoy) {
    static const char zeros[DECOY_BYTES_CHECKED];
    PUBLIC_OBJECT_BASIC_INFORMATION about;
    if (NtQueryObject(decoy, ObjectBasicInformation, &about, sizeof about, NULL) || about.HandleCount != 1)
        return false;
    char *view = MapViewOfFile(decoy, FILE_MAP_READ, 0, 0, 0);
    bool is_blank = view && !memcmp(view, zeros, sizeof zeros);
    if (view) UnmapViewOfFile(view);
    return is_blank;
}

EXPORT void rpcmem_free(void *given) {
    allocation freed = exchange(given, &(allocation){0});
    if (!freed.given) {
        strange_frees++;
        return;
    }
    stall(freed.size);
    misused_fds += !was_left_alone(freed.decoy);
    CloseHandle(freed.decoy);
    VirtualFree(freed.base, 0, MEM_RELEASE);
    live_count--;
    live_bytes -= (long long)freed.size;
}

EXPORT void rpcmem_init(void) { abort(); }
EXPORT void rpcmem_deinit(void) { abort(); }
