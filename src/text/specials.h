/* Finds special tokens in text by name. */
#ifndef NB_TEXT_SPECIALS_H
#define NB_TEXT_SPECIALS_H

#include "text/vocabulary.h"

typedef struct nb_specials {
    bool starts[256]; /* whether any name starts with this byte */
    nb_pair_map trie; /* a node and a byte to the next node, and the token that ends there */
} nb_specials;

/* `names` has an item for each token. */
nb_status nb_specials_create(nb_specials *specials, const nb_vocabulary *vocabulary, const nb_text *names,
                             nb_arena *arena);
/* The longest special token that starts `text`, or -1. A control token may not cover a byte that is set
 * in `is_literal`, which may be NULL. */
int32_t nb_specials_match(const nb_specials *specials, const nb_vocabulary *vocabulary, nb_text text,
                          const char *is_literal, size_t *length);

#endif
