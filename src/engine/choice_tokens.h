/* Finds the tokens that choices have where the answer to a prompt stands. */
#ifndef NB_ENGINE_CHOICE_TOKENS_H
#define NB_ENGINE_CHOICE_TOKENS_H

#include "base/arena.h"
#include "engine/prompt.h"

typedef struct nb_path {
    size_t choice; /* its place in the order given */
    int32_t *tokens;
    size_t length;
} nb_path;

/* Each choice is tokenized together with the prompt, whose ids are then cut to those that all choices
 * share. The paths are what follows: sorted by their tokens, none empty, and none the start of another,
 * since such a choice gets the end-of-turn token. May use sequence 0. */
nb_status nb_tokenize_choices(nb_session *session, nb_prompt_text *prompt, const nb_choices *choices,
                              nb_arena *arena, nb_path *paths);

size_t nb_common_tokens(const nb_path *a, const nb_path *b);

#endif
