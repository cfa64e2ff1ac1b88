/* Every operating-system call of qnn_exec._core, and all that it does about forks. Nothing here knows Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* 0 or an errno value. */
int os_start(void);

/* One more in a forked child than in its parent. */
extern unsigned os_generation;
/* Records that this process uses QNN. Returns false in a forked child of such a process, which must not call QNN. */
bool os_claim_qnn(void);

/* Guards the queue of log lines. */
void os_lock_log(void);
void os_unlock_log(void);

/* Loads a library for good, and gives `print` what it writes meanwhile. NULL, with `*error`, on failure. */
void *os_load_quietly(const char *path, void (*print)(const char *text, size_t size), const char **error);
