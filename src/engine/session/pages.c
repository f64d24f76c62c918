#include "engine/session/pages.h"

enum { SPARE_PAGES = 2 }; /* for each sequence: its last page is partly empty, and may be a copy */

uint32_t nb_page_count(uint64_t tokens) {
    return (uint32_t)nb_ceil_div(tokens, NB_PAGE_TOKENS);
}

size_t nb_pages_for_branch(size_t length, size_t added) {
    return added ? nb_page_count(length + added) - length / NB_PAGE_TOKENS : 0;
}

static nb_status create_pool(nb_page_pool *pool, nb_arena *arena, uint32_t size) {
    *pool = (nb_page_pool){size, nb_arena_array(arena, size, sizeof *pool->references),
                           nb_arena_array(arena, size, sizeof *pool->free_pages), size};
    if (!pool->references || !pool->free_pages)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < size; i++)
        pool->free_pages[i] = size - 1 - i;
    return NB_OK;
}

nb_status nb_pages_create(nb_pages *pages, nb_arena *arena, const nb_session_options *settings,
                          uint32_t window, bool with_scoring) {
    pages->window = window;
    uint32_t full = nb_page_count(settings->cache_tokens) + SPARE_PAGES * settings->sequences;
    uint64_t window_pages = nb_page_count(window + NB_REWIND_TOKENS) + SPARE_PAGES;
    uint64_t step_pages = nb_page_count(settings->batch);
    uint64_t sliding = settings->sequences * window_pages + step_pages;
    if (with_scoring) /* short rows leave their pages part empty */
        sliding += window_pages + 2 * step_pages;
    nb_status status = create_pool(&pages->pools[NB_POOL_FULL], arena, full);
    return status == NB_OK
               ? create_pool(&pages->pools[NB_POOL_WINDOW], arena, (uint32_t)NB_MIN(sliding, full))
               : status;
}

nb_status nb_sequence_create(nb_sequence *sequence, nb_arena *arena, uint32_t context) {
    *sequence = (nb_sequence){0};
    for (int pool = 0; pool < NB_POOLS; pool++)
        if (!(sequence->pages[pool] = nb_arena_array(arena, nb_page_count(context), sizeof(uint32_t))))
            return NB_ERROR_MEMORY;
    return nb_token_list_create(&sequence->tokens, arena, context);
}

static int pools_in_use(const nb_pages *pages) {
    return pages->window ? NB_POOLS : 1;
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

static bool ends_in_shared_page(const nb_pages *pages, const nb_sequence *sequence, int pool) {
    return sequence->cached % NB_PAGE_TOKENS &&
           pages->pools[pool].references[sequence->pages[pool][sequence->cached / NB_PAGE_TOKENS]] > 1;
}

/* Of the page that an input's first new token goes to. NULL if it needs none, or starts a page. */
static uint32_t *references_of_last_page(nb_pages *pages, const nb_sequence *sequence,
                                         const nb_step_input *input) {
    if (input->tokens == 0 || sequence->cached % NB_PAGE_TOKENS == 0)
        return NULL;
    uint32_t page = sequence->pages[NB_POOL_FULL][sequence->cached / NB_PAGE_TOKENS];
    return &pages->pools[NB_POOL_FULL].references[page];
}

/* When all who share a page write to it, the last needs no copy. To see that, each writer lends its reference
 * while they are counted. */
uint64_t nb_pages_to_run(nb_pages *pages, const nb_sequence *sequences, const nb_step_input *inputs,
                         size_t count) {
    uint64_t needed = 0;
    for (size_t i = 0; i < count; i++) {
        const nb_sequence *sequence = &sequences[inputs[i].sequence];
        needed += nb_page_count(sequence->cached + inputs[i].tokens) - nb_page_count(sequence->cached);
        uint32_t *references = references_of_last_page(pages, sequence, &inputs[i]);
        if (references && --*references > 0)
            needed++;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t *references = references_of_last_page(pages, &sequences[inputs[i].sequence], &inputs[i]);
        if (references)
            ++*references;
    }
    return needed;
}

/* A window gives pages back after each step, so its pool needs room for only the next one. */
bool nb_pages_suffice(const nb_pages *pages, size_t needed, size_t sequences, uint32_t batch) {
    size_t needed_by_a_step = NB_MIN(needed, nb_page_count(batch) + SPARE_PAGES * sequences);
    bool window_suffices = !pages->window || needed_by_a_step <= pages->pools[NB_POOL_WINDOW].free_count;
    return window_suffices && needed <= pages->pools[NB_POOL_FULL].free_count;
}

void nb_sequence_extend(nb_pages *pages, nb_sequence *sequence, uint32_t count,
                        nb_page_copy copies[NB_POOLS]) {
    memset(copies, 0, NB_POOLS * sizeof *copies);
    for (int i = 0; count && i < pools_in_use(pages); i++) {
        nb_page_pool *pool = &pages->pools[i];
        if (ends_in_shared_page(pages, sequence, i)) {
            uint32_t *last = &sequence->pages[i][sequence->cached / NB_PAGE_TOKENS];
            copies[i] = (nb_page_copy){*last, take_page(pool)};
            drop_page(pool, *last);
            *last = copies[i].to;
        }
        for (uint32_t page = nb_page_count(sequence->cached); page < nb_page_count(sequence->cached + count);
             page++)
            sequence->pages[i][page] = take_page(pool);
    }
    sequence->cached += count;
}

/* The first page that a token at `position` reads, if it sees `reach` tokens before itself. */
static uint32_t first_page_within(uint32_t position, uint32_t reach) {
    return (position - NB_MIN(position, reach)) / NB_PAGE_TOKENS;
}

void nb_sequence_slide(nb_pages *pages, nb_sequence *sequence) {
    uint32_t *first = &sequence->first_page[NB_POOL_WINDOW];
    while (pages->window &&
           *first < first_page_within(sequence->cached, pages->window - 1 + NB_REWIND_TOKENS))
        drop_page(&pages->pools[NB_POOL_WINDOW], sequence->pages[NB_POOL_WINDOW][(*first)++]);
}

void nb_sequence_truncate(nb_pages *pages, nb_sequence *sequence, size_t length) {
    sequence->tokens.length = (uint32_t)NB_MIN(length, sequence->tokens.length);
    uint32_t kept = NB_MIN(sequence->tokens.length, sequence->cached);
    if (pages->window && first_page_within(kept, pages->window - 1) < sequence->first_page[NB_POOL_WINDOW])
        kept = 0;
    for (int i = 0; i < pools_in_use(pages); i++) {
        uint32_t end = NB_MAX(nb_page_count(kept), sequence->first_page[i]);
        for (uint32_t page = nb_page_count(sequence->cached); page > end; page--)
            drop_page(&pages->pools[i], sequence->pages[i][page - 1]);
        sequence->first_page[i] = kept ? sequence->first_page[i] : 0;
    }
    sequence->cached = kept;
}

void nb_sequence_fork(nb_pages *pages, const nb_sequence *from, nb_sequence *to) {
    if (from == to)
        return;
    nb_sequence_truncate(pages, to, 0);
    for (int i = 0; i < pools_in_use(pages); i++) {
        to->first_page[i] = from->first_page[i];
        for (uint32_t page = from->first_page[i]; page < nb_page_count(from->cached); page++) {
            to->pages[i][page] = from->pages[i][page];
            pages->pools[i].references[to->pages[i][page]]++;
        }
    }
    nb_token_list_copy(&to->tokens, &from->tokens);
    to->cached = from->cached;
}
