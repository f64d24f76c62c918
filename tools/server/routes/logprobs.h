/* Log-probabilities in OpenAI's two forms, of a list of events. */
#ifndef NIBBLE_SERVER_LOGPROBS_H
#define NIBBLE_SERVER_LOGPROBS_H

#include "server/exchange.h"

/* Where a completion's next token stands in its prompt and answer. */
typedef struct text_place {
    nb_text rest; /* of the prompt */
    size_t characters;
} text_place;

/* Both give a value of the request's reply. */
yyjson_mut_val *chat_logprobs(exchange *request, const event *events);
yyjson_mut_val *text_logprobs(exchange *request, const event *events, text_place *place);

#endif
