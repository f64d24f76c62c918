/* Chat and text completions: completion.c reads the request, and completion_reply.c writes the reply. */
#ifndef NIBBLE_SERVER_COMPLETION_H
#define NIBBLE_SERVER_COMPLETION_H

#include "logprobs.h"
#include "server/generation.h"

/* How much of one answer has been sent. */
typedef struct choice {
    nb_text prompt; /* of a text completion, if it is echoed or has logprobs */
    text_place place;
    bool begun;
    size_t parts, calls;     /* that have begun */
    size_t part, part_bytes; /* where the rest begins */
} choice;

/* The generation's `user`. */
typedef struct completion {
    bool stream_usage, echo;
    bool has_functions; /* the older form of tools, whose replies have a `function_call` */
    choice *choices;    /* one for each answer */
} completion;

extern const reply_writer completion_writer;

#endif
