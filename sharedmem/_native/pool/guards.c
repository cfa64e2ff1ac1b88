/* Guard bytes and poison, for debug mode. Called without the mutex. */
#include "pool.h"

#include <string.h>

enum { GUARD = 0xFD, POISON = 0xDD, QUEUE_LENGTH = 64 };

/* A block may die where Python cannot run, so damage waits here to be reported. */
static guard_damage queue[QUEUE_LENGTH];
static size_t queued;

static size_t guard_after(const block *held) { return held->footprint - held->guard_before - held->nbytes; }

void guards_write(const block *fresh) {
    memset(fresh->address - fresh->guard_before, GUARD, fresh->guard_before);
    memset(fresh->address + fresh->nbytes, GUARD, guard_after(fresh));
}

static const char *first_damage(const char *guard, size_t size) {
    for (size_t i = 0; i < size; i++)
        if ((unsigned char)guard[i] != GUARD) return guard + i;
    return NULL;
}

bool guards_check(const block *dying) {
    const char *damage = first_damage(dying->address - dying->guard_before, dying->guard_before);
    if (!damage) damage = first_damage(dying->address + dying->nbytes, guard_after(dying));
    if (!damage) return false;
    os_lock();
    if (queued < QUEUE_LENGTH) queue[queued++] = (guard_damage){dying->nbytes, damage - dying->address, dying->site};
    os_unlock();
    return true;
}

void guards_poison(const block *dying) { memset(dying->address, POISON, dying->nbytes); }

bool guards_take_damage(guard_damage *out) {
    os_lock();
    bool any = queued > 0;
    if (any) *out = queue[--queued];
    os_unlock();
    return any;
}
