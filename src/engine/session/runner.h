/* Runs a model's forward pass a step at a time. It owns the device memory of a session: the KV pages, the
 * states, the activations, and the step buffer, which it fills on the host and sends in one copy.
 *
 * A step whose outputs are all read in one turn, with no mask, runs as one program. In any other the head is
 * left out, and takes its turns when the step is collected. */
#ifndef NB_ENGINE_SESSION_RUNNER_H
#define NB_ENGINE_SESSION_RUNNER_H

#include "engine/session/memory.h"
#include "engine/session/passes.h"
#include "engine/session/results.h"

/* The forward pass, and its parts before and from nb_forward's second_part. */
typedef enum nb_part { NB_WHOLE_PASS, NB_FIRST_PART, NB_SECOND_PART, NB_PARTS } nb_part;
typedef enum nb_step_length { NB_ANY_STEP, NB_STREAMED_STEP, NB_STEP_LENGTHS } nb_step_length;

typedef struct nb_runner {
    const nb_model *model;
    uint32_t batch;
    nb_side_memory sides[NB_SIDES];
    nb_memory step_buffer;
    nb_results results;

    nb_pass passes[NB_STEP_LENGTHS][2][NB_PARTS]; /* with the head, and without */
    bool has_second_part;
    const float *states;      /* what a pass without the head leaves: a row for each output */
    nb_program head_program;  /* the head alone */
    const float *head_states; /* what that reads */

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
    char *packed; /* the host's copy of step_buffer, which its own operations read */

    nb_memory layer_embeddings; /* a part of the main side's activations */
    float *table_rows;          /* its host copy */
} nb_runner;

/* `settings` counts the scorers among its sequences. */
uint64_t nb_step_buffer_bytes(const nb_session_options *settings);
/* Free the runner whether or not this succeeds. */
nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, nb_capacity room);
void nb_runner_free(nb_runner *runner);

/* Gives the inputs' tokens their pages, which must be free, and starts the step. */
nb_status nb_runner_submit(nb_runner *runner, nb_pages *pages, nb_sequence *sequences,
                           const nb_step_plan *plan);
/* Waits for the step, and fills in its readouts. */
nb_status nb_runner_collect(nb_runner *runner);

#endif
