/* Debug mode: guard bytes around a block, and poison in a freed one. Called without the mutex. */
#pragma once

#include "pool.h"

#define GUARD_BYTES TLSF_GRANULE

typedef struct {
    size_t nbytes;
    ptrdiff_t offset; /* of the first damaged byte, from the block's address */
    uint32_t site;
} guard_damage;

void guards_write(const block *fresh);
/* True if they were damaged; the damage is then queued. */
bool guards_check(const block *dying);
void guards_poison(const block *dying);

bool guards_take_damage(guard_damage *out);
