/* Memory that was made elsewhere. When it arrives again it gets the same region, so that its registrations last.

   A region keeps its own fd open, and is compared with a newcomer through that. So a number that has since been given
   to other memory, an fd's or an inode's, never matches. */
#include "state.h"

/* More than a camera's or a decoder's ring, and few of a process's fds. */
#define MOST_KEPT 64

/* The most recent arrival first, with or without a block. */
static list adopted = LIST_EMPTY(adopted);

void adopted_add(region *home) { list_push(&adopted, &home->link); }

void adopted_retire(region *home) {
    list_remove(&home->link);
    region_retire(home);
}

region *adopted_find(const os_mapping *arrived) {
    for (list *link = adopted.older; link != &adopted; link = link->older) {
        region *home = LIST_MEMBER(link, region, link);
        /* A view may have written to a copy-on-write mapping, and no other view may see that. */
        if ((home->blocks && os_is_copy_on_write(&home->map)) || !os_is_same_memory(&home->map, arrived)) continue;
        if (home->blocks && !block_retain_if_live(*home->starts)) continue;
        list_remove(link);
        adopted_add(home);
        return home;
    }
    return NULL;
}

void adopted_keep_at_most(size_t bytes) {
    size_t kept = 0;
    for (list *link = adopted.older; link != &adopted;) {
        region *home = LIST_MEMBER(link, region, link);
        link = link->older;
        if (home->blocks) continue;
        if (home->map.size > bytes || kept++ >= MOST_KEPT) adopted_retire(home);
        else bytes -= home->map.size;
    }
}

void adopted_emptied(region *home) {
    if (home->pins) adopted_keep_at_most(pool.cache_limit);
    else adopted_retire(home);
}
