/* A list of tokens with a hash for each whole page of them. A page's hash covers all the tokens before it
 * too, so the prefix that two lists share is found without reading it. */
#ifndef NB_ENGINE_SESSION_TOKEN_LIST_H
#define NB_ENGINE_SESSION_TOKEN_LIST_H

#include "base/arena.h"
#include "engine/tokens.h"

/* To cut one short, lower its `length`. */
typedef struct nb_token_list {
    int32_t *ids;
    uint32_t length;
    uint64_t *page_hashes;
} nb_token_list;

nb_status nb_token_list_create(nb_token_list *list, nb_arena *arena, uint32_t capacity);
/* The list must have room. */
void nb_token_list_append(nb_token_list *list, nb_tokens added);
void nb_token_list_copy(nb_token_list *to, const nb_token_list *from);
/* How many tokens start both lists, if no hashes collide. A caller can make them collide, so compare the
 * tokens themselves before reusing any. */
uint32_t nb_hashed_prefix(const nb_token_list *a, const nb_token_list *b);

static inline nb_tokens nb_listed_tokens(const nb_token_list *list) {
    return (nb_tokens){list->ids, list->length};
}

#endif
