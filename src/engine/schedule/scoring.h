/* The kind of job that scores or embeds: many prompts, each followed by the same branches. */
#ifndef NB_ENGINE_SCHEDULE_SCORING_H
#define NB_ENGINE_SCHEDULE_SCORING_H

#include "engine/prompt.h"
#include "engine/session/session.h"

/* Outputs are wanted after each of its first `first_depth` to `last_depth` tokens. */
typedef struct nb_branch {
    size_t path;
    const int32_t *tokens;
    size_t first_depth;
    size_t last_depth;
} nb_branch;

/* What to read after each prompt. The first branch is part of the prompt, and so needs no step of its own:
 *
 *     |------------------- a prompt -------------------|
 *     |----------- its trunk ------------|
 *       the text ...   `shared` tokens     `lead` tokens    the first branch
 *                                          ...              each of `branches`
 *
 * The shared tokens start every branch. The trunk's last token gives path 0's output at that depth, and each
 * lead token gives one too. */
typedef struct nb_scoring_plan {
    nb_head head;
    const int32_t *select; /* NULL for all of the head's values */
    bool logprobs;         /* as in nb_batch */
    size_t width;          /* of an output */
    size_t shared;
    size_t lead, lead_path;
    size_t reach;              /* the most that any branch runs beyond the trunk */
    const nb_branch *branches; /* but for the first */
    size_t branch_count;
} nb_scoring_plan;

/* None is empty, and each fits the context with the plan's reach. */
typedef struct nb_prompts {
    const nb_tokens *items;
    size_t count;
    size_t done_before, total; /* for the progress of "scoring"; with no total, that of "reading" */
} nb_prompts;

typedef nb_status nb_output_visitor(void *user, size_t prompt, size_t path, size_t depth, const float *row);

/* In a caller's own session, sequence 0 then holds the prefix that the prompts share, and the others nothing.
 */
nb_status nb_run_prompts(nb_session *session, const nb_prompts *prompts, const nb_scoring_plan *plan,
                         nb_output_visitor *visit, void *user);
/* The same for one prompt, and its likeliest next token. */
nb_status nb_likeliest_after(nb_session *session, nb_tokens prompt, int32_t *token);

#endif
