/* Every operating-system call of the sim backend. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

void os_lock(void);
void os_unlock(void);

/* A function of the library at this path, which is loaded if need be. NULL, with `*error`, on failure. */
void *os_find_in_library(const char *path, const char *name, const char **error);

/* A mapping of its own, such as a DSP would make. */
typedef struct {
    char *base;
    uint64_t nbytes;
    uint64_t identity; /* of the memory, which an fd's number is not */
    bool writable;
} os_view;

bool os_size_of(int fd, uint64_t *nbytes);
/* False if the fd cannot be mapped, or has fewer bytes. */
bool os_view_open(int fd, uint64_t nbytes, os_view *out);
bool os_view_is_of(const os_view *view, int fd);
void os_view_close(const os_view *view);
