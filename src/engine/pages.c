#include "engine/pages.h"

#include "backend/ops.h"
#include "engine/session.h"

uint32_t nb_page_count(uint64_t tokens) {
    return (uint32_t)nb_ceil_div(tokens, NB_PAGE_TOKENS);
}

size_t nb_pages_for_branch(size_t length, size_t added) {
    return added ? nb_page_count(length + added) - length / NB_PAGE_TOKENS : 0;
}

nb_status nb_page_pool_create(nb_page_pool *pool, nb_arena *arena, uint32_t pages) {
    pool->references = nb_arena_array(arena, pages, sizeof *pool->references);
    pool->free_pages = nb_arena_array(arena, pages, sizeof *pool->free_pages);
    if (!pool->references || !pool->free_pages)
        return NB_ERROR_MEMORY;
    for (pool->free_count = 0; pool->free_count < pages; pool->free_count++)
        pool->free_pages[pool->free_count] = pages - 1 - pool->free_count;
    return NB_OK;
}

nb_status nb_sequence_create(nb_sequence *sequence, nb_arena *arena, uint32_t context) {
    *sequence = (nb_sequence){nb_arena_array(arena, context, sizeof *sequence->tokens),
                              nb_arena_array(arena, nb_page_count(context), sizeof *sequence->pages), 0};
    return sequence->tokens && sequence->pages ? NB_OK : NB_ERROR_MEMORY;
}

static uint32_t take_page(nb_page_pool *pool) {
    uint32_t page = pool->free_pages[--pool->free_count];
    pool->references[page] = 1;
    return page;
}

static void drop_page(nb_page_pool *pool, uint32_t page) {
    if (--pool->references[page] == 0)
        pool->free_pages[pool->free_count++] = page;
}

static bool ends_in_shared_page(const nb_page_pool *pool, const nb_sequence *sequence) {
    return sequence->length % NB_PAGE_TOKENS &&
           pool->references[sequence->pages[sequence->length / NB_PAGE_TOKENS]] > 1;
}

uint32_t nb_pages_to_append(const nb_page_pool *pool, const nb_sequence *sequence, size_t count) {
    return nb_page_count(sequence->length + count) - nb_page_count(sequence->length) +
           (count && ends_in_shared_page(pool, sequence));
}

nb_page_copy nb_sequence_append(nb_page_pool *pool, nb_sequence *sequence, const int32_t *tokens,
                                size_t count) {
    nb_page_copy copy = {0};
    if (!count)
        return copy;
    if (ends_in_shared_page(pool, sequence)) {
        uint32_t *last = &sequence->pages[sequence->length / NB_PAGE_TOKENS];
        copy = (nb_page_copy){*last, take_page(pool)};
        drop_page(pool, copy.from);
        *last = copy.to;
    }
    for (uint32_t i = nb_page_count(sequence->length); i < nb_page_count(sequence->length + count); i++)
        sequence->pages[i] = take_page(pool);
    memcpy(sequence->tokens + sequence->length, tokens, count * sizeof *tokens);
    sequence->length += (uint32_t)count;
    return copy;
}

void nb_sequence_truncate(nb_page_pool *pool, nb_sequence *sequence, size_t length) {
    if (length >= sequence->length)
        return;
    for (uint32_t i = nb_page_count(sequence->length); i > nb_page_count(length); i--)
        drop_page(pool, sequence->pages[i - 1]);
    sequence->length = (uint32_t)length;
}

void nb_sequence_fork(nb_page_pool *pool, const nb_sequence *from, nb_sequence *to) {
    if (from == to)
        return;
    nb_sequence_truncate(pool, to, 0);
    for (uint32_t i = 0; i < nb_page_count(from->length); i++) {
        to->pages[i] = from->pages[i];
        pool->references[to->pages[i]]++;
    }
    memcpy(to->tokens, from->tokens, from->length * sizeof *from->tokens);
    to->length = from->length;
}
