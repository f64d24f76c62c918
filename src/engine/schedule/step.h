/* Shares one step's tokens between the running runs.
 *
 * Each answer gets a token. The rest goes to one queue's runs, oldest first, and what is left to the other's;
 * the queues take turns to go first. */
#ifndef NB_ENGINE_SCHEDULE_STEP_H
#define NB_ENGINE_SCHEDULE_STEP_H

#include "engine/schedule/job.h"

typedef TAILQ_HEAD(nb_run_list, nb_run) nb_run_list;

typedef struct nb_scheduled_step {
    nb_session *session;
    bool scoring_is_first;
    const nb_run *only_run; /* NULL, or the one that has this step to itself */
    nb_step_plan plan;
    nb_readout readouts[NB_QUEUES];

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
/* Leaves the last step's outputs as they are. */
void nb_step_fill(nb_scheduled_step *step, const nb_run_list *running);

#endif
