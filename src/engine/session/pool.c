#include "engine/session/pool.h"

nb_status nb_page_pool_create(nb_page_pool *pool, nb_arena *arena, uint32_t size) {
    *pool = (nb_page_pool){.size = size,
                           .references = nb_arena_array(arena, size, sizeof *pool->references),
                           .free_pages = nb_arena_array(arena, size, sizeof *pool->free_pages),
                           .free_count = size};
    if (!pool->references || !pool->free_pages)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < size; i++)
        pool->free_pages[i] = size - 1 - i;
    return NB_OK;
}
