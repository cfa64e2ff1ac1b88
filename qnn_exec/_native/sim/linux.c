#define _GNU_SOURCE
#include "os.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void os_lock(void) { pthread_mutex_lock(&mutex); }
void os_unlock(void) { pthread_mutex_unlock(&mutex); }

void *os_find_in_library(const char *path, const char *name, const char **error) {
    void *library = dlopen(path, RTLD_NOW), *found = library ? dlsym(library, name) : NULL;
    if (!found) *error = dlerror();
    return found;
}

bool os_size_of(int fd, uint64_t *nbytes) {
    struct stat status;
    if (fstat(fd, &status) < 0) return false;
    *nbytes = (uint64_t)status.st_size;
    return true;
}

bool os_view_open(int fd, uint64_t nbytes, os_view *out) {
    struct stat status;
    if (fstat(fd, &status) < 0 || nbytes > (uint64_t)status.st_size) return false;
    char *base = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    bool writable = base != MAP_FAILED;
    if (!writable) base = mmap(NULL, nbytes, PROT_READ, MAP_SHARED, fd, 0);
    /* Older kernels refuse any shared mapping of a write-sealed memfd. */
    if (base == MAP_FAILED) base = mmap(NULL, nbytes, PROT_READ, MAP_PRIVATE, fd, 0);
    *out = (os_view){base, nbytes, status.st_ino, writable};
    return base != MAP_FAILED;
}

bool os_view_is_of(const os_view *view, int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 && status.st_ino == view->identity;
}

void os_view_close(const os_view *view) { munmap(view->base, view->nbytes); }
