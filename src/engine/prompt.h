/* From a caller's prompt to its tokens. */
#ifndef NB_ENGINE_PROMPT_H
#define NB_ENGINE_PROMPT_H

#include "engine/tokens.h"
#include "text/tokenizer.h"

/* A zeroed one is empty and ready. */
typedef struct nb_prompt_text {
    const nb_tokenizer *tokenizer;
    uint32_t context; /* as for nb_encode_within */
    enum { NB_PROMPT_CHAT, NB_PROMPT_RAW, NB_PROMPT_IDS } form;
    nb_marked_text marked; /* empty for a prompt of ids */
    size_t continued;      /* with continue_last, the bytes at its end that are already the reply's text */
    nb_buffer ids;         /* int32_t */
} nb_prompt_text;

/* Whether there is nothing but white space. */
bool nb_is_blank(nb_text text);

/* Checks the prompt and fills in its text or, for a prompt of ids, those. `text` has its tokenizer. */
nb_status nb_prompt_write(const nb_prompt *prompt, nb_prompt_text *text);
/* The same with the session's tokenizer and context. */
nb_status nb_prompt_render(const nb_session *session, const nb_prompt *prompt, nb_prompt_text *text);
/* Makes the ids those of the text as it now stands. */
nb_status nb_prompt_encode(nb_prompt_text *text);
void nb_prompt_text_free(nb_prompt_text *text);

/* Fails for a prompt that is empty, or that with the tokens of a choice after it passes the context. */
nb_status nb_check_fit(const nb_session *session, size_t prompt_tokens, size_t choice_tokens);

#endif
