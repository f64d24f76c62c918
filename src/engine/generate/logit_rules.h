/* What a model's files do to its logits before the sampler sees them: biases, bans, and a repeat penalty of
 * their own reach. */
#ifndef NB_ENGINE_GENERATE_LOGIT_RULES_H
#define NB_ENGINE_GENERATE_LOGIT_RULES_H

#include "engine/generate/sampler.h"
#include "engine/tokens.h"
#include "model/generation_config.h"

typedef struct nb_logit_rules {
    const nb_generation_config *config;
    const nb_tokenizer *tokenizer;
    size_t prompt_length;
    size_t length;    /* of the prompt and the answer so far */
    int32_t *history; /* those tokens; NULL if no rule looks back */
    float penalty;
    size_t penalty_window; /* 0 if any penalty is the sampler's */
    float *unpenalised;    /* room for a logit for each token of the window */
} nb_logit_rules;

/* A whole row, or with `ids` only its largest logits. */
typedef struct nb_logit_row {
    float *logits;
    const int32_t *ids;
    size_t count;
} nb_logit_row;

/* The rules have their `config` and `tokenizer`. This tells the sampler how many logits it needs, and takes
 * the published repeat penalty over from it. */
nb_status nb_logit_rules_start(nb_logit_rules *rules, nb_tokens prompt, uint32_t context, nb_sampler *sampler,
                               nb_arena *arena);
void nb_logit_rules_apply(const nb_logit_rules *rules, nb_logit_row row);
/* Notes the token that was picked. */
void nb_logit_rules_note(nb_logit_rules *rules, int32_t token);

#endif
