/* Shares one step's tokens between the running runs.
 *
 * Each answer gets a token. Half of the rest goes to the jobs that have least to read, so that a short one
 * waits for no long one. The other half goes to the oldest runs, so that a long one is never starved.
 *
 * Each token of an answer waits for the whole step. So on a CPU, where a full step can take seconds, long
 * jobs are read a few tokens at a time while a short one or an answer runs beside them. */
#ifndef NB_ENGINE_SCHEDULE_STEP_H
#define NB_ENGINE_SCHEDULE_STEP_H

#include "engine/schedule/pacing.h"

typedef struct nb_scheduled_step {
    nb_session *session;
    uint32_t brief_tokens; /* those few, which are also the most that a short job has to read */
    nb_pacing pacing;
    nb_step_plan plan;
    nb_readout *readouts; /* one for all answers, and one for each scoring job */

    /* While it is filled. */
    nb_run **by_backlog; /* the runs that take part */
    size_t run_count;
    size_t unused_tokens;

    /* For each input. */
    nb_step_input *inputs;
    nb_run **runs;
    const void **outputs; /* where its own will be */

    /* For each output of an answer. */
    uint32_t max_samples;
    nb_sample_request *requests;
    nb_sample *samples;
} nb_scheduled_step;

/* The session's batch is at least `answers`. */
nb_status nb_step_create(nb_scheduled_step *step, nb_session *session, uint32_t answers, uint32_t scorers,
                         nb_arena *arena);
/* The backlogs have been counted. Leaves the last step's outputs as they are. */
void nb_step_fill(nb_scheduled_step *step, const nb_run_list *running);

#endif
