/* How much a session has room for: pages, states and snapshots. */
#ifndef NB_ENGINE_SESSION_CAPACITY_H
#define NB_ENGINE_SESSION_CAPACITY_H

#include "model/forward/caches.h"
#include "nibble/engine.h"

enum {
    NB_REWIND_TOKENS = 64, /* kept before the window, so that a short cut, as after scoring, loses nothing */
    NB_SPARE_PAGES = 2,    /* for each sequence: its last page is partly empty, and may be a copy */
};

/* For the sequences that it was made for, the window's pool is large enough whenever the full one is, and
 * there is always a state for each. */
typedef struct nb_capacity {
    uint32_t sequences; /* with the scorers */
    uint32_t window;    /* 0 for a model without sliding layers */
    nb_cache_type cache_type;
    uint32_t pages[NB_POOLS];
    uint32_t states; /* 0 for a model without them */
    uint32_t snapshots;
    uint32_t whole_snapshots; /* fewer: those that fit if no two share a page */
    uint64_t snapshot_bytes;  /* that they were allowed */
    uint64_t bytes_per_snapshot;
    uint32_t pages_per_snapshot; /* of the window's pool */
    uint32_t snapshot_pages;     /* that all of them may hold together */
} nb_capacity;

static inline uint32_t nb_page_count(uint64_t tokens) {
    return (uint32_t)nb_ceil_div(tokens, NB_PAGE_TOKENS);
}

/* `settings` has its defaults filled in. `scorers` are further sequences, which share the KV cache of its
 * own. All states lie in one allocation, so the device's limit for that may leave room for fewer snapshots.
 */
nb_capacity nb_capacity_for(const nb_transformer *model, const nb_session_options *settings, uint32_t scorers,
                            nb_cache_type cache_type, uint64_t max_allocation);

#endif
