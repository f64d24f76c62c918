/* Finds the tokens that choices have where the answer to a prompt stands. */
#ifndef NB_ENGINE_SCORE_CHOICE_TOKENS_H
#define NB_ENGINE_SCORE_CHOICE_TOKENS_H

#include "base/arena.h"
#include "engine/prompt.h"

typedef struct nb_path {
    size_t choice; /* its place in the order given */
    int32_t *tokens;
    size_t length;
    size_t borrowed;      /* of its first tokens, which are the prompt's: another choice merges with them */
    unsigned differences; /* of its spelling from the choice as given; see spellings.h */
} nb_path;

typedef struct nb_paths {
    nb_path *items;
    size_t count;
} nb_paths;

static inline nb_tokens nb_path_tokens(const nb_path *path) {
    return (nb_tokens){path->tokens, path->length};
}

/* Reads a caller's struct, and checks its count. */
nb_status nb_read_choices(const nb_choices *given, nb_choices *choices);

/* Whether the model's likeliest token after a chat opens reasoning. May use sequence 0. */
nb_status nb_would_reason(nb_session *session, nb_prompt_text *prompt, bool *reasons);
/* Makes the prompt's text end where the answer stands: past reasoning that the template or the model opens,
 * and before the `*spaces` that ended it, which belong to the choices. */
nb_status nb_reach_answer(nb_prompt_text *prompt, bool reasons, size_t *spaces);

/* Each choice is tokenized together with the encoded prompt, whose ids are then cut to those that all choices
 * share. The paths are what follows: sorted by their tokens, none empty, and no two alike. With `respell`, a
 * choice has a path for each of its spellings. */
nb_status nb_tokenize_choices(nb_prompt_text *prompt, size_t spaces, const nb_choices *choices, bool respell,
                              nb_arena *arena, nb_paths *paths);

#endif
