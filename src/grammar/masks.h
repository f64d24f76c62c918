/* Finds the tokens whose bytes a rule can start with. */
#ifndef NB_GRAMMAR_MASKS_H
#define NB_GRAMMAR_MASKS_H

#include "grammar/nodes.h"
#include "grammar/trie.h"

enum { NB_KEPT_MASKS = 16 };

/* A state of the automaton: for each byte, the row that it leads to. */
typedef struct nb_row {
    uint16_t next[256];
} nb_row;

typedef struct nb_kept_mask {
    nb_rule rule;
    uint8_t slot;        /* its place in `masks` */
    bool has_many_first; /* bytes, so that a walk over the plain tokens is long */
} nb_kept_mask;

typedef struct nb_masker {
    nb_grammar *grammar;
    const nb_tokenizer *tokenizer;
    const nb_token_tries *tries;
    NB_LIST(nb_row) rows;
    nb_numbers rules; /* of each row */
    uint16_t *path;   /* the row at each depth of a walk */
    uint32_t *masks;
    nb_kept_mask kept[NB_KEPT_MASKS]; /* the last used first, and the free ones last */
} nb_masker;

nb_status nb_masker_init(nb_masker *masker, nb_grammar *grammar, const nb_tokenizer *tokenizer);
void nb_masker_free(nb_masker *masker);
/* For when nodes have new numbers. */
void nb_masker_forget(nb_masker *masker);
/* It lasts until the next call. A failure is the grammar's. */
const uint32_t *nb_masker_mask(nb_masker *masker, nb_rule rule);
/* Whether a token is `start` and then some bytes that `rule` can start with. */
bool nb_masker_extends(nb_masker *masker, nb_text start, nb_rule rule);

/* forced.c: as nb_matcher_forced. */
nb_status nb_masker_forced(nb_masker *masker, nb_rule rule, int32_t *tokens, size_t capacity, size_t *count);

/* alike.c: a length, up to `max`, within which both rules can start with the same plain texts. */
uint8_t nb_alike_length(nb_grammar *grammar, nb_rule a, nb_rule b, uint8_t max);

#endif
