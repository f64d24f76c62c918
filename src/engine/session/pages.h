/* Which KV pages and which state each sequence uses. Both are counted, so sequences share a common prefix,
 * and what is shared is copied before it is written. This is bookkeeping only: the contents are on the
 * device.
 *
 * Sliding layers give back the pages that have left their window, and a state only ever moves on. A sequence
 * that is cut back further than those allow goes back to a snapshot, or to its start. It keeps its tokens,
 * which then run again. */
#ifndef NB_ENGINE_SESSION_PAGES_H
#define NB_ENGINE_SESSION_PAGES_H

#include "engine/session/snapshots.h"
#include "engine/session/step.h"
#include "engine/session/token_list.h"

typedef struct nb_sequence {
    uint32_t index; /* in its session */
    nb_token_list tokens;
    uint32_t cached; /* tokens that have pages */
    uint32_t *pages[NB_POOLS];
    uint32_t first_page[NB_POOLS]; /* those before it were given back */
    uint32_t state;                /* after the cached tokens, if there are any and the model has states */

    /* Where it wants snapshots, when it gets there; 0 for nowhere. */
    uint32_t resume_point;
    uint32_t branch_point;
    bool skips_intervals;
} nb_sequence;

typedef struct nb_pages {
    nb_page_pool pools[NB_POOLS];
    nb_page_pool states;
    nb_snapshots snapshots;
    uint32_t window;
} nb_pages;

/* The two are equal when nothing has to be copied. */
typedef struct nb_page_copy {
    uint32_t from;
    uint32_t to;
} nb_page_copy;

/* What must be copied before a sequence's new tokens run. */
typedef struct nb_copies {
    nb_page_copy pages[NB_POOLS];
    nb_page_copy state;
} nb_copies;

/* The most pages that a fork of `length` tokens takes when `added` more are run. */
size_t nb_pages_for_branch(size_t length, size_t added);
nb_status nb_pages_create(nb_pages *pages, nb_arena *arena, nb_capacity room);
nb_status nb_sequence_create(nb_sequence *sequence, nb_arena *arena, uint32_t index, uint32_t context);

static inline uint32_t nb_unread_tokens(const nb_sequence *sequence) {
    return sequence->tokens.length - sequence->cached;
}

/* The free pages of the full pool that these inputs take. */
uint64_t nb_pages_to_run(nb_pages *pages, const nb_sequence *sequences, const nb_step_input *inputs,
                         size_t count);
/* Whether some sequences, which need this many pages for their unread tokens, can be sure of them. */
bool nb_pages_suffice(const nb_pages *pages, size_t needed, size_t sequences, uint32_t batch);

/* Gives the next `count` tokens their pages, and adds the snapshots that are wanted among them. The step must
 * fill the state of each that lies before the last token. A later call for that step may drop them again. */
nb_copies nb_sequence_extend(nb_pages *pages, nb_sequence *sequence, uint32_t count);
/* Call this after each step that the sequence was in. */
void nb_sequence_slide(nb_pages *pages, nb_sequence *sequence);
/* How many tokens would still be cached after a cut to `length`. */
uint32_t nb_sequence_kept(const nb_pages *pages, const nb_sequence *sequence, size_t length);
/* Keeps all the tokens, but at most `length` of them cached. */
void nb_sequence_rewind(nb_pages *pages, nb_sequence *sequence, size_t length);
void nb_sequence_truncate(nb_pages *pages, nb_sequence *sequence, size_t length);
void nb_sequence_fork(nb_pages *pages, const nb_sequence *from, nb_sequence *to);

#endif
