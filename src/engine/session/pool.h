/* Counts the references to numbered places on the device: KV pages, or states. */
#ifndef NB_ENGINE_SESSION_POOL_H
#define NB_ENGINE_SESSION_POOL_H

#include "base/arena.h"
#include "nibble/kernels.h"

typedef struct nb_page_pool {
    uint32_t size;
    uint32_t *references;
    uint32_t *free_pages; /* a stack, so that memory which was touched is used again first */
    uint32_t free_count;
} nb_page_pool;

nb_status nb_page_pool_create(nb_page_pool *pool, nb_arena *arena, uint32_t size);

/* One must be free. */
static inline uint32_t nb_take_page(nb_page_pool *pool) {
    uint32_t page = pool->free_pages[--pool->free_count];
    pool->references[page] = 1;
    return page;
}

static inline uint32_t nb_share_page(nb_page_pool *pool, uint32_t page) {
    pool->references[page]++;
    return page;
}

static inline void nb_drop_page(nb_page_pool *pool, uint32_t page) {
    if (--pool->references[page] == 0)
        pool->free_pages[pool->free_count++] = page;
}

#endif
