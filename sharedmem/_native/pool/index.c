/* Finding the region and the block around an address. */
#include "state.h"

#include <string.h>

/* Each region costs an fd, so there are few, and a sorted array beats a tree. */
static struct entry {
    uintptr_t base;
    region *home;
} *entries;
static size_t count, capacity;

static size_t count_at_or_below(const void *address) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (entries[middle].base <= (uintptr_t)address) low = middle + 1;
        else high = middle;
    }
    return low;
}

bool index_add(region *home) {
    struct entry *grown = grown_array(entries, count, &capacity, sizeof *entries);
    if (!grown) return false;
    entries = grown;
    size_t position = count_at_or_below(home->map.base);
    memmove(entries + position + 1, entries + position, (count++ - position) * sizeof *entries);
    entries[position] = (struct entry){(uintptr_t)home->map.base, home};
    return true;
}

void index_remove(region *home) {
    size_t position = count_at_or_below(home->map.base) - 1;
    memmove(entries + position, entries + position + 1, (--count - position) * sizeof *entries);
}

size_t index_count(void) { return count; }
region *index_at(size_t position) { return entries[position].home; }

region *index_region_of(const void *address) {
    size_t below = count_at_or_below(address);
    if (!below) return NULL;
    struct entry *nearest = &entries[below - 1];
    return (uintptr_t)address - nearest->base < nearest->home->map.size ? nearest->home : NULL;
}

block *index_block_of(const void *address) {
    region *home = index_region_of(address);
    if (!home) return NULL;
    /* A block's own address hits at once; one inside it walks back to the start. */
    block **entry = index_entry(home, address);
    while (!*entry && entry > home->starts) entry--;
    block *found = *entry;
    if (!found) return NULL;
    size_t offset = (uintptr_t)address - (uintptr_t)found->address;
    return offset == 0 || offset < found->nbytes ? found : NULL;
}
