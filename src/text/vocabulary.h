/* Tokens as the bytes they stand for: files' spellings of bytes and spaces are undone at load. */
#ifndef NB_TEXT_VOCABULARY_H
#define NB_TEXT_VOCABULARY_H

#include "format/metadata.h"
#include "text/keys.h"
#include "text/lineage.h"
#include "text/pair_map.h"

typedef struct nb_token {
    uint32_t offset; /* in `bytes` */
    uint16_t length;
    uint8_t type;      /* nb_token_type */
    uint8_t flags : 4; /* nb_token_flag */
    uint8_t ends_turn : 1;
    uint8_t is_marker : 1; /* see nb_token_is_marker */
} nb_token;

typedef struct nb_vocabulary {
    nb_lineage lineage;
    bool byte_level;
    bool gemma4;
    bool like_gemma4; /* of the kind "gpt2" in name, but spelled and merged as Gemma 4's is */
    uint32_t size;
    nb_token *tokens;
    char *bytes;
    size_t max_token_bytes;
    uint32_t *index; /* hashed by bytes: 1 + the id of each token that text can merge into */
    uint32_t index_slots;
    int32_t byte_tokens[256]; /* -1 for a byte that has none */
    const float *scores;      /* NULL if `merges` gives the order */
    nb_pair_map merges;       /* two ids to their rank and what they become */
} nb_vocabulary;

/* Everything is allocated in `arena`. */
nb_status nb_vocabulary_read(nb_vocabulary *vocabulary, const nb_metadata *metadata, nb_arena *arena);
/* -1 if absent. Never a control token. */
int32_t nb_vocabulary_find(const nb_vocabulary *vocabulary, nb_text text);

/* For a control token, its name. */
static inline nb_text nb_vocabulary_text(const nb_vocabulary *vocabulary, int32_t id) {
    return (nb_text){vocabulary->bytes + vocabulary->tokens[id].offset, vocabulary->tokens[id].length};
}

static inline bool nb_token_is_control(nb_token token) {
    return token.type == NB_TOKEN_CONTROL || token.type == NB_TOKEN_UNKNOWN;
}

/* Special tokens are found in text by name, before it is split and merged. */
static inline bool nb_token_is_special(nb_token token) {
    return nb_token_is_control(token) || token.type == NB_TOKEN_USER_DEFINED;
}

/* The byte that a name such as "<0x0A>" stands for, or -1. */
int nb_byte_token_value(nb_text name);

#endif
