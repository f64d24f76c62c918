/* One request and its reply, as the routes see them. Each connection has a thread, so a route may wait. */
#ifndef NIBBLE_SERVER_EXCHANGE_H
#define NIBBLE_SERVER_EXCHANGE_H

#include "worker.h"

#include <jansson.h>
#include <microhttpd.h>

enum { MOST_CHOICES = 1024, MOST_ROWS = 2048 };

typedef struct exchange {
    worker *engine;
    const char *model_name;
    int socket;
    json_t *body;

    /* A route refuses, or sets one of `reply`, `text` and `next_events`. If it does not, memory ran out. */
    unsigned refusal; /* an HTTP status */
    json_t *reply;
    char *text; /* from malloc */
    /* Waits for more server-sent events and writes them. False with the last. */
    bool (*next_events)(struct exchange *request, FILE *to);

    /* The route's own, released when the connection is done with the request. */
    void *state;
    void (*release)(void *state);
} exchange;

/* ---- Refusing (exchange.c). The first refusal stands, so a route reads all its fields and asks once. ----
 */

/* `field` may be NULL. All four return false. */
bool refuse(exchange *request, unsigned status, const char *field, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool refuse_for(exchange *request, nb_status status, const char *field, const char *message);
bool refuse_item(exchange *request, nb_status status, const char *field, size_t index, const char *cause);
bool refuse_for_memory(exchange *request);
/* Whether a call on this thread went well. */
bool passed(exchange *request, nb_status status);
/* Begins a job, unless the request has been refused, or is now as the queue is full. */
bool queue_job(exchange *request, job *work, size_t parts, bool eager);

/* ---- Fields (exchange.c). One that is null counts as absent. ---- */

json_t *field_of(const json_t *object, const char *name);
bool read_flag(exchange *request, const json_t *object, const char *name, bool otherwise);
double read_real(exchange *request, const char *name, double otherwise, double least, double most);
int64_t read_whole(exchange *request, const char *name, int64_t otherwise, int64_t least, int64_t most);
nb_text read_text(exchange *request, const char *name);
/* `value` must be a string. It is in the field `name`, at the place that `format` spells. */
nb_text read_inner_text(exchange *request, const json_t *value, const char *name, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Item `index` of a field that is a list of strings, or one string. */
nb_text read_text_item(exchange *request, const char *name, size_t index);
/* Returns the length of a list of 1 to `most` items, or 0. */
size_t read_length(exchange *request, const json_t *list, const char *name, size_t most);

/* ---- JSON (exchange.c). These take over their values, and pass NULL on as json_pack does. ---- */

json_t *append(json_t *list, json_t *item);
json_t *with_member(json_t *object, const char *key, json_t *value);
bool write_json(FILE *to, json_t *value);

/* ---- What to generate (settings.c) ---- */

/* Sets the messages and thinking of `prompt`. Free the messages. */
void read_chat(exchange *request, nb_prompt *prompt);
/* Free `stop`. */
nb_generate_options read_sampling(exchange *request, uint32_t max_tokens);
void refuse_missing_features(exchange *request);

/* ---- Routes ---- */

void chat_route(exchange *request);
void completions_route(exchange *request);
void embeddings_route(exchange *request);
void rerank_route(exchange *request);
void choose_route(exchange *request);
void tokenize_route(exchange *request);
void models_route(exchange *request);
void model_route(exchange *request);
void health_route(exchange *request);
void metrics_route(exchange *request);

#endif
