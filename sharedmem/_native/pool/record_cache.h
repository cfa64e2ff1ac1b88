/* A short stack of freed records of one size, so that the hot path stays out of malloc. */
#pragma once

#include <stdlib.h>

/* AddressSanitizer can only catch a stale record if it really is freed. */
#ifdef __SANITIZE_ADDRESS__
#define RECORDS_KEPT 0
#else
#define RECORDS_KEPT 256
#endif

typedef struct {
    int count;
    void *records[RECORDS_KEPT + 1];
} record_cache;

static inline void *record_cache_take(record_cache *stack, size_t size) {
    return stack->count ? stack->records[--stack->count] : malloc(size);
}

static inline void record_cache_give(record_cache *stack, void *record) {
    if (RECORDS_KEPT && stack->count < RECORDS_KEPT) stack->records[stack->count++] = record;
    else free(record);
}
