/* What a step is made of: tokens to run, and how their outputs are read. */
#ifndef NB_ENGINE_SESSION_STEP_H
#define NB_ENGINE_SESSION_STEP_H

#include "model/transformer.h"
#include "nibble/engine.h"

/* The next tokens of one sequence that have no pages yet. */
typedef struct nb_step_input {
    uint32_t sequence;
    uint32_t tokens;
    uint32_t outputs; /* are wanted for this many of the last of them */
} nb_step_input;

/* How one output's token is to be picked. */
typedef struct nb_sample_request {
    nb_sampling sampling; /* but for its first_edit and mask */
    const nb_logit_edit *edits;
    const uint32_t
        *mask;    /* or NULL. It is not read until the step is collected, so it can be made meanwhile */
    uint32_t top; /* how many of the largest logits to give too */
} nb_sample_request;

/* What comes of one. All logits are the model's own, from before the edits. */
typedef struct nb_sample {
    nb_candidate pick;
    float log_total; /* if the sampling wants it */
    nb_candidate top[NB_MAX_TOP_LOGPROBS];
} nb_sample;

/* Some consecutive outputs of a step, which are all read in one way. */
typedef struct nb_readout {
    uint32_t rows;
    nb_head head;

    /* Either a token is picked for each row... */
    const nb_sample_request *requests;
    nb_sample *samples;

    /* ...or the head's values are given. These fields are as in nb_batch. */
    const int32_t *select;
    uint32_t select_count;
    bool logprobs;
    uint32_t top;
    float *values;
    int32_t *top_ids;
} nb_readout;

/* All that it points to must last until the step is collected. */
typedef struct nb_step_plan {
    const nb_step_input *inputs; /* each for another sequence, with no more than a batch of tokens in all */
    size_t input_count;
    const nb_readout *readouts; /* their rows are the inputs' outputs, in order */
    size_t readout_count;
} nb_step_plan;

/* Fails if any is not finite. */
nb_status nb_check_logits(const float *logits, size_t count);

/* The values in one row. */
static inline size_t nb_readout_width(const nb_transformer *model, const nb_readout *readout) {
    if (readout->top)
        return readout->top;
    return readout->select ? readout->select_count : nb_head_width(model, readout->head);
}

#endif
