/* A checkpoint's tokens: the model's vocabulary, and those that its files add. */
#ifndef NB_TEXT_CHECKPOINT_TOKENS_H
#define NB_TEXT_CHECKPOINT_TOKENS_H

#include "text/checkpoint_files.h"

typedef struct nb_listed_token {
    nb_text name;         /* points into the JSON */
    yyjson_val *settings; /* of an added token, if it has any */
    uint32_t id;
    bool is_added;
    bool is_special;
    bool is_guarded; /* see NB_TOKEN_GUARDED */
} nb_listed_token;

typedef struct nb_token_list {
    nb_listed_token *tokens; /* the vocabulary's come first */
    uint32_t count;
    uint32_t next_id; /* for an added token that is not in the vocabulary */
    uint32_t *index;  /* hashed by name: 1 + a place in `tokens` */
    uint32_t index_slots;
} nb_token_list;

/* Everything is allocated in `arena`. */
nb_status nb_token_list_read(const nb_tokenizer_files *files, nb_arena *arena, nb_token_list *list);
/* NULL if absent. */
nb_listed_token *nb_token_list_find(const nb_token_list *list, nb_text name);

#endif
