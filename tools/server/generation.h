/* What every generating route translates its request into, and the one loop that runs it.
 *
 * A route calls new_generation, fills in what was asked, and calls run_generation. The loop gathers the
 * engine's pieces into answers, and has the route's writer put them into the route's own words. */
#ifndef NIBBLE_SERVER_GENERATION_H
#define NIBBLE_SERVER_GENERATION_H

#include "exchange.h"

typedef enum part_kind { REASONING_PART, TEXT_PART, CALL_PART } part_kind;

/* A stretch of an answer that is of one kind. Each call is a part of its own. */
typedef struct answer_part {
    part_kind kind;
    growing_text text;     /* so far; of a call, its arguments */
    nb_text call_id, name; /* of a call; each is followed by a NUL */
} answer_part;

/* One reply of the model. */
typedef struct answer {
    answer_part *parts; /* in the order in which they came; none if the model said nothing */
    size_t part_count;
    nb_finish finish; /* NB_FINISH_NONE until it is over */
    nb_text stop;     /* with NB_FINISH_STOP, the string that was met */
    event *scored;    /* with `logprobs`, the events of its tokens. See drop_scored */

    /* The loop's own. */
    listener listener;
    size_t tokens, reasoning_tokens;
    event *last_scored;
} answer;

/* A prompt counts once, however many copies it has. */
typedef struct token_counts {
    size_t prompt, cached;       /* `prompt` includes `cached` */
    size_t generated, reasoning; /* `generated` includes `reasoning` */
} token_counts;

typedef struct generation generation;

/* A route's words. For a stream each hook calls begin_reply and send_event as often as it needs, and any may
 * be NULL. They are called in the order of the fields. */
typedef struct reply_writer {
    /* Without `stream`, only this is called, once all answers are over. It calls begin_reply. */
    void (*whole)(exchange *request, generation *run);

    /* With the first token, so the counts of its prompt are known. */
    void (*begin)(exchange *request, generation *run);
    /* These three are about the answer's last part. It is empty when it opens, and has `added` by the time
     * that it is extended. It is closed when another opens or the answer has its `finish`. */
    void (*open_part)(exchange *request, generation *run, const answer *of);
    void (*extend_part)(exchange *request, generation *run, const answer *of, nb_text added);
    void (*close_part)(exchange *request, generation *run, const answer *of);
    /* After all that one generated token did to its answer. */
    void (*token)(exchange *request, generation *run, answer *of);
    void (*end)(exchange *request, generation *run);
    /* In place of whatever was still to come, even `begin`. If NULL, the last event is the route's error. */
    void (*fail)(exchange *request, generation *run, const refusal *cause);
    /* At any time before those two, when the stream has long been silent. */
    void (*ping)(exchange *request, generation *run);
} reply_writer;

struct generation {
    /* What is asked. Whatever it points to must last as long as the request, as `allocate`'s memory does. */
    nb_prompt *prompts; /* one, zeroed but for its size, unless the route puts others here */
    size_t prompt_count;
    size_t copies;               /* answers to each prompt: 1 */
    nb_generate_options options; /* the model's */
    nb_request wishes;           /* a route sets only its fields about logprobs */
    bool prompt_only;            /* the one token that the engine picks is left out */
    bool hides_reasoning;        /* the model may reason, but no part has it */
    bool stream;
    const char *constraint_field; /* of the body: the one that gave the schema or the regular expression */

    const reply_writer *writer;
    void *user; /* the writer's own */

    /* What has come of it. */
    char id[32];     /* hexadecimal digits that no other request has */
    int64_t created; /* in seconds since 1970 */
    answer *answers; /* prompt after prompt, each with its copies */
    size_t answer_count;
    token_counts usage;

    /* The loop's own. */
    job work;
    bool begun;
    size_t scored_bytes;
};

/* NULL after a refusal. The request frees it. */
generation *new_generation(exchange *request, const reply_writer *writer);
/* Refuses the fields that only other routes read, and then replies, unless the request has been refused. */
void run_generation(exchange *request, generation *run);
/* The tokens of the first prompt, for a route that only counts. It stands in the place of run_generation. */
size_t count_prompt_tokens(exchange *request, const generation *run);

/* A call's arguments, parsed. NULL if they were cut short. Free them with yyjson_doc_free. */
yyjson_doc *read_arguments(exchange *request, const answer_part *call);

/* For a writer that has put the answer's scored events into its reply. */
void drop_scored(exchange *request, generation *run, answer *of);

static inline answer_part *last_part(const answer *of) {
    return &of->parts[of->part_count - 1];
}

/* Whether a limit ended it. */
static inline bool was_cut(const answer *of) {
    return of->finish == NB_FINISH_MAX_TOKENS || of->finish == NB_FINISH_CONTEXT;
}

#endif
