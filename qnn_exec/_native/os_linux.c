#define _GNU_SOURCE
#include "os.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

unsigned os_generation;
static bool qnn_is_loaded, qnn_is_inherited;
static pthread_mutex_t log_mutex = PTHREAD_MUTEX_INITIALIZER;

void os_lock_log(void) { pthread_mutex_lock(&log_mutex); }
void os_unlock_log(void) { pthread_mutex_unlock(&log_mutex); }

/* QNN's static destructors crash in a child, which lacks the library's threads, and on a device they
   would end the parent's DSP session. Python has shut down by now, so leave before they run. */
static void leave_at_once(int status, void *unused) {
    fflush(NULL);
    _exit(status);
}

static void after_fork_in_child(void) {
    os_unlock_log();
    os_generation++;
    if (qnn_is_loaded && !qnn_is_inherited) on_exit(leave_at_once, NULL);
    qnn_is_inherited = qnn_is_loaded;
}

int os_start(void) { return pthread_atfork(os_lock_log, os_unlock_log, after_fork_in_child); }

bool os_claim_qnn(void) {
    qnn_is_loaded = true;
    return !qnn_is_inherited;
}

static void (*printer)(const char *text, size_t size);

static ssize_t write_to_printer(void *unused, const char *text, size_t size) {
    printer(text, size);
    return (ssize_t)size;
}

/* Swapping C's streams, and not the fds, leaves Python's output alone. The substitute is never closed,
   since another thread may have picked it up. */
void *os_load_quietly(const char *path, void (*print)(const char *, size_t), const char **error) {
    static FILE *substitute;
    printer = print;
    if (!substitute) substitute = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_to_printer});
    FILE *real_output = stdout, *real_errors = stderr;
    if (substitute) stdout = stderr = substitute;
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    if (!library) *error = dlerror();
    stdout = real_output;
    stderr = real_errors;
    if (substitute) fflush(substitute);
    return library;
}
