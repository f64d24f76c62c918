/* Continuous batching. The roster says which runs have a sequence, and step.c how many tokens each reads.
 *
 * While a GPU decodes, the next step is submitted before the jobs hear of the last, so that the two overlap.
 */
#include "engine/schedule/scheduler.h"

#include "engine/schedule/roster.h"
#include "engine/schedule/step.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct nb_scheduler {
    nb_session *session;
    nb_arena arena;
    nb_roster roster;
    nb_scheduled_step step;
    bool in_flight; /* the step is submitted, and not yet collected */
    TAILQ_HEAD(, nb_job) jobs;

    pthread_mutex_t lock;
    nb_run_list arrived; /* the only thing that the lock guards */
};

static nb_sequence *sequence_of(const nb_scheduler *scheduler, const nb_run *run) {
    return nb_session_sequence(scheduler->session, run->sequence);
}

/* ---- For the kinds of job ---- */

size_t nb_run_continue(nb_scheduler *scheduler, nb_run *run, size_t kept) {
    return nb_roster_continue(&scheduler->roster, run, kept);
}

bool nb_run_fork(nb_scheduler *scheduler, const nb_run *parent, nb_run *child) {
    bool has_started = nb_roster_fork(&scheduler->roster, parent, child);
    child->job->runs += has_started;
    return has_started;
}

void nb_run_finish(nb_scheduler *scheduler, nb_run *run, size_t kept) {
    run->job->runs--;
    nb_roster_stop(&scheduler->roster, run, kept);
}

bool nb_job_has_room(const nb_scheduler *scheduler, const nb_job *job) {
    return nb_roster_has_room(&scheduler->roster, job);
}

/* ---- Failures ---- */

void nb_job_fail(nb_job *job, nb_status status) {
    if (status == NB_OK || job->status != NB_OK)
        return;
    job->status = status;
    snprintf(job->message, sizeof job->message, "%s", nb_error_message());
}

nb_status nb_job_status(const nb_job *job) {
    return job->status == NB_OK ? NB_OK : NB_FAIL(job->status, "%s", job->message);
}

static void drop_failed_runs(nb_scheduler *scheduler) {
    for (nb_run *run = TAILQ_FIRST(&scheduler->roster.running), *next; run; run = next) {
        next = TAILQ_NEXT(run, link);
        if (run->job->status != NB_OK)
            nb_run_finish(scheduler, run, SIZE_MAX);
    }
    for (nb_run *run = TAILQ_FIRST(&scheduler->roster.waiting), *next; run; run = next) {
        next = TAILQ_NEXT(run, link);
        if (run->job->status != NB_OK) {
            TAILQ_REMOVE(&scheduler->roster.waiting, run, link);
            run->job->runs--;
        }
    }
}

/* ---- Before a step ---- */

static void take_arrivals(nb_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    for (nb_run *run; (run = TAILQ_FIRST(&scheduler->arrived));) {
        TAILQ_REMOVE(&scheduler->arrived, run, link);
        TAILQ_INSERT_TAIL(&scheduler->jobs, run->job, link);
        nb_roster_add(&scheduler->roster, run);
    }
    pthread_mutex_unlock(&scheduler->lock);
}

static void cancel_unwanted_jobs(nb_scheduler *scheduler) {
    for (nb_job *job = TAILQ_FIRST(&scheduler->jobs); job; job = TAILQ_NEXT(job, link))
        if (job->runs && job->kind->is_wanted && !job->kind->is_wanted(job))
            nb_job_fail(job, NB_FAIL(NB_ERROR_CANCELLED, "the request was cancelled"));
}

static void spawn_runs(nb_scheduler *scheduler) {
    for (nb_run *run = TAILQ_FIRST(&scheduler->roster.running), *next; run; run = next) {
        next = TAILQ_NEXT(run, link);
        if (nb_unread_tokens(sequence_of(scheduler, run)) == 0)
            run->job->kind->spawn(scheduler, run);
    }
}

/* The step is left empty only if there are no runs. */
static void plan_step(nb_scheduler *scheduler) {
    take_arrivals(scheduler);
    cancel_unwanted_jobs(scheduler);
    drop_failed_runs(scheduler);
    nb_roster *roster = &scheduler->roster;
    do {
        nb_roster_recount(roster);
        nb_roster_make_room(roster);
        nb_roster_admit(roster);
        spawn_runs(scheduler);
        nb_roster_recount(roster);
        nb_roster_make_room(roster);
        nb_step_fill(&scheduler->step, &roster->running);
    } while (!scheduler->step.plan.input_count && (roster->running_count || !TAILQ_EMPTY(&roster->waiting)));
}

/* What the step wrote for a run may be damaged, so none of its sequence is kept. */
static void fail_run(nb_scheduler *scheduler, nb_run *run, nb_status status) {
    nb_job_fail(run->job, status);
    nb_run_finish(scheduler, run, 0);
}

static void fail_step(nb_scheduler *scheduler, nb_status status) {
    for (size_t i = 0; i < scheduler->step.plan.input_count; i++)
        fail_run(scheduler, scheduler->step.runs[i], status);
}

/* Returns how many runs are in the step. */
static size_t submit_step(nb_scheduler *scheduler) {
    plan_step(scheduler);
    const nb_step_plan *plan = &scheduler->step.plan;
    nb_status status = plan->input_count ? nb_session_submit(scheduler->session, plan) : NB_OK;
    if (status != NB_OK)
        fail_step(scheduler, status);
    scheduler->in_flight = plan->input_count && status == NB_OK;
    return plan->input_count;
}

/* ---- After a step ---- */

/* One run's values can fail a step. To find whose, each run reads those tokens again by itself. */
static void retry_alone(nb_scheduler *scheduler) {
    const nb_scheduled_step *step = &scheduler->step;
    for (size_t i = 0; i < step->plan.input_count; i++) {
        nb_run *run = step->runs[i];
        run->alone_until = sequence_of(scheduler, run)->cached;
        nb_cache_refill(&scheduler->roster.cache, run, run->alone_until - step->inputs[i].tokens);
    }
}

static void advance_run(nb_scheduler *scheduler, nb_run *run, nb_step_input input, const void *outputs) {
    const nb_job_kind *kind = run->job->kind;
    const nb_sequence *sequence = sequence_of(scheduler, run);
    bool is_complete = nb_unread_tokens(sequence) == 0;
    nb_status status = nb_job_status(run->job);
    if (status == NB_OK && input.outputs)
        status = kind->take(run, outputs, input.outputs);
    nb_pacing_count(&scheduler->step.pacing, run);
    run->next_output += input.outputs;
    run->tokens_read += input.tokens;
    run->has_completed |= is_complete;
    if (sequence->cached >= run->alone_until)
        run->alone_until = 0;
    if (status != NB_OK)
        fail_run(scheduler, run, status);
    else if (is_complete)
        kind->complete(scheduler, run);
}

static void make_masks(const nb_scheduled_step *step) {
    for (size_t i = 0; i < step->plan.input_count; i++) {
        nb_run *run = step->runs[i];
        if (step->inputs[i].outputs && run->job->kind->make_mask)
            nb_job_fail(run->job, run->job->kind->make_mask(run));
    }
}

static void collect_step(nb_scheduler *scheduler) {
    const nb_scheduled_step *step = &scheduler->step;
    scheduler->in_flight = false;
    make_masks(step);
    nb_status status = nb_session_collect(scheduler->session);
    if (status != NB_OK) {
        if (step->plan.input_count > 1)
            retry_alone(scheduler);
        else
            fail_step(scheduler, status);
        return;
    }
    nb_roster_recount(&scheduler->roster);
    for (size_t i = 0; i < step->plan.input_count; i++)
        advance_run(scheduler, step->runs[i], step->inputs[i], step->outputs[i]);
}

static void notify_jobs(nb_scheduler *scheduler) {
    for (nb_job *job = TAILQ_FIRST(&scheduler->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!job->runs)
            TAILQ_REMOVE(&scheduler->jobs, job, link);
        if (job->kind->notify)
            job->kind->notify(job);
    }
}

/* Submitting keeps the jobs waiting for their news, and is brief only on a GPU. Even there, the first token
 * after a long prompt is worth more than the overlap. */
static bool submits_ahead(const nb_scheduler *scheduler) {
    const nb_step_plan *last = &scheduler->step.plan;
    for (size_t i = 0; i < last->input_count; i++)
        if (last->inputs[i].tokens > 1)
            return false;
    return nb_device_is_gpu(nb_session_model(scheduler->session)->device);
}

size_t nb_scheduler_step(nb_scheduler *scheduler) {
    size_t runs = scheduler->in_flight ? scheduler->step.plan.input_count : submit_step(scheduler);
    if (scheduler->in_flight) {
        collect_step(scheduler);
        if (submits_ahead(scheduler))
            submit_step(scheduler);
    }
    notify_jobs(scheduler);
    return runs;
}

nb_status nb_scheduler_read(nb_scheduler *scheduler, nb_run *run) {
    nb_job *job = run->job;
    size_t length = nb_run_length(run);
    for (size_t steps = 1; job->runs && job->status == NB_OK && !run->has_completed; steps++) {
        nb_scheduler_step(scheduler);
        size_t total = length - run->reused;
        size_t done = NB_MIN(run->tokens_read, total);
        bool takes_several_steps = steps > 1 || !run->has_completed;
        if (job->status == NB_OK && total > 0 && takes_several_steps)
            nb_job_fail(job, nb_session_report(scheduler->session, "reading", done, total));
    }
    return nb_job_status(job);
}

/* ---- The scheduler itself ---- */

static nb_status build(nb_scheduler *scheduler, uint32_t answers, uint32_t scorers) {
    pthread_mutex_init(&scheduler->lock, NULL);
    TAILQ_INIT(&scheduler->arrived);
    TAILQ_INIT(&scheduler->jobs);
    NB_TRY(nb_roster_create(&scheduler->roster, scheduler->session, answers, scorers, &scheduler->arena));
    return nb_step_create(&scheduler->step, scheduler->session, answers, scorers, &scheduler->arena);
}

nb_status nb_scheduler_create(nb_session *session, uint32_t answers, uint32_t scorers, nb_scheduler **made) {
    nb_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return NB_FAIL_MEMORY();
    scheduler->session = session;
    nb_status status = build(scheduler, answers, scorers);
    if (status == NB_OK)
        *made = scheduler;
    else
        nb_scheduler_free(scheduler, NULL);
    return status;
}

static void undo_step(nb_scheduler *scheduler) {
    const nb_scheduled_step *step = &scheduler->step;
    nb_session_collect(scheduler->session);
    for (size_t i = 0; i < step->plan.input_count; i++) {
        size_t cached_before = sequence_of(scheduler, step->runs[i])->cached - step->inputs[i].tokens;
        nb_run_finish(scheduler, step->runs[i], cached_before);
    }
}

void nb_scheduler_free(nb_scheduler *scheduler, void (*free_job)(nb_job *job)) {
    if (!scheduler)
        return;
    if (scheduler->in_flight)
        undo_step(scheduler);
    while (!TAILQ_EMPTY(&scheduler->roster.running))
        nb_run_finish(scheduler, TAILQ_FIRST(&scheduler->roster.running), SIZE_MAX);
    take_arrivals(scheduler);
    for (nb_job *job = TAILQ_FIRST(&scheduler->jobs), *next; job && free_job; job = next) {
        next = TAILQ_NEXT(job, link);
        free_job(job);
    }
    nb_roster_free(&scheduler->roster);
    pthread_mutex_destroy(&scheduler->lock);
    nb_arena_free(&scheduler->arena);
    free(scheduler);
}

void nb_scheduler_add(nb_scheduler *scheduler, nb_run *run) {
    run->job->runs = 1;
    pthread_mutex_lock(&scheduler->lock);
    TAILQ_INSERT_TAIL(&scheduler->arrived, run, link);
    pthread_mutex_unlock(&scheduler->lock);
}
