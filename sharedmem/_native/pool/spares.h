/* A short stack of freed records of one size, so that the hot path stays out of malloc. */
#ifndef SHAREDMEM_SPARES_H
#define SHAREDMEM_SPARES_H

#include <stdlib.h>

/* AddressSanitizer can only catch a stale record if it really is freed. */
#ifdef __SANITIZE_ADDRESS__
#define SPARES_KEPT 0
#else
#define SPARES_KEPT 256
#endif

typedef struct {
    int count;
    void *records[SPARES_KEPT + 1];
} spares;

static inline void *spares_take(spares *stack, size_t size) {
    return stack->count ? stack->records[--stack->count] : malloc(size);
}

static inline void spares_give(spares *stack, void *record) {
    if (SPARES_KEPT && stack->count < SPARES_KEPT) stack->records[stack->count++] = record;
    else free(record);
}

#endif
