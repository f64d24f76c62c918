/* Follows a text through a grammar, and says which tokens may come next. One thread at a time may use it. */
#ifndef NB_GRAMMAR_MATCHER_H
#define NB_GRAMMAR_MATCHER_H

#include "grammar/grammar.h"

typedef struct nb_matcher nb_matcher;

/* Takes over `grammar`, even if it fails. It fails as nb_grammar_status does, and with NB_ERROR_ARGUMENT if
 * `root` matches nothing. The tokenizer must outlive the matcher; without one it takes only bytes. */
nb_status nb_matcher_create(nb_grammar *grammar, nb_rule root, const nb_tokenizer *tokenizer,
                            nb_matcher **matcher);
void nb_matcher_free(nb_matcher *matcher);
/* Goes back to the start. With `drops_space`, a space that comes first is no part of the text, as at the
 * start of a SentencePiece model's answer. A new matcher is at the start, and drops none. */
nb_status nb_matcher_restart(nb_matcher *matcher, bool drops_space);

/* Whether the text so far is a whole match. */
bool nb_matcher_may_end(const nb_matcher *matcher);
/* Sets bit `token % 32` of word `token / 32` for each token that can lead to a match, and clears the others,
 * in `words` words. Tokens that end a turn are set if the text may end. It fails rather than set none. */
nb_status nb_matcher_mask(nb_matcher *matcher, uint32_t *mask, size_t words);
/* These fail with NB_ERROR_ARGUMENT, and stay where they were, if no match goes on so. */
nb_status nb_matcher_take(nb_matcher *matcher, int32_t token);
nb_status nb_matcher_take_bytes(nb_matcher *matcher, nb_text bytes);
/* Gives up to `capacity` tokens that spell what must come next, and does not take them. It holds back those
 * that could merge with what follows. None ends the turn. */
nb_status nb_matcher_forced(nb_matcher *matcher, int32_t *tokens, size_t capacity, size_t *count);

#endif
