/* A circular list whose links lie inside its members. The head is a link that belongs to no member. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* From the head, `older` is the newest member and `newer` the oldest. */
typedef struct list {
    struct list *newer, *older;
} list;

#define LIST_EMPTY(head) {&(head), &(head)}
#define LIST_MEMBER(link, type, field) ((type *)(void *)((char *)(link) - offsetof(type, field)))

static inline bool list_is_empty(const list *head) { return head->older == head; }

static inline void list_push(list *head, list *link) {
    *link = (list){.newer = head, .older = head->older};
    head->older->newer = link;
    head->older = link;
}

static inline void list_remove(list *link) {
    link->newer->older = link->older;
    link->older->newer = link->newer;
}
