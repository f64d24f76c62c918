/* How much of one request's cached tokens another may reuse.
 *
 * A caller sees how many tokens were reused, in the event or in the time taken. If that were the whole common
 * prefix, it would confirm a guess at another's prompt one token at a time. So reuse ends only at a page's
 * end or a message's end. The cached tokens decide where those are, and a guess cannot move them. */
#ifndef NB_ENGINE_SCHEDULE_REUSE_H
#define NB_ENGINE_SCHEDULE_REUSE_H

#include "engine/tokens.h"
#include "text/tokenizer.h"

/* What is known of the request that a sequence's tokens came from. The request and its sequences share it. */
typedef struct nb_origin {
    _Atomic size_t references; /* a lent session gives its own up on any thread */
    size_t prompt_end;         /* in tokens */
    size_t answer_end;         /* the tokens that had run when it finished; until then 0 */
    bool is_chat;              /* its prompt and its answer are whole messages */
    size_t scope_length;
    char scope[];
} nb_origin;

nb_status nb_origin_create(nb_text scope, size_t prompt_tokens, bool is_chat, nb_origin **origin);
/* For these two, `origin` may be NULL. */
nb_origin *nb_origin_share(nb_origin *origin);
void nb_origin_release(nb_origin *origin);

/* The first `common` tokens of `wanted` are in a sequence from `cached`. Returns how many a request from
 * `asker` may reuse. */
size_t nb_reusable_tokens(const nb_origin *cached, const nb_origin *asker, const nb_tokenizer *tokenizer,
                          nb_tokens wanted, size_t common);

/* How many of a prompt's tokens the next request of its chat will most likely reuse. A template may write the
 * answer, and what opens it, in another way by then. */
size_t nb_resume_point(const nb_tokenizer *tokenizer, nb_tokens prompt);

#endif
