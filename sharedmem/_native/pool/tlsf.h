/* Two-level segregated fit over address ranges: constant-time allocation and free, with coalescing.
   It never touches the memory that it manages, so a late write by a device cannot corrupt it.
   Not thread-safe: the pool calls it under the mutex. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "record_cache.h"

/* Starts, sizes and alignments are multiples of the granule. */
#define TLSF_GRANULE 256
enum { TLSF_LEVELS = 24, TLSF_STEP_BITS = 5, TLSF_STEPS = 1 << TLSF_STEP_BITS };

typedef struct span {
    uintptr_t start;
    size_t size;
    struct span *below, *above;        /* neighbours in the range */
    struct span *previous_free, *next; /* its free list; `next` is the caller's while allocated */
    void *owner;
    bool is_free;
} span;

typedef struct {
    uint32_t levels_in_use;
    uint32_t steps_in_use[TLSF_LEVELS];
    span *free_lists[TLSF_LEVELS][TLSF_STEPS];
    span *last_freed; /* not merged yet: a loop is likely to ask for it again */
    record_cache records;
} tlsf;

/* Returns the range's lowest span, which stays valid until the range is removed. */
span *tlsf_add_range(tlsf *heap, uintptr_t start, size_t size, void *owner);
void tlsf_remove_range(tlsf *heap, span *lowest);

span *tlsf_allocate(tlsf *heap, size_t size, size_t alignment);
void tlsf_free(tlsf *heap, span *allocated);

bool tlsf_range_is_valid(const tlsf *heap, const span *lowest);
