/* Which tokens a reply may go on with: a schema or a pattern for its answer, the tools' schemas for its
 * calls, and the budget of its reasoning. A constraint may be some tokens ahead of the decoder. */
#ifndef NB_ENGINE_GENERATE_CONSTRAINT_H
#define NB_ENGINE_GENERATE_CONSTRAINT_H

#include "engine/prompt.h"
#include "text/reader.h"

typedef struct nb_constraint nb_constraint;

/* `text` is the prompt, rendered and encoded. `*constraint` is NULL if nothing restricts the reply. It keeps
 * no pointer into its arguments, but for the tokenizer. */
nb_status nb_constraint_create(const nb_prompt *prompt, const nb_prompt_text *text,
                               const nb_generate_options *options, nb_constraint **constraint);
void nb_constraint_free(nb_constraint *constraint);
/* How the decoder must read the reply, for as long as the constraint lives. NULL for NULL. */
const nb_reply_form *nb_constraint_form(const nb_constraint *constraint);

/* Whether the next token needs a mask. This is cheap. */
bool nb_constraint_restricts(const nb_constraint *constraint);
/* Sets bit `token % 32` of word `token / 32` for each token that may come next, and clears the others, in
 * `words` words. At least one is set; a token that ends the turn is, if the reply may end here. */
nb_status nb_constraint_mask(nb_constraint *constraint, uint32_t *mask, size_t words);
/* Moves past a token, which its mask allowed or which was forced. */
nb_status nb_constraint_take(nb_constraint *constraint, int32_t token);
/* Gives up to `capacity` tokens that must come next, and does not take them. None ends the turn. */
nb_status nb_constraint_forced(nb_constraint *constraint, int32_t *tokens, size_t capacity, size_t *count);

#endif
