/* Keeps a few of numpy's small blocks whole between one temporary and the next, as numpy's own allocator
   does: for them, locking the mutex twice would be most of the cost. The pool counts a cached block as
   live, so whoever reads the pool's state or pins a block flushes first.
   Safe from any thread; call it without the mutex. */
#pragma once

#include "pool.h"

#define SMALL_CACHE_BYTES 1024

/* A block held by a library, of up to SMALL_CACHE_BYTES; NULL if the pool must grow, or has a pinned range for it. */
block *small_cache_allocate(size_t nbytes);
/* False if the caller must free the block itself. */
bool small_cache_keep(const void *address);
void small_cache_flush(void);

void small_cache_before_fork(void);
void small_cache_after_fork(void);
