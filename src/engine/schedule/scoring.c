/* The job's first run, its root, reads the prefix that all its prompts share. It then keeps its sequence, and
 * each prompt is forked from it as soon as a step has room. When a prompt has been read, its branches are
 * forked from it in turn. Where there is no room for a fork, the parent reads that prompt or branch itself,
 * so one sequence is enough. A prompt that is alone is the root's from the start. */
#include "engine/schedule/scoring.h"

#include "engine/schedule/scheduler.h"

#include <pthread.h>

enum { MAX_OUTPUT_VALUES = 1 << 22 };

typedef struct scoring_run {
    nb_run run; /* first, so that each is found from the other */
    enum { SHARED_PREFIX, PROMPT, BRANCH } part;
    size_t prompt;
    size_t path;        /* that its outputs after the trunk belong to */
    size_t next_branch; /* of its prompt's, that it has yet to hand out */
    struct scoring_run *next_unused;
} scoring_run;

typedef struct scoring {
    nb_job job; /* first, as above */
    const nb_prompts *prompts;
    const nb_scoring_plan *plan;
    nb_output_visitor *visit;
    void *user;

    nb_tokens shared_prefix;
    size_t prompts_begun, prompts_ended;
    size_t outputs_taken, output_count; /* over all the prompts */
    scoring_run root;
    scoring_run *unused; /* a list */

    nb_session *session;
    pthread_mutex_t lock; /* for a call that waits while another thread runs its steps */
    pthread_cond_t ended;
    bool has_ended;
} scoring;

static scoring *scoring_of(const nb_run *run) {
    return (scoring *)run->job;
}

static nb_tokens trunk_of(const scoring *work, size_t prompt) {
    nb_tokens whole = work->prompts->items[prompt];
    return (nb_tokens){whole.ids, whole.count - work->plan->lead};
}

/* ---- What a run is to read ---- */

static void set_tokens(scoring_run *own, nb_tokens prefix, nb_tokens suffix, size_t next_output) {
    own->run.prefix = prefix;
    own->run.suffix = suffix;
    own->run.next_output = next_output;
}

static void set_shared_prefix(const scoring *work, scoring_run *own) {
    own->part = SHARED_PREFIX;
    own->run.resume_point = work->shared_prefix.count;
    set_tokens(own, work->shared_prefix, (nb_tokens){0}, work->shared_prefix.count);
}

static void set_prompt(const scoring *work, scoring_run *own, size_t prompt) {
    own->part = PROMPT;
    own->prompt = prompt;
    own->path = work->plan->lead_path;
    own->next_branch = 0;
    own->run.resume_point = work->plan->branch_count ? trunk_of(work, prompt).count : 0;
    set_tokens(own, work->prompts->items[prompt], (nb_tokens){0}, trunk_of(work, prompt).count - 1);
}

static void set_branch(const scoring *work, scoring_run *own, size_t prompt, size_t index) {
    const nb_branch *branch = &work->plan->branches[index];
    size_t shared = work->plan->shared;
    nb_tokens trunk = trunk_of(work, prompt);
    nb_tokens rest = {branch->tokens + shared, branch->last_depth - shared};
    own->prompt = prompt;
    own->path = branch->path;
    set_tokens(own, trunk, rest, trunk.count + branch->first_depth - shared - 1);
}

/* ---- Forks ---- */

/* The first unused run has been told what to read. */
static bool fork_unused(nb_scheduler *scheduler, scoring *work, const scoring_run *parent) {
    scoring_run *child = work->unused;
    child->run.job = &work->job;
    child->run.is_throwaway = true;
    if (!nb_run_fork(scheduler, &parent->run, &child->run))
        return false;
    work->unused = child->next_unused;
    return true;
}

static void finish_fork(nb_scheduler *scheduler, scoring *work, scoring_run *own) {
    nb_run_finish(scheduler, &own->run, 0);
    own->next_unused = work->unused;
    work->unused = own;
}

/* The root has read the shared prefix. It stays until the last prompt ends, so that the prefix stays cached.
 */
static void hand_out_prompts(nb_scheduler *scheduler, nb_run *root) {
    scoring *work = scoring_of(root);
    size_t count = work->prompts->count;
    while (work->prompts_begun < count && work->unused && nb_job_has_room(scheduler, &work->job)) {
        set_prompt(work, work->unused, work->prompts_begun);
        if (!fork_unused(scheduler, work, &work->root))
            break;
        work->prompts_begun++;
    }
    if (work->job.running > 1)
        return;
    if (work->prompts_begun == count) {
        nb_run_finish(scheduler, root, SIZE_MAX);
        return;
    }
    set_prompt(work, &work->root, work->prompts_begun++);
    nb_run_continue(scheduler, root, work->shared_prefix.count);
}

static void hand_out_branches(nb_scheduler *scheduler, scoring *work, scoring_run *own) {
    nb_tokens trunk = trunk_of(work, own->prompt);
    set_tokens(own, trunk, (nb_tokens){0}, trunk.count);
    if (nb_run_continue(scheduler, &own->run, trunk.count) > 0)
        return; /* there was no snapshot to go back to, so the trunk is read again first */
    while (own->next_branch + 1 < work->plan->branch_count && work->unused) {
        work->unused->part = BRANCH;
        work->unused->run.resume_point = 0;
        set_branch(work, work->unused, own->prompt, own->next_branch);
        if (!fork_unused(scheduler, work, own))
            break;
        own->next_branch++;
    }
    set_branch(work, own, own->prompt, own->next_branch++);
    nb_run_continue(scheduler, &own->run, trunk.count);
}

static void end_prompt(nb_scheduler *scheduler, scoring *work, scoring_run *own) {
    work->prompts_ended++;
    if (own != &work->root) {
        finish_fork(scheduler, work, own);
    } else if (work->prompts->count == 1) {
        nb_run_finish(scheduler, &own->run, trunk_of(work, 0).count);
    } else {
        set_shared_prefix(work, own);
        nb_run_continue(scheduler, &own->run, work->shared_prefix.count);
    }
}

static void complete(nb_scheduler *scheduler, nb_run *run) {
    scoring *work = scoring_of(run);
    scoring_run *own = (scoring_run *)run;
    if (own->part == BRANCH)
        finish_fork(scheduler, work, own);
    else if (own->part == PROMPT && own->next_branch < work->plan->branch_count)
        hand_out_branches(scheduler, work, own);
    else if (own->part == PROMPT)
        end_prompt(scheduler, work, own);
}

/* A trunk that is to be read again may turn out to be cached elsewhere. */
static void spawn(nb_scheduler *scheduler, nb_run *run) {
    if (((scoring_run *)run)->part == SHARED_PREFIX)
        hand_out_prompts(scheduler, run);
    else
        complete(scheduler, run);
}

static nb_status take(nb_run *run, const void *outputs, size_t count) {
    scoring *work = scoring_of(run);
    const scoring_run *own = (scoring_run *)run;
    work->outputs_taken += count;
    size_t trunk_length = trunk_of(work, own->prompt).count;
    for (size_t i = 0; i < count; i++) {
        size_t past_trunk = run->next_output + i + 1 - trunk_length;
        const float *row = (const float *)outputs + i * work->plan->width;
        NB_TRY(work->visit(work->user, own->prompt, past_trunk ? own->path : 0,
                           work->plan->shared + past_trunk, row));
    }
    return NB_OK;
}

static bool is_wanted(nb_job *job) {
    nb_session *session = ((scoring *)job)->session;
    const nb_loan *loan = &nb_session_notes_of(session)->loan;
    return !nb_session_is_cancelled(session) && (!loan->is_wanted || loan->is_wanted(loan->user));
}

static void notify(nb_job *job) {
    scoring *work = (scoring *)job;
    if (job->runs)
        return;
    pthread_mutex_lock(&work->lock);
    work->has_ended = true;
    pthread_cond_signal(&work->ended);
    pthread_mutex_unlock(&work->lock);
}

static const nb_job_kind scoring_kind = {.queue = NB_SCORING,
                                         .take = take,
                                         .complete = complete,
                                         .spawn = spawn,
                                         .is_wanted = is_wanted,
                                         .notify = notify};

/* ---- A call ---- */

/* Every prompt keeps the tokens whose outputs are needed. */
static nb_status find_shared_prefix(scoring *work, const nb_session *session) {
    nb_tokens *shared = &work->shared_prefix;
    *shared = work->prompts->items[0];
    for (size_t i = 0; i < work->prompts->count; i++) {
        nb_tokens prompt = work->prompts->items[i];
        NB_TRY(nb_session_check_ids(session, prompt.ids, prompt.count, "token id"));
        shared->count = nb_common_tokens(*shared, (nb_tokens){prompt.ids, trunk_of(work, i).count - 1});
    }
    return NB_OK;
}

static nb_status prepare(scoring *work, nb_session *session, nb_arena *arena) {
    const nb_scoring_plan *plan = work->plan;
    const nb_session_options *settings = nb_session_settings(session);
    NB_TRY(nb_session_check_head(session, plan->head));
    NB_TRY(find_shared_prefix(work, session));

    uint64_t outputs_per_prompt = 1 + plan->lead;
    for (size_t i = 0; i < plan->branch_count; i++)
        outputs_per_prompt += plan->branches[i].last_depth + 1 - plan->branches[i].first_depth;
    work->output_count = outputs_per_prompt * work->prompts->count;
    uint64_t outputs = NB_MIN(work->output_count, settings->batch);
    uint64_t rows = NB_MAX(NB_MIN(outputs, MAX_OUTPUT_VALUES / plan->width), 1);
    work->job.readout = (nb_readout){.rows = (uint32_t)rows,
                                     .head = plan->head,
                                     .select = plan->select,
                                     .select_count = plan->select ? (uint32_t)plan->width : 0,
                                     .logprobs = plan->logprobs,
                                     .values = nb_arena_array(arena, rows * plan->width, sizeof(float))};
    scoring_run *forks = nb_arena_array(arena, settings->sequences, sizeof *forks);
    if (!work->job.readout.values || !forks)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 1; i < settings->sequences; i++) {
        forks[i].next_unused = work->unused;
        work->unused = &forks[i];
    }

    work->root.run.job = &work->job;
    if (work->prompts->count == 1)
        set_prompt(work, &work->root, work->prompts_begun++);
    else
        set_shared_prefix(work, &work->root);
    return NB_OK;
}

/* With no total, branches are reported only if they take several steps, so that those can be cancelled. */
static nb_status report_progress(const scoring *work, const nb_session *session, size_t steps) {
    const nb_prompts *prompts = work->prompts;
    if (prompts->total)
        return nb_session_report(session, "scoring", prompts->done_before + work->prompts_ended,
                                 prompts->total);
    if (steps == 1 && !work->job.runs)
        return NB_OK;
    return nb_session_report(session, "reading", work->outputs_taken, work->output_count);
}

static nb_status run_job(scoring *work, nb_session *session, nb_scheduler *scheduler) {
    nb_scheduler_add(scheduler, &work->root.run);
    if (!work->prompts->total)
        nb_scheduler_read(scheduler, &work->root.run); /* a failure stays in the job */
    for (size_t steps = 1; work->job.runs; steps++) {
        nb_scheduler_step(scheduler);
        if (work->job.status == NB_OK)
            nb_job_fail(&work->job, report_progress(work, session, steps));
    }
    return nb_job_status(&work->job);
}

static nb_status await_job(scoring *work, const nb_session_notes *notes) {
    nb_scheduler_add(notes->scheduler, &work->root.run);
    notes->loan.wake(notes->loan.user);
    pthread_mutex_lock(&work->lock);
    while (!work->has_ended)
        pthread_cond_wait(&work->ended, &work->lock);
    pthread_mutex_unlock(&work->lock);
    return nb_job_status(&work->job);
}

static void clear_others(nb_session *session) {
    for (uint32_t i = 1; i < nb_session_settings(session)->sequences; i++)
        nb_session_truncate(session, i, 0);
}

static nb_status run_alone(scoring *work, nb_session *session) {
    nb_scheduler *scheduler;
    NB_TRY(nb_scheduler_create(session, 0, nb_session_settings(session)->sequences, &scheduler));
    clear_others(session);
    nb_status status = run_job(work, session, scheduler);
    nb_scheduler_free(scheduler, NULL);
    clear_others(session);
    return status;
}

nb_status nb_run_prompts(nb_session *session, const nb_prompts *prompts, const nb_scoring_plan *plan,
                         nb_output_visitor *visit, void *user) {
    if (!prompts->count)
        return NB_OK;
    const nb_session_notes *notes = nb_session_notes_of(session);
    scoring work = {.job = {.kind = &scoring_kind, .origin = notes->origin},
                    .prompts = prompts,
                    .plan = plan,
                    .visit = visit,
                    .user = user,
                    .session = session,
                    .lock = PTHREAD_MUTEX_INITIALIZER,
                    .ended = PTHREAD_COND_INITIALIZER};
    nb_arena arena = {0};
    nb_status status = prepare(&work, session, &arena);
    if (status == NB_OK && notes->loan.wake)
        status = await_job(&work, notes);
    else if (status == NB_OK)
        status = notes->scheduler ? run_job(&work, session, notes->scheduler) : run_alone(&work, session);
    nb_arena_free(&arena);
    return status;
}

typedef struct search {
    size_t width;
    int32_t likeliest;
} search;

static nb_status find_likeliest(void *user, size_t prompt, size_t path, size_t depth, const float *logits) {
    (void)prompt, (void)path, (void)depth;
    search *found = user;
    for (size_t token = 1; token < found->width; token++)
        if (logits[token] > logits[found->likeliest])
            found->likeliest = (int32_t)token;
    return nb_check_logits(logits, found->width);
}

nb_status nb_likeliest_after(nb_session *session, nb_tokens prompt, int32_t *token) {
    NB_TRY(nb_check_fit(session, prompt.count, 0));
    search found = {.width = nb_session_vocabulary(session)};
    nb_scoring_plan plan = {.head = NB_HEAD_VOCABULARY, .width = found.width};
    NB_TRY(
        nb_run_prompts(session, &(nb_prompts){.items = &prompt, .count = 1}, &plan, find_likeliest, &found));
    *token = found.likeliest;
    return NB_OK;
}
