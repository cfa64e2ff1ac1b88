#include "os.h"

#include "windows_libraries.h"

/* Windows has no fork, so there is only one generation. */
unsigned os_generation;
int os_start(void) { return 0; }
bool os_claim_qnn(void) { return true; }

static SRWLOCK log_mutex = SRWLOCK_INIT;

void os_lock_log(void) { AcquireSRWLockExclusive(&log_mutex); }
void os_unlock_log(void) { ReleaseSRWLockExclusive(&log_mutex); }

void *os_load_quietly(const char *path, void (*print)(const char *, size_t), const char **error) {
    HMODULE library = load_for_good(path);
    if (!library) *error = describe_failure(path, GetLastError());
    return library;
}
