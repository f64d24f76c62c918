/* Runs a model's forward pass a step at a time. It owns the device memory of a session: the KV pages, the
 * activations, and the step buffer, which it fills on the host and sends in one copy. */
#ifndef NB_ENGINE_SESSION_RUNNER_H
#define NB_ENGINE_SESSION_RUNNER_H

#include "engine/session/pages.h"
#include "model/model.h"

/* The forward pass, and its parts before and from its split. */
typedef enum nb_pass { NB_WHOLE_PASS, NB_FIRST_PART, NB_SECOND_PART, NB_PASSES } nb_pass;

/* What a step has to tell the host, side by side so that one copy brings it. */
typedef struct nb_step_report {
    _Alignas(8) uint32_t overflow;
    _Alignas(8) char results[]; /* candidates or logprobs */
} nb_step_report;

typedef struct nb_runner {
    const nb_model *model;
    uint32_t batch;
    uint64_t logit_capacity;
    nb_memory caches[NB_POOLS], activations, logits, report, workspace, selected, draws, step_buffer;
    nb_program programs[2][NB_PASSES]; /* with the head, and without */
    const float *states;               /* what the latter leave */
    nb_program head_program;           /* the head alone, on the first of those */
    nb_head head;

    /* The step being filled. */
    nb_step_shape shape;
    nb_step_token *tokens;
    nb_span *spans;
    uint32_t *output_rows;
    uint32_t *pages;
    size_t page_count;
    char *packed; /* the host's copy of step_buffer */

    nb_step_report *host_report;
    float *next_logit; /* where the batch's next row goes */
    int32_t *next_id;
    const nb_draw *next_draw;

    nb_memory layer_embeddings; /* a part of `activations` */
    float *table_rows;          /* its host copy */
} nb_runner;

/* Free the runner whether or not this succeeds. */
nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, const nb_pages *pages);
void nb_runner_free(nb_runner *runner);

/* Starts an empty step. Until the next call, steps give the logits that the batch asks for. `draws` may be
 * NULL. */
nb_status nb_runner_begin(nb_runner *runner, const nb_batch *batch, nb_head head, const nb_draw *draws);
/* Adds as many of the tokens that the sequence has not cached as fit, and gives them pages. Positions from
 * `first_output` on give logits. */
nb_status nb_runner_add(nb_runner *runner, nb_pages *pages, nb_sequence *sequence, uint32_t first_output);
/* Runs the step and starts another. */
nb_status nb_runner_step(nb_runner *runner);

#endif
