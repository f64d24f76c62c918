/* Which run has which sequence. A sequence keeps its tokens after its run, for a later one to go on from.
 * A queue is limited in how many it runs, not in which, so those that scoring leaves idle remember more
 * chats. */
#ifndef NB_ENGINE_SCHEDULE_CACHE_H
#define NB_ENGINE_SCHEDULE_CACHE_H

#include "engine/schedule/job.h"
#include "engine/session/session.h"

/* What is known of one sequence. */
typedef struct nb_cache_entry {
    const nb_run *run; /* NULL while it is idle */
    uint64_t last_use; /* 0 for one that is to be taken first */
    nb_origin *origin; /* of its tokens */
    nb_queue queue;    /* of its last run */
} nb_cache_entry;

typedef struct nb_cache {
    nb_session *session;
    nb_cache_entry *entries;
    uint32_t count;
    uint32_t first_for_answers; /* the one before it keeps the prefix of the last scoring call */
    uint32_t room[NB_QUEUES];   /* for more runs */
    uint64_t clock;
    nb_token_list wanted; /* the tokens of the run that is being looked up */
} nb_cache;

nb_status nb_cache_create(nb_cache *cache, nb_session *session, uint32_t answers, uint32_t scorers,
                          nb_arena *arena);
void nb_cache_free(nb_cache *cache);

/* How many of its tokens a run would have to read, if it were given a sequence now. */
size_t nb_cache_tokens_to_read(nb_cache *cache, const nb_run *run);
/* These give a run a sequence with its tokens, and return false if its queue has no room. The first
 * reuses the longest prefix that it may of any sequence, and the second all that the parent has read. */
bool nb_cache_acquire(nb_cache *cache, nb_run *run);
bool nb_cache_fork(nb_cache *cache, const nb_run *parent, nb_run *child);
/* Makes the run's sequence hold its tokens, of which the first `kept` are there already. */
void nb_cache_refill(nb_cache *cache, const nb_run *run, size_t kept);
/* Leaves the sequence idle, with no more than `kept` tokens, all of which have been read. */
void nb_cache_release(nb_cache *cache, const nb_run *run, size_t kept);
/* An idle sequence's run will come back, so it outlasts those that are released for some time after it. */
void nb_cache_favour(nb_cache *cache, uint32_t sequence);
/* Empties the idle sequence that was used longest ago. Returns false if all are empty. */
bool nb_cache_evict(nb_cache *cache);

#endif
