/* One run of a model's chat template, with the variables that transformers gives it. */
#ifndef NB_TEXT_TEMPLATE_H
#define NB_TEXT_TEMPLATE_H

#include "text/tokenizer.h"

typedef struct nb_chat {
    const nb_message *messages;
    size_t count;
    nb_thinking thinking;
    size_t spare_bytes; /* see nb_jinja_input */
} nb_chat;

/* Replaces what `marked` holds. The messages are valid UTF-8. */
nb_status nb_run_template(const nb_tokenizer *tokenizer, nb_chat chat, nb_marked_text *marked);

#endif
