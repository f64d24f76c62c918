/* A chat that is put together piece by piece. Responses and Messages give a turn as a list of items or
 * blocks, where the library takes one message with its reasoning, its text and its calls. */
#ifndef NIBBLE_SERVER_HISTORY_H
#define NIBBLE_SERVER_HISTORY_H

#include "server/request/fields.h"

/* Zero all but the request. */
typedef struct history {
    exchange *request;
    nb_message *messages;
    size_t count, capacity;

    /* Of the last message, which may still grow. */
    growing_text content, reasoning;
    nb_tool_call *calls;
    size_t call_count, call_capacity;
} history;

/* `role` must outlive the request. */
void begin_message(history *chat, const char *role);
/* Goes on with the last message if it has that role, and otherwise begins one. */
void extend_message(history *chat, const char *role);
/* Begins the message that holds a call's result. */
void begin_result(history *chat, nb_text call_id);
/* Adds to the last message, on a new line. */
void add_content(history *chat, nb_text text);
/* These two go on with an assistant's message, or begin one. */
void add_reasoning(history *chat, nb_text text);
void add_call(history *chat, nb_tool_call call);
/* Gives the messages to the prompt. With `may_continue`, the reply goes on from an assistant's last text. */
void finish_history(history *chat, bool may_continue, nb_prompt *prompt);

/* The server keeps no replies, so reasoning goes to the client and back in the field that its API treats as
 * opaque. It is only encoded, and is no secret. */
nb_text wrap_reasoning(exchange *request, nb_text reasoning);
/* Empty for what another server made. */
nb_text unwrap_reasoning(exchange *request, nb_text wrapped);

/* Returns a list of `count` items with room for one more, or NULL after a refusal. */
void *make_room(exchange *request, void *items, size_t count, size_t *capacity, size_t item_bytes);
/* The texts, end to end. */
nb_text join_texts(exchange *request, const nb_text *texts, size_t count);
#define JOIN(request, ...)                                                                                   \
    join_texts(request, (nb_text[]){__VA_ARGS__}, sizeof(nb_text[]){__VA_ARGS__} / sizeof(nb_text))

#endif
