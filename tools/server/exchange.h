/* One request and its reply, as the routes see them. Each connection has a thread, so a route may wait. */
#ifndef NIBBLE_SERVER_EXCHANGE_H
#define NIBBLE_SERVER_EXCHANGE_H

#include "worker.h"

#include <microhttpd.h>
#include <yyjson.h>

enum { MAX_CHOICES = 1024, MAX_ROWS = 2048, MAX_FIELD_NAME_BYTES = 64 };

/* The routes that take a body, as bits of a set. */
typedef enum route_kind {
    CHAT = 1,
    TEXT = 2,
    CHOOSE = 4,
    EMBED = 8,
    RERANK = 16,
    TOKENIZE = 32,
} route_kind;

/* Why a request is refused. It needs no memory from the heap, since the cause may be that there is none. */
typedef struct refusal {
    unsigned status;  /* of HTTP; 0 until the request is refused */
    const char *code; /* or NULL */
    char field[MAX_FIELD_NAME_BYTES];
    char message[MESSAGE_BYTES];
} refusal;

typedef struct exchange {
    worker *engine;
    const char *model_name;
    int socket;
    route_kind route;
    yyjson_val *body;
    cache_scope scope;

    /* A route refuses, or sets one of `reply`, `text` and `next_events`. If it does not, memory ran out. */
    refusal refused;
    yyjson_mut_doc *reply;
    char *text; /* from malloc */
    /* Waits for more server-sent events and writes them. False with the last. */
    bool (*next_events)(struct exchange *request, FILE *to);

    /* The route's own, released when the connection is done with the request. */
    void *state;
    void (*release)(void *state);
} exchange;

/* ---- Refusing (exchange.c). The first refusal stands, so a route reads all its fields and asks once. ----
 */

static inline bool is_refused(const exchange *request) {
    return request->refused.status != 0;
}

/* `field` may be NULL. All of these return false. */
bool refuse(exchange *request, unsigned status, const char *field, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
bool refuse_for(exchange *request, nb_status status, const char *field, const char *message);
bool refuse_item(exchange *request, nb_status status, const char *field, size_t index, const char *cause);
bool refuse_for_memory(exchange *request);
/* Whether a call on this thread went well. */
bool passed(exchange *request, nb_status status);
/* Begins a job, unless the request has been refused, or is now as the queue is full. */
bool queue_job(exchange *request, job *work, size_t parts, bool eager);

/* ---- Replying (exchange.c) ---- */

/* Starts `reply`, and returns its root: an empty object. When memory runs out the request is refused, and
 * yyjson's calls take the NULL that they then get, so additions need no check. */
yyjson_mut_val *begin_reply(exchange *request);
/* With the digits that a float has, not those of a double. */
yyjson_mut_val *json_of_float(yyjson_mut_doc *json, float value);
/* Gives the reply as text from malloc, and frees it. NULL if the request has been refused, or is now. */
char *finish_reply(exchange *request, size_t *length);

enum { REFUSAL_JSON_BYTES = 8192 };
/* Returns the text, which lies in `memory`. */
nb_text write_refusal(const refusal *refused, char memory[REFUSAL_JSON_BYTES]);
/* How many bytes at the start are valid UTF-8, which is all that JSON can hold. */
size_t utf8_prefix_length(nb_text text);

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
