/* Finds special tokens in text by name. */
#ifndef NB_TEXT_SPECIALS_H
#define NB_TEXT_SPECIALS_H

#include "text/vocabulary.h"

/* Most tokens are found in the text as it is given, and some in a second pass: see NB_TOKEN_NORMALIZED. */
typedef enum nb_match_pass { NB_MATCH_RAW = 1, NB_MATCH_NORMALIZED = 2, NB_MATCH_ANY = 3 } nb_match_pass;

typedef struct nb_specials {
    bool any_normalized;
    bool starts[256]; /* whether any name starts with this byte */
    nb_pair_map trie; /* a node and a byte to the next node, and the token that ends there */
} nb_specials;

/* `names` has an item for each token. */
nb_status nb_specials_create(nb_specials *specials, const nb_vocabulary *vocabulary, const nb_text *names,
                             nb_arena *arena);
/* The longest special token of that pass that starts `text`, or -1. `is_literal` is NULL, or has an nb_mark
 * for each byte, which the token must heed. */
int32_t nb_specials_match(const nb_specials *specials, const nb_vocabulary *vocabulary, nb_match_pass pass,
                          nb_text text, const char *is_literal, size_t *length);

#endif
