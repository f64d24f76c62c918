#include "engine/schedule/reuse.h"

#include "backend/ops.h"
#include "base/error.h"

#include <stdlib.h>

/* In a template whose messages end with no token of their own, the answer's opening is taken to be this long.
 */
enum { OPENING_TOKENS = 16, MAX_RESUME_DISTANCE = 128 };

nb_status nb_origin_create(nb_text scope, size_t prompt_tokens, bool is_chat, nb_origin **origin) {
    NB_REQUIRE(scope.data || !scope.length, "cache_scope has a length but no data");
    nb_origin *made = *origin = malloc(nb_size_add(sizeof *made, scope.length));
    if (!made)
        return NB_FAIL_MEMORY();
    *made = (nb_origin){
        .references = 1, .prompt_end = prompt_tokens, .is_chat = is_chat, .scope_length = scope.length};
    if (scope.length)
        memcpy(made->scope, scope.data, scope.length);
    return NB_OK;
}

nb_origin *nb_origin_share(nb_origin *origin) {
    if (origin)
        origin->references++;
    return origin;
}

void nb_origin_release(nb_origin *origin) {
    if (origin && --origin->references == 0)
        free(origin);
}

static bool is_same_scope(const nb_origin *a, const nb_origin *b) {
    return a->scope_length == b->scope_length && memcmp(a->scope, b->scope, a->scope_length) == 0;
}

/* The end of a raw prompt does not count: a client that sends one for each word typed would leave an end
 * after every token. Nor does the end of what has run so far, which other requests can steer. */
static bool ends_message(const nb_origin *cached, const nb_tokenizer *tokenizer, const int32_t *ids,
                         size_t length) {
    if (cached->is_chat && (length == cached->prompt_end || length == cached->answer_end))
        return true;
    return nb_token_ends_turn(tokenizer, ids[length - 1]);
}

size_t nb_reusable_tokens(const nb_origin *cached, const nb_origin *asker, const nb_tokenizer *tokenizer,
                          nb_tokens wanted, size_t common) {
    if (cached == asker)
        return common;
    if (!cached || !is_same_scope(cached, asker))
        return 0;
    bool is_same_prompt = common == wanted.count && common == cached->prompt_end;
    if (is_same_prompt)
        return common;
    size_t length = common;
    while (length % NB_PAGE_TOKENS && !ends_message(cached, tokenizer, wanted.ids, length))
        length--;
    return length;
}

size_t nb_resume_point(const nb_tokenizer *tokenizer, nb_tokens prompt) {
    size_t earliest = prompt.count - NB_MIN(prompt.count, MAX_RESUME_DISTANCE);
    for (size_t length = prompt.count - 1; length > earliest; length--) /* the last token must run again */
        if (nb_token_ends_turn(tokenizer, prompt.ids[length - 1]))
            return length;
    size_t before_opening = prompt.count - NB_MIN(prompt.count, OPENING_TOKENS);
    return before_opening - before_opening % NB_PAGE_TOKENS;
}
