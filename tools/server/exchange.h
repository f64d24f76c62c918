/* One request and its reply, as the routes see them. Each connection has a thread, so a route may wait. */
#ifndef NIBBLE_SERVER_EXCHANGE_H
#define NIBBLE_SERVER_EXCHANGE_H

#include "worker.h"

#include <sys/queue.h>

#include <microhttpd.h>
#include <yyjson.h>

enum { MAX_CHOICES = 1024, MAX_ROWS = 2048, MAX_FIELD_NAME_BYTES = 64 };

/* The routes that take a body, as bits of a set. */
typedef enum route_kind {
    CHAT = 1,
    TEXT = 2,
    RESPONSES = 4,
    MESSAGES = 8,
    CHOOSE = 16,
    EMBED = 32,
    RERANK = 64,
    TOKENIZE = 128,
    DETOKENIZE = 256,
} route_kind;

/* Why a request is refused. It needs no memory from the heap, since the cause may be that there is none. */
typedef struct refusal {
    unsigned status;  /* of HTTP; 0 until the request is refused */
    const char *code; /* or NULL */
    char field[MAX_FIELD_NAME_BYTES];
    char message[MESSAGE_BYTES]; /* valid UTF-8, as is the field */
} refusal;

/* How a route's API words an error. */
typedef struct error_shape {
    /* Fills in the empty object `root`. The document has room for a dozen values, which copy no text. */
    void (*describe)(yyjson_mut_doc *json, yyjson_mut_val *root, const refusal *refused);
    const char *event_name; /* of the event that ends a stream with it, or NULL for none */
} error_shape;

extern const error_shape openai_errors;

/* The memory that all requests in flight may have between them. */
typedef struct memory_budget {
    size_t max_bytes;
    size_t uncounted_bytes; /* of each request, so that small ones go on when large ones have spent it */
    atomic_size_t taken_bytes;
} memory_budget;

/* What one request has of it. */
typedef struct request_memory {
    memory_budget *budget;
    size_t taken_bytes;
    size_t library_bytes; /* of those */
    LIST_HEAD(, allocation) allocations;
} request_memory;

/* In a request's memory, and followed by a NUL. A zeroed one is empty. */
typedef struct growing_text {
    char *data;
    size_t length, capacity;
} growing_text;

typedef struct exchange {
    worker *engine;
    const char *model_name;
    int socket;
    route_kind route;
    const error_shape *errors;
    yyjson_val *body;
    cache_scope scope;
    request_memory memory;

    /* A route refuses, or sets one of `reply`, `text` and `next_events`. If it does not, memory ran out. */
    refusal refused;
    yyjson_mut_doc *reply;
    growing_text text; /* a plain reply, or the events that wait to be sent */
    /* Waits up to that long for more server-sent events, and sends them. False with the last. A refusal ends
     * the stream. */
    bool (*next_events)(struct exchange *request, int milliseconds);
    void (*ping)(struct exchange *request); /* may send an event, when a stream has long been silent */

    /* The route's own, released when the connection is done with the request. */
    void *state;
    void (*release)(void *state);
} exchange;

/* ---- Refusing (refusal.c). The first refusal stands, so a route reads all its fields and asks once. ---- */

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

enum { REFUSAL_JSON_BYTES = 8192 };
/* In the route's shape. Returns the text, which lies in `memory`. */
nb_text write_refusal(const exchange *request, char memory[REFUSAL_JSON_BYTES]);
/* How many bytes at the start are valid UTF-8, which is all that JSON can hold. */
size_t utf8_prefix_length(nb_text text);

/* ---- Memory (memory.c). It counts against the budget, and is freed when the request is done. A call that
 * fails refuses the request. ---- */

/* Zeroed. Not NULL for a count of 0. */
void *allocate(exchange *request, size_t count, size_t size);
/* As realloc, and as free for memory that is not needed until the end. */
void *reallocate(exchange *request, void *memory, size_t bytes);
void deallocate(exchange *request, void *memory);
yyjson_alc json_allocator(exchange *request);

bool append_text(exchange *request, growing_text *to, nb_text text);
/* Followed by a NUL. Empty after a failure. */
nb_text keep_text(exchange *request, nb_text text);
/* Its data is never NULL. */
static inline nb_text text_so_far(const growing_text *text) {
    return (nb_text){text->length ? text->data : "", text->length};
}

/* While the library is metered, what it takes on this thread counts as the request's. */
void start_metering(exchange *request);
void stop_metering(void);
/* For other memory that is taken on the request's behalf. */
bool reserve_memory(exchange *request, size_t bytes);
void return_memory(exchange *request, size_t bytes);
void free_request_memory(exchange *request);

/* ---- Replying (reply.c) ---- */

/* Starts `reply`, and returns its root: an empty object. When memory runs out the request is refused, and
 * yyjson's calls take the NULL that they then get, so additions need no check. */
yyjson_mut_val *begin_reply(exchange *request);
/* With the digits that a float has, not those of a double. */
yyjson_mut_val *json_of_float(yyjson_mut_doc *json, float value);
/* Null for NULL and for an empty string. The value borrows the string. */
yyjson_mut_val *string_or_null(yyjson_mut_doc *json, const char *string);
/* The object borrows the text, whose data may be NULL if it is empty. */
void add_text(yyjson_mut_doc *json, yyjson_mut_val *object, const char *key, nb_text text);
/* Gives the reply as text in the request's memory, and frees it. Its data is NULL if the request has been
 * refused, or is now. */
nb_text finish_reply(exchange *request);
/* Finishes the reply as the data of a server-sent event. `name` may be NULL. */
void send_event(exchange *request, const char *name);
/* As begin_reply and send_event, for the APIs whose events have their name as the field `type` too. */
yyjson_mut_val *begin_typed_event(exchange *request, const char *type);
void send_typed_event(exchange *request);
enum { EVENT_HEAD_BYTES = 96 };
/* What stands before an event's data. */
nb_text write_event_head(const char *name, char head[EVENT_HEAD_BYTES]);

#endif
