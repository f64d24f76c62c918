/* The one thread that runs the model, and the jobs that connections give it. */
#ifndef NIBBLE_SERVER_WORKER_H
#define NIBBLE_SERVER_WORKER_H

#include "digest.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MESSAGE_BYTES = 512 };

/* An nb_event that outlives its call. From malloc, with its texts. */
typedef struct event {
    struct event *next;
    size_t choice;
    bool in_prompt;
    nb_piece piece;
    nb_logprob token;
    size_t cached_tokens;
    size_t top_count;
    nb_logprob top[];
} event;

/* Cached tokens pass only between requests that agree in all of this. Each part has a place and a size of its
 * own, so no two different sets of parts look alike. One that is absent is zeros. */
typedef struct cache_scope {
    digest api_key, user, user_id, safety_identifier, cache_salt, prompt_cache_key;
} cache_scope;

typedef nb_status scoring_call(nb_session *session, void *argument);

/* What one request has the worker do: some answers, or one scoring call. */
typedef struct job {
    struct worker *engine;
    int socket;    /* the client's, which is watched */
    int bell;      /* an eventfd */
    bool eager;    /* ring it for each event, and not only for the last */
    size_t places; /* in the queue, that are taken for parts not yet begun */
    cache_scope scope;
    atomic_bool abandoned;

    pthread_mutex_t lock; /* for the fields below */
    size_t unfinished;
    event *first, **last;
    size_t event_bytes;
    nb_status status; /* the first failure, which abandons the job */
    char message[MESSAGE_BYTES];
} job;

/* One answer of a job. */
typedef struct listener {
    job *work;
    size_t choice;
} listener;

typedef enum counter {
    IN_FLIGHT,
    RUNNING,
    REQUESTS,
    REFUSED,
    CANCELLED,
    STEPS,
    PROMPT_TOKENS,
    CACHED_TOKENS,
    GENERATED_TOKENS,
    COUNTERS
} counter;

typedef struct worker {
    const nb_model *model;
    const nb_tokenizer *tokenizer;
    nb_generate_options sampling; /* what a request gets where it says nothing */
    bool can_think;
    nb_session_options settings;
    nb_batcher *batcher;
    uint32_t queue; /* how many may wait for a sequence */
    _Atomic uint64_t counts[COUNTERS];

    pthread_t thread;

    pthread_mutex_t lock; /* for the fields below */
    pthread_cond_t changed;
    bool woken, stopping;
} worker;

/* Set the model, settings, batcher and queue first. Reports its own failure. */
bool start_worker(worker *engine);
/* All jobs must have ended. */
void stop_worker(worker *engine);

/* Takes places in the queue for `parts` answers or scoring calls. Returns NULL, or why it cannot; then there
 * is nothing to end. */
const char *begin_job(job *work, worker *engine, int socket, const cache_scope *scope, size_t parts,
                      bool eager);
/* Sets the callbacks and the scope of `wishes`. The listener must last until the job has ended. */
nb_status add_answer(listener *answer, const nb_prompt *prompt, const nb_generate_options *options,
                     nb_request wishes);
/* Makes the call on this thread, while the worker runs its steps. The job is then over. */
void run_scoring(job *work, scoring_call *score, void *argument);
bool client_has_left(const job *work);
/* Waits until the job is over or, if it is eager, has events, and takes those. It gives up after that many
 * milliseconds, unless they are -1. A client that leaves fails the job. Once this returns true the job is
 * over, and its status may be read. */
bool await_job(job *work, int milliseconds, event **events);
void free_events(event *events);
/* Stops what is left of the job, and waits for that. */
void end_job(job *work);

#endif
