#include "tlsf.h"

typedef struct {
    unsigned level, step;
} size_class;

static unsigned highest_bit(size_t value) { return 63u - (unsigned)__builtin_clzll(value); }

static size_class class_of(size_t size) {
    size_t granules = size / TLSF_GRANULE;
    if (granules < TLSF_STEPS) return (size_class){0, (unsigned)granules};
    unsigned shift = highest_bit(granules) - TLSF_STEP_BITS;
    return (size_class){shift + 1, (unsigned)(granules >> shift) - TLSF_STEPS};
}

static void list_free(tlsf *heap, span *piece) {
    size_class class = class_of(piece->size);
    span **head = &heap->free_lists[class.level][class.step];
    piece->is_free = true;
    piece->previous_free = NULL;
    piece->next = *head;
    if (*head) (*head)->previous_free = piece;
    *head = piece;
    heap->levels_in_use |= 1u << class.level;
    heap->steps_in_use[class.level] |= 1u << class.step;
}

static void unlist_free(tlsf *heap, span *piece) {
    piece->is_free = false;
    if (piece->next) piece->next->previous_free = piece->previous_free;
    if (piece->previous_free) {
        piece->previous_free->next = piece->next;
        return;
    }
    size_class class = class_of(piece->size);
    heap->free_lists[class.level][class.step] = piece->next;
    if (piece->next) return;
    heap->steps_in_use[class.level] &= ~(1u << class.step);
    if (!heap->steps_in_use[class.level]) heap->levels_in_use &= ~(1u << class.level);
}

static size_t padding_before(const span *piece, size_t alignment) { return -piece->start & (alignment - 1); }

static span *find_fit(const tlsf *heap, size_t size, size_t alignment) {
    /* Trying the size's own class first hands a freed span back to the same request, and so keeps
       its registration useful. */
    size_class class = class_of(size);
    span *same = heap->free_lists[class.level][class.step];
    if (same && same->size >= size + padding_before(same, alignment)) return same;

    class = class_of(size + alignment - TLSF_GRANULE);
    uint32_t steps = heap->steps_in_use[class.level] & (~1u << class.step);
    if (!steps) {
        uint32_t levels = heap->levels_in_use & (~1u << class.level);
        if (!levels) return NULL;
        class.level = (unsigned)__builtin_ctz(levels);
        steps = heap->steps_in_use[class.level];
    }
    return heap->free_lists[class.level][__builtin_ctz(steps)];
}

/* Keeps the lower `size` bytes in `piece` and returns the rest, or NULL if no record can be had. */
static span *split(tlsf *heap, span *piece, size_t size) {
    span *rest = record_cache_take(&heap->records, sizeof *rest);
    if (!rest) return NULL;
    *rest = (span){.start = piece->start + size,
                   .size = piece->size - size,
                   .below = piece,
                   .above = piece->above,
                   .owner = piece->owner};
    if (rest->above) rest->above->below = rest;
    piece->above = rest;
    piece->size = size;
    return rest;
}

static void absorb_above(tlsf *heap, span *piece) {
    span *above = piece->above;
    piece->size += above->size;
    piece->above = above->above;
    if (piece->above) piece->above->below = piece;
    record_cache_give(&heap->records, above);
}

static void merge_last_freed(tlsf *heap) {
    span *piece = heap->last_freed;
    if (!piece) return;
    heap->last_freed = NULL;
    if (piece->above && piece->above->is_free) {
        unlist_free(heap, piece->above);
        absorb_above(heap, piece);
    }
    if (piece->below && piece->below->is_free) {
        piece = piece->below;
        unlist_free(heap, piece);
        absorb_above(heap, piece);
    }
    list_free(heap, piece);
}

span *tlsf_allocate(tlsf *heap, size_t size, size_t alignment) {
    span *piece = heap->last_freed;
    if (piece && piece->size == size && !padding_before(piece, alignment)) {
        heap->last_freed = NULL;
        return piece;
    }
    merge_last_freed(heap);
    piece = find_fit(heap, size, alignment);
    if (!piece) return NULL;
    unlist_free(heap, piece);
    size_t padding = padding_before(piece, alignment);
    if (padding) {
        span *aligned = split(heap, piece, padding);
        list_free(heap, piece);
        if (!aligned) return NULL;
        piece = aligned;
    }
    span *rest = piece->size > size ? split(heap, piece, size) : NULL;
    if (rest) list_free(heap, rest);
    return piece;
}

void tlsf_free(tlsf *heap, span *piece) {
    merge_last_freed(heap);
    heap->last_freed = piece;
}

span *tlsf_add_range(tlsf *heap, uintptr_t start, size_t size, void *owner) {
    span *whole = record_cache_take(&heap->records, sizeof *whole);
    if (!whole) return NULL;
    *whole = (span){.start = start, .size = size, .owner = owner};
    list_free(heap, whole);
    return whole;
}

void tlsf_remove_range(tlsf *heap, span *piece) {
    merge_last_freed(heap);
    while (piece) {
        span *above = piece->above;
        if (piece->is_free) unlist_free(heap, piece);
        record_cache_give(&heap->records, piece);
        piece = above;
    }
}

static bool is_listed(const tlsf *heap, const span *piece) {
    size_class class = class_of(piece->size);
    if (!(heap->levels_in_use >> class.level & 1)) return false;
    if (!(heap->steps_in_use[class.level] >> class.step & 1)) return false;
    return piece == (piece->previous_free ? piece->previous_free->next : heap->free_lists[class.level][class.step]);
}

bool tlsf_range_is_valid(const tlsf *heap, const span *piece) {
    for (; piece; piece = piece->above) {
        const span *above = piece->above;
        if (!piece->size || (piece->start | piece->size) % TLSF_GRANULE) return false;
        if (piece->is_free && !is_listed(heap, piece)) return false;
        if (!above) continue;
        if (above->below != piece || above->start != piece->start + piece->size) return false;
        if (piece->is_free && above->is_free) return false;
    }
    return true;
}
