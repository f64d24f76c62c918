/* What the scheduler runs.
 *
 * A job is one request of some kind: an answer to generate, or prompts to score or embed. It is made of runs.
 * A run is some tokens to be read in a sequence of its own, with outputs wanted for the last of them. A run
 * can always start again from its tokens, so the scheduler may take its sequence away at any step. */
#ifndef NB_ENGINE_SCHEDULE_JOB_H
#define NB_ENGINE_SCHEDULE_JOB_H

#include "base/error.h"
#include "engine/schedule/reuse.h"
#include "engine/session/step.h"

#include <sys/queue.h>

typedef struct nb_scheduler nb_scheduler;
typedef struct nb_job nb_job;

/* Each has its own sequences, so that neither keeps the other waiting for one. */
typedef enum nb_queue { NB_GENERATING, NB_SCORING, NB_QUEUES } nb_queue;

enum { NB_BRIEF_ANSWER_TOKENS = 64 };

typedef struct nb_run {
    nb_job *job;
    nb_tokens prefix, suffix;  /* its tokens, end to end; their ids are checked, and they fit the context */
    size_t next_output;        /* the first position whose output has not been taken */
    size_t resume_point;       /* how many of its tokens a later run is expected to go on from; or 0 */
    bool is_throwaway;         /* nothing of it outlasts its job, so it needs no other snapshots */
    double constraint_seconds; /* that its constraint has taken since the scheduler last looked */
    bool is_brief;             /* an answer of no more than those */

    /* The scheduler's. */
    TAILQ_ENTRY(nb_run) link;
    uint64_t arrival; /* a number that rises with each new run */
    uint32_t sequence;
    size_t expected_tokens; /* while it waits: those that it will have to read, or 0 if that is not known */
    size_t backlog;         /* its unread tokens, but for the one that an answer is sure of */
    size_t share;           /* of those, the ones that the step being filled gives it */
    bool takes_part;        /* in that step */
    size_t reused;          /* tokens that it found cached when it first ran */
    size_t tokens_read;     /* in steps that have been collected */
    size_t guest_until;     /* it has borrowed a sequence, until it is this long */
    size_t alone_until;     /* it has steps to itself until this many are read, as a shared one failed */
    bool has_completed;     /* it has had all its tokens read, at least once */
    double mask_debt, last_mask_time; /* see pacing.c */
} nb_run;

typedef TAILQ_HEAD(nb_run_list, nb_run) nb_run_list;

/* What the scheduler asks of a kind of job. */
typedef struct nb_job_kind {
    nb_queue queue;
    /* NB_GENERATING alone. How to pick a token from the output at a position. */
    nb_sample_request (*sample)(nb_run *run, size_t position);
    /* May be NULL. Fills in the mask that `sample` named, while a GPU runs the step. */
    nb_status (*make_mask)(nb_run *run);
    /* Takes the outputs from `next_output` on: samples, or rows of the job's readout. They last until the
     * next step is collected. */
    nb_status (*take)(nb_run *run, const void *outputs, size_t count);
    /* All the run's tokens have been read. It gets others, is finished, or is left to `spawn`. */
    void (*complete)(nb_scheduler *scheduler, nb_run *run);
    /* NB_SCORING alone. Asked before each step of a run that has nothing to read. It may fork; and if it is
     * its job's only run with a sequence, it must get other tokens or be finished. */
    void (*spawn)(nb_scheduler *scheduler, nb_run *run);
    /* May be NULL. Asked before each step. */
    bool (*is_wanted)(nb_job *job);
    /* May be NULL. Called after each step, while a GPU runs the next. Once the job has ended, that call is
     * the last, and may free it. */
    void (*notify)(nb_job *job);
} nb_job_kind;

struct nb_job {
    const nb_job_kind *kind;
    nb_origin *origin;  /* NULL in a caller's own session, where all may be reused */
    const void *group;  /* as in nb_request */
    nb_readout readout; /* NB_SCORING alone. Its `rows` are the most that a step may give */

    /* The scheduler's. */
    TAILQ_ENTRY(nb_job) link;
    uint64_t arrival; /* its first run's */
    size_t backlog;   /* over its running runs */
    size_t runs;      /* unfinished ones; with none, the job has ended */
    size_t running;   /* of those, the ones that have a sequence */
    nb_status status;
    char message[NB_MESSAGE_BYTES];
};

static inline size_t nb_run_length(const nb_run *run) {
    return run->prefix.count + run->suffix.count;
}

/* ---- For a kind's `complete` and `spawn` ---- */

/* The run has other tokens now, of which the first `kept` are as before. Returns how many it has to read. */
size_t nb_run_continue(nb_scheduler *scheduler, nb_run *run, size_t kept);
/* Starts a run whose tokens go on from all of its parent's. Returns false if there is no room for it. */
bool nb_run_fork(nb_scheduler *scheduler, const nb_run *parent, nb_run *child);
/* Its first `kept` tokens stay cached. */
void nb_run_finish(nb_scheduler *scheduler, nb_run *run, size_t kept);
/* Whether the job leaves unfilled some of its equal share of a step. */
bool nb_job_has_room(const nb_scheduler *scheduler, const nb_job *job);

#endif
