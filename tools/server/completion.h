/* A request for chat or text completions: completion.c reads and starts it, and answers.c writes the reply.
 */
#ifndef NIBBLE_SERVER_COMPLETION_H
#define NIBBLE_SERVER_COMPLETION_H

#include "logprobs.h"

typedef struct choice {
    listener answer;
    nb_text prompt; /* of a text completion, if it is echoed or has logprobs */
    char *own_prompt;
    text_place place;
    bool begun;

    /* What has come and is not yet sent. */
    struct unsent_text {
        char *data;
        size_t length, capacity;
    } text, reasoning;
    event *scored, *last_scored; /* the events whose logprobs are wanted */
    nb_finish finish;
} choice;

typedef struct completion {
    job work;
    bool chat, stream, stream_usage, echo, logprobs;
    bool prompt_only; /* max_tokens is 0: the one token that the engine picks is left out */
    size_t copies;    /* choices for each prompt */
    size_t echo_bytes;
    char id[48];
    int64_t created;
    size_t prompt_tokens, cached_tokens, completion_tokens;
    size_t count;
    choice choices[];
} completion;

/* The request's state is a completion that has started. */
void reply_whole(exchange *request);
bool reply_in_events(exchange *request, FILE *to);

#endif
