/* Log-probabilities in OpenAI's two forms. The calls that add take over the JSON, and pass NULL on. */
#ifndef NIBBLE_SERVER_LOGPROBS_H
#define NIBBLE_SERVER_LOGPROBS_H

#include "exchange.h"

/* Where a completion's next token stands in its prompt and answer. */
typedef struct text_place {
    nb_text rest; /* of the prompt */
    size_t characters;
} text_place;

json_t *empty_logprobs(bool chat);
json_t *add_chat_logprob(json_t *logprobs, const nb_tokenizer *tokenizer, const event *heard);
json_t *add_text_logprob(json_t *logprobs, const nb_tokenizer *tokenizer, const event *heard,
                         text_place *place);

#endif
