/* Runs a model's forward pass a step at a time. It owns the device memory of a session: the KV pages, the
 * states, the activations, and the step buffer, which it fills on the host and sends in one copy.
 *
 * A step whose outputs are all read in one turn runs as one program. In any other the head is left out, and
 * takes its turns when the step is collected. */
#ifndef NB_ENGINE_SESSION_RUNNER_H
#define NB_ENGINE_SESSION_RUNNER_H

#include "engine/session/pages.h"
#include "engine/session/results.h"

/* The forward pass, and its parts before and from its split. */
typedef enum nb_pass { NB_WHOLE_PASS, NB_FIRST_PART, NB_SECOND_PART, NB_PASSES } nb_pass;

typedef struct nb_runner {
    const nb_model *model;
    uint32_t batch;
    nb_memory caches[NB_POOLS], delta_states, activations, workspace, step_buffer;
    nb_results results;

    nb_program programs[2][NB_PASSES]; /* with the head, and without */
    const float *states;               /* what the latter leave: a row for each output */
    nb_program head_program;           /* the head alone */
    const float *head_states;          /* what that reads */

    /* The step being filled, or in flight. */
    nb_step_plan plan;
    nb_turn only_turn; /* has no rows if the head is left out */
    nb_step_shape shape;
    nb_step_token *tokens;
    nb_span *spans;
    uint32_t *first_spans;
    uint32_t *output_rows;
    uint32_t *pages; /* the spans' page tables, end to end */
    size_t page_count;
    char *packed; /* the host's copy of step_buffer */

    nb_memory layer_embeddings; /* a part of `activations` */
    float *table_rows;          /* its host copy */
} nb_runner;

/* Free the runner whether or not this succeeds. */
nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, const nb_pages *pages);
void nb_runner_free(nb_runner *runner);

/* Gives the inputs' tokens their pages, which must be free, and starts the step. */
nb_status nb_runner_submit(nb_runner *runner, nb_pages *pages, nb_sequence *sequences,
                           const nb_step_plan *plan);
/* Waits for the step, and fills in its readouts. */
nb_status nb_runner_collect(nb_runner *runner);

#endif
