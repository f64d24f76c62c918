/* The changes to a row of logits before a token is picked from it: a request's penalties and biases, and the
 * biases and bans that a model's files ask for. */
#ifndef NB_ENGINE_GENERATE_EDITS_H
#define NB_ENGINE_GENERATE_EDITS_H

#include "engine/tokens.h"
#include "model/generation_config.h"
#include "nibble/engine.h"

typedef struct nb_token_count {
    int32_t token;
    uint32_t count;
} nb_token_count;

typedef struct nb_editor {
    const nb_generation_config *config;
    size_t prompt_length;
    float penalty;
    size_t penalty_window; /* in tokens; 0 for no penalty */
    nb_tokens turn_enders; /* empty unless an answer has a minimum length */
    nb_logit_bias *biases;
    size_t bias_count;

    /* For these two penalties the reply's tokens are counted as they come, so a step costs no more for its
     * length. */
    float presence_penalty, frequency_penalty;
    nb_token_count *seen; /* NULL without them */
    size_t seen_count;
    size_t counted; /* the history's length so far */

    nb_logit_edit *edits; /* NULL if nothing asks for any */
    uint32_t count;
    uint32_t *places; /* by token: where its edit is, if the edit there names it */
} nb_editor;

/* Takes all the memory that editing needs. `max_length` counts the prompt and the answer. */
nb_status nb_editor_start(nb_editor *editor, const nb_model *model, const nb_generate_options *options,
                          size_t prompt_length, size_t max_length, nb_arena *arena);
/* Fills in the edits for the token after `history`, which only ever grows. */
void nb_editor_list(nb_editor *editor, nb_tokens history);

#endif
