/* What the server answers at each path. */
#ifndef NIBBLE_SERVER_ROUTES_H
#define NIBBLE_SERVER_ROUTES_H

#include "server/exchange.h"

typedef struct route {
    const char *method, *path;
    void (*serve)(exchange *request);
    route_kind kind; /* 0 for one that takes no body */
    const error_shape *errors;
} route;

/* Ends with a zeroed entry. */
extern const route routes[];
extern const error_shape anthropic_errors;

void chat_route(exchange *request);
void completions_route(exchange *request);
void responses_route(exchange *request);
void response_tokens_route(exchange *request);
void messages_route(exchange *request);
void message_tokens_route(exchange *request);
void embeddings_route(exchange *request);
void rerank_route(exchange *request);
void choose_route(exchange *request);
void tokenize_route(exchange *request);
void detokenize_route(exchange *request);
void models_route(exchange *request);
void model_route(exchange *request);
void health_route(exchange *request);
void metrics_route(exchange *request);

#endif
