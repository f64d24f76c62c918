#include "text/specials.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

/* The first limit bounds the work at each byte of a text. */
enum { MAX_NAME_BYTES = 256, MAX_TOTAL_MIB = 8 };

nb_status nb_specials_create(nb_specials *specials, const nb_vocabulary *vocabulary, const nb_text *names,
                             nb_arena *arena) {
    uint32_t bytes = 0;
    for (uint32_t id = 0; id < vocabulary->size; id++) {
        if (!nb_token_is_special(vocabulary->tokens[id]))
            continue;
        if (names[id].length > MAX_NAME_BYTES)
            return NB_FAIL(NB_ERROR_LIMIT, "special token %u is longer than %d bytes", id, MAX_NAME_BYTES);
        if (nb_utf8_check(names[id]) != NB_OK) /* it could match half of a character */
            return NB_FAIL(NB_ERROR_FORMAT, "special token %u is not valid UTF-8", id);
        bytes += (uint32_t)names[id].length;
    }
    if (bytes > MAX_TOTAL_MIB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "the special tokens have more than %d MiB", MAX_TOTAL_MIB);
    NB_TRY(nb_pair_map_create(&specials->trie, arena, bytes));
    for (uint32_t id = 0; id < vocabulary->size; id++) {
        if (!nb_token_is_special(vocabulary->tokens[id]) || !names[id].length)
            continue;
        const uint8_t *name = (const uint8_t *)names[id].data;
        specials->starts[name[0]] = true;
        specials->any_normalized |= (vocabulary->tokens[id].flags & NB_TOKEN_NORMALIZED) != 0;
        nb_pair_entry *node = nb_pair_map_add(&specials->trie, 0, name[0]);
        for (size_t i = 1; i < names[id].length; i++)
            node = nb_pair_map_add(&specials->trie, node->number, name[i]);
        node->token = (int32_t)id;
    }
    return NB_OK;
}

/* Normalizing loses the marks on users' text, so a token that must heed them is always found before. */
static bool may_match(nb_token token, nb_match_pass pass, nb_mark strictest) {
    if (nb_token_is_control(token) || token.flags & NB_TOKEN_GUARDED)
        return pass & NB_MATCH_RAW && strictest == NB_MARK_NONE;
    if (token.is_marker)
        return pass & NB_MATCH_RAW && strictest != NB_MARK_DATA;
    return pass & (token.flags & NB_TOKEN_NORMALIZED ? NB_MATCH_NORMALIZED : NB_MATCH_RAW);
}

int32_t nb_specials_match(const nb_specials *specials, const nb_vocabulary *vocabulary, nb_match_pass pass,
                          nb_text text, const char *is_literal, size_t *length) {
    int32_t longest = -1;
    nb_mark strictest = NB_MARK_NONE;
    uint32_t parent = 0;
    for (size_t i = 0; i < text.length; i++) {
        const nb_pair_entry *node = nb_pair_map_find(&specials->trie, parent, (uint8_t)text.data[i]);
        parent = node->number;
        if (!parent)
            break;
        if (is_literal)
            strictest = NB_MAX(strictest, (nb_mark)is_literal[i]);
        if (node->token >= 0 && may_match(vocabulary->tokens[node->token], pass, strictest)) {
            longest = node->token;
            *length = i + 1;
        }
    }
    return longest;
}
