/* Runs of token ids. */
#ifndef NB_ENGINE_TOKENS_H
#define NB_ENGINE_TOKENS_H

#include "base/buffer.h"

typedef struct nb_tokens {
    const int32_t *ids;
    size_t count;
} nb_tokens;

static inline const int32_t *nb_ids(const nb_buffer *ids) {
    return (const int32_t *)(const void *)ids->data;
}

static inline size_t nb_id_count(const nb_buffer *ids) {
    return ids->length / sizeof(int32_t);
}

static inline nb_tokens nb_tokens_of(const nb_buffer *ids) {
    return (nb_tokens){nb_ids(ids), nb_id_count(ids)};
}

static inline nb_tokens nb_tokens_from(nb_tokens tokens, size_t start) {
    return start ? (nb_tokens){tokens.ids + start, tokens.count - start} : tokens;
}

/* How many at the start of both are the same. */
static inline size_t nb_common_tokens(nb_tokens a, nb_tokens b) {
    size_t same = 0;
    while (same < a.count && same < b.count && a.ids[same] == b.ids[same])
        same++;
    return same;
}

#endif
