/* Runs many prompts, each followed by the same branches, through one session in full steps. */
#ifndef NB_ENGINE_SCHEDULE_SCHEDULE_H
#define NB_ENGINE_SCHEDULE_SCHEDULE_H

#include "engine/prompt.h"
#include "engine/session/session.h"

/* Outputs are wanted after each of its first `first_depth` to `last_depth` tokens. */
typedef struct nb_branch {
    size_t path;
    const int32_t *tokens;
    size_t first_depth;
    size_t last_depth;
} nb_branch;

/* What to read after a prompt. A prompt ends with the `stem` tokens that all branches start with, whose last
 * gives path 0's output at that depth, and then with the `lead` tokens of the first branch, which all give
 * outputs. That branch so needs no step of its own. */
typedef struct nb_plan {
    nb_head head;
    const int32_t *select; /* NULL for all of the head's values */
    bool logprobs;         /* as in nb_batch */
    size_t width;          /* of an output */
    size_t stem;
    size_t lead, lead_path;
    size_t reach;              /* the most that any branch runs beyond the stem */
    const nb_branch *branches; /* but for the first */
    size_t branch_count;
} nb_plan;

/* None is empty, and each fits the context with the plan's reach. */
typedef struct nb_prompts {
    const nb_tokens *items;
    size_t count;
    size_t done_before, total; /* for the progress of "scoring"; with no total, that of "reading" */
} nb_prompts;

typedef nb_status nb_output_visitor(void *user, size_t prompt, size_t path, size_t depth, const float *row);

/* Afterwards sequence 0 holds the start that the prompts share, and the others nothing. */
nb_status nb_run_prompts(nb_session *session, const nb_prompts *prompts, const nb_plan *plan,
                         nb_output_visitor *visit, void *user);

#endif
