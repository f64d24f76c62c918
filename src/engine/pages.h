/* Which KV pages each sequence uses. Pages are counted, so sequences share a common prefix, and a shared
 * page is copied before it is written. This is bookkeeping only: the pages are on the device. */
#ifndef NB_ENGINE_PAGES_H
#define NB_ENGINE_PAGES_H

#include "base/arena.h"
#include "nibble/kernels.h"

typedef struct nb_sequence {
    int32_t *tokens;
    uint32_t *pages;
    uint32_t length;
} nb_sequence;

typedef struct nb_page_pool {
    uint32_t *references;
    uint32_t *free_pages; /* a stack, so that memory which was touched is used again first */
    uint32_t free_count;
} nb_page_pool;

/* The two are equal when nothing has to be copied. */
typedef struct nb_page_copy {
    uint32_t from;
    uint32_t to;
} nb_page_copy;

uint32_t nb_page_count(uint64_t tokens);
nb_status nb_page_pool_create(nb_page_pool *pool, nb_arena *arena, uint32_t pages);
nb_status nb_sequence_create(nb_sequence *sequence, nb_arena *arena, uint32_t context);

/* The free pages that appending `count` tokens takes. */
uint32_t nb_pages_to_append(const nb_page_pool *pool, const nb_sequence *sequence, size_t count);
nb_page_copy nb_sequence_append(nb_page_pool *pool, nb_sequence *sequence, const int32_t *tokens,
                                size_t count);
void nb_sequence_truncate(nb_page_pool *pool, nb_sequence *sequence, size_t length);
void nb_sequence_fork(nb_page_pool *pool, const nb_sequence *from, nb_sequence *to);

#endif
