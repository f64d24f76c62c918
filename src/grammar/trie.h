/* A tokenizer's tokens, arranged for making masks.
 *
 * Most tokens are plain: whole characters of nb_plain_ranges. Inside a string they are all allowed, up to
 * some length, so they have masks made in advance and a trie of their own, which such a state never walks. */
#ifndef NB_GRAMMAR_TRIE_H
#define NB_GRAMMAR_TRIE_H

#include "base/arena.h"
#include "nibble/engine.h"

enum { NB_PLAIN_MASKS = 32 };

/* Nodes lie in the order of a walk, each before its children. Tokens with the same bytes are siblings. */
typedef struct nb_trie_node {
    uint8_t byte;
    uint8_t longest; /* the characters of the longest token here or below, up to 255 */
    uint16_t depth;  /* the bytes before this one */
    uint32_t token;  /* that ends here, or the spare one */
    uint32_t end;    /* the node after all those below */
} nb_trie_node;

typedef struct nb_trie {
    nb_trie_node *nodes;
    uint32_t starts[257]; /* for each byte, the first node of the tokens that start with it */
} nb_trie;

typedef struct nb_long_token {
    uint32_t token, characters;
} nb_long_token;

typedef struct nb_token_tries {
    nb_arena arena; /* first, for the tokenizer to free; it holds this struct too */
    nb_trie plain, others;
    uint32_t words;            /* of a mask. One more follows it, for the spare token. */
    uint32_t *plain_masks;     /* mask n has the plain tokens of up to n characters */
    nb_long_token *long_plain; /* those that are in none of the masks */
    uint32_t long_plain_count;
    uint32_t *enders; /* the tokens that end a turn */
    uint32_t ender_count;
} nb_token_tries;

/* Built at the first call, on any thread, and freed with the tokenizer. */
nb_status nb_token_tries_of(const nb_tokenizer *tokenizer, const nb_token_tries **tries);

static inline void nb_mask_allow(uint32_t *mask, uint32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

#endif
