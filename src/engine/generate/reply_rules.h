/* What a request asks of its reply, checked and compiled. */
#ifndef NB_ENGINE_GENERATE_REPLY_RULES_H
#define NB_ENGINE_GENERATE_REPLY_RULES_H

#include "engine/prompt.h"
#include "grammar/matcher.h"
#include "text/reader.h"

typedef struct nb_reply_rules {
    nb_reply_form form;
    nb_call_spec spec;  /* what `form.calls` points to, with tools */
    nb_matcher *answer; /* NULL if the answer is free text, or if there can be none */
    /* NULL if no call may come. In Harmony, where a call is a kind of header, it follows every header: the
     * first from "assistant" on, and the others from <|end|>. */
    nb_matcher *calls;
    bool must_call;
    bool may_open_reasoning;
    uint32_t reasoning_budget;
} nb_reply_rules;

/* Whether the options or the tools ask anything. Fails if they conflict. */
nb_status nb_reply_rules_check(const nb_prompt *prompt, const nb_generate_options *options, bool *are_needed);
/* `rules` is zeroed, and must not move. Free it even if this fails. */
nb_status nb_reply_rules_compile(nb_reply_rules *rules, const nb_prompt *prompt, const nb_prompt_text *text,
                                 const nb_generate_options *options, nb_arena *arena);
void nb_reply_rules_free(nb_reply_rules *rules);

#endif
