/* Which runs have a sequence, and which wait for one.
 *
 * No pages are set aside for answers, as most end far short of their limit. When pages run out, idle
 * sequences are emptied, and then the youngest run goes back to wait, and later reads its tokens again. The
 * oldest therefore always goes on.
 *
 * A long prompt starts only if there are pages for all of it. Until it gets to them, much shorter runs may
 * use them.
 */
#ifndef NB_ENGINE_SCHEDULE_ROSTER_H
#define NB_ENGINE_SCHEDULE_ROSTER_H

#include "engine/schedule/cache.h"

typedef struct nb_roster {
    nb_session *session;
    uint32_t batch;
    uint32_t places[NB_QUEUES]; /* how many of each may run */
    nb_cache cache;
    nb_run_list running, waiting; /* oldest first */
    uint64_t arrivals;

    /* Over the running runs. */
    size_t running_count;
    size_t jobs[NB_QUEUES];
    size_t pages_for_step; /* if each read a whole step's worth */
} nb_roster;

/* Free the roster whether or not this succeeds. */
nb_status nb_roster_create(nb_roster *roster, nb_session *session, uint32_t answers, uint32_t scorers,
                           nb_arena *arena);
void nb_roster_free(nb_roster *roster);

/* A new run waits behind all others. */
void nb_roster_add(nb_roster *roster, nb_run *run);
/* Gives sequences to the waiting runs whose turn it is. */
void nb_roster_admit(nb_roster *roster);
/* Sends runs back to wait until there are pages for a step of the others. Returns false if it sent any. */
bool nb_roster_make_room(nb_roster *roster);
/* Counts the runs' pages and the jobs' backlogs anew. */
void nb_roster_recount(nb_roster *roster);

/* These do the work of job.h's calls. */
size_t nb_roster_continue(nb_roster *roster, nb_run *run, size_t kept);
bool nb_roster_fork(nb_roster *roster, const nb_run *parent, nb_run *child);
void nb_roster_stop(nb_roster *roster, nb_run *run, size_t kept);
bool nb_roster_has_room(const nb_roster *roster, const nb_job *job);

#endif
