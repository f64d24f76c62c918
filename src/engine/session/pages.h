/* Which KV pages each sequence uses. Pages are counted, so sequences share a common prefix, and a shared
 * page is copied before it is written. This is bookkeeping only: the pages are on the device.
 *
 * Sliding layers give back the pages that have left their window. A sequence that is cut back to before
 * what it still has loses all its pages, but keeps its tokens, which then run again. */
#ifndef NB_ENGINE_SESSION_PAGES_H
#define NB_ENGINE_SESSION_PAGES_H

#include "engine/session/step.h"
#include "engine/session/token_list.h"

/* Kept before the window, so that a short cut, as after scoring, loses nothing. */
enum { NB_REWIND_TOKENS = 64 };

typedef struct nb_sequence {
    nb_token_list tokens;
    uint32_t cached; /* tokens that have pages */
    uint32_t *pages[NB_POOLS];
    uint32_t first_page[NB_POOLS]; /* those before it were given back */
} nb_sequence;

typedef struct nb_page_pool {
    uint32_t size;
    uint32_t *references;
    uint32_t *free_pages; /* a stack, so that memory which was touched is used again first */
    uint32_t free_count;
} nb_page_pool;

/* For the sequences that they were made for, the window's pool is large enough whenever the full one is. */
typedef struct nb_pages {
    nb_page_pool pools[NB_POOLS];
    uint32_t window;
} nb_pages;

/* The two are equal when nothing has to be copied. */
typedef struct nb_page_copy {
    uint32_t from;
    uint32_t to;
} nb_page_copy;

uint32_t nb_page_count(uint64_t tokens);
/* The most pages that a fork of `length` tokens takes when `added` more are run. */
size_t nb_pages_for_branch(size_t length, size_t added);
/* `window` is 0 for a model without sliding layers. `with_scoring` adds room in their pool for a scoring call
 * beside the sequences: its shared prefix, and a step of its rows. */
nb_status nb_pages_create(nb_pages *pages, nb_arena *arena, const nb_session_options *settings,
                          uint32_t window, bool with_scoring);
nb_status nb_sequence_create(nb_sequence *sequence, nb_arena *arena, uint32_t context);

static inline uint32_t nb_unread_tokens(const nb_sequence *sequence) {
    return sequence->tokens.length - sequence->cached;
}

/* The free pages of the full pool that these inputs take. */
uint64_t nb_pages_to_run(nb_pages *pages, const nb_sequence *sequences, const nb_step_input *inputs,
                         size_t count);
/* Whether some sequences, which need this many pages for their unread tokens, can be sure of them. */
bool nb_pages_suffice(const nb_pages *pages, size_t needed, size_t sequences, uint32_t batch);
void nb_sequence_extend(nb_pages *pages, nb_sequence *sequence, uint32_t count,
                        nb_page_copy copies[NB_POOLS]);
/* Call this after each step that the sequence was in. */
void nb_sequence_slide(nb_pages *pages, nb_sequence *sequence);
void nb_sequence_truncate(nb_pages *pages, nb_sequence *sequence, size_t length);
void nb_sequence_fork(nb_pages *pages, const nb_sequence *from, nb_sequence *to);

#endif
