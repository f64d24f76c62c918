#include "engine/schedule/step.h"

#include "engine/session/session.h"

#include <stdlib.h>

enum {
    PROMPT_SAMPLES = 511,  /* outputs in a step for the logprobs of prompts, beyond one for each answer */
    BRIEF_CPU_TOKENS = 64, /* enough for a CPU's products to run near their best speed */
};

/* Experts each see only their part of a step's tokens, so they need that many more. */
static uint32_t brief_tokens(const nb_session *session) {
    const nb_model *model = nb_session_model(session);
    uint32_t batch = nb_session_settings(session)->batch;
    if (nb_device_is_gpu(model->device))
        return batch;
    uint64_t sparsity = model->info.weight_bytes / NB_MAX(model->info.decode_bytes, 1);
    return (uint32_t)NB_MIN(BRIEF_CPU_TOKENS * NB_MAX(sparsity, 1), batch);
}

nb_status nb_step_create(nb_scheduled_step *step, nb_session *session, uint32_t answers, uint32_t scorers,
                         nb_arena *arena) {
    size_t runs = answers + scorers;
    uint32_t max_samples = answers ? answers + PROMPT_SAMPLES : 0;
    *step = (nb_scheduled_step){.session = session,
                                .brief_tokens = brief_tokens(session),
                                .readouts = nb_arena_array(arena, scorers + 1, sizeof *step->readouts),
                                .by_backlog = (nb_run **)nb_arena_array(arena, runs, sizeof(nb_run *)),
                                .inputs = nb_arena_array(arena, runs, sizeof *step->inputs),
                                .runs = (nb_run **)nb_arena_array(arena, runs, sizeof(nb_run *)),
                                .outputs = (const void **)nb_arena_array(arena, runs, sizeof *step->outputs),
                                .max_samples = max_samples,
                                .requests = nb_arena_array(arena, max_samples, sizeof *step->requests),
                                .samples = nb_arena_array(arena, max_samples, sizeof *step->samples)};
    bool allocated = step->readouts && step->by_backlog && step->inputs && step->runs && step->outputs &&
                     step->requests && step->samples;
    return allocated ? NB_OK : NB_ERROR_MEMORY;
}

static bool is_answer(const nb_run *run) {
    return run->job->kind->queue == NB_GENERATING;
}

/* ---- Who takes part ---- */

static bool has_tokens_to_read(nb_session *session, const nb_run *run) {
    return nb_unread_tokens(nb_session_sequence(session, run->sequence)) > 0;
}

static const nb_run *find_run_to_go_alone(nb_session *session, const nb_run_list *running) {
    for (const nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link))
        if (nb_session_sequence(session, run->sequence)->cached < run->alone_until &&
            has_tokens_to_read(session, run))
            return run;
    return NULL;
}

/* A job's runs come together, oldest first. */
static int by_backlog(const void *left, const void *right) {
    const nb_run *a = *(nb_run *const *)left, *b = *(nb_run *const *)right;
    if (a->job->backlog != b->job->backlog)
        return a->job->backlog < b->job->backlog ? -1 : 1;
    if (a->job != b->job)
        return a->job->arrival < b->job->arrival ? -1 : 1;
    return a->arrival < b->arrival ? -1 : 1;
}

/* Lists them, and returns how many are answers. */
static size_t choose_runs(nb_scheduled_step *step, const nb_run_list *running) {
    const nb_run *alone = find_run_to_go_alone(step->session, running);
    nb_pacing_choose(&step->pacing, running);
    size_t answers = 0;
    step->run_count = 0;
    for (nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link)) {
        bool is_let_in = alone ? run == alone : !nb_pacing_holds(&step->pacing, run);
        run->takes_part = is_let_in && has_tokens_to_read(step->session, run);
        run->share = 0;
        if (run->takes_part)
            step->by_backlog[step->run_count++] = run;
        answers += run->takes_part && is_answer(run);
    }
    qsort((void *)step->by_backlog, step->run_count, sizeof(nb_run *), by_backlog);
    return answers;
}

/* ---- Their shares ---- */

/* With a short job in it, a step takes only a few tokens of the long ones. Beside answers that may go on for
 * long it takes twice as many, which wastes less. */
static size_t limit_for_short_jobs(const nb_scheduled_step *step) {
    size_t runs = 0, tokens = 0;
    bool is_urgent = false;
    for (; runs < step->run_count && step->by_backlog[runs]->job->backlog <= step->brief_tokens; runs++) {
        const nb_run *run = step->by_backlog[runs];
        tokens += run->backlog;
        is_urgent |= run->is_brief || !is_answer(run);
    }
    return runs ? tokens + (is_urgent ? 1 : 2) * (size_t)step->brief_tokens : SIZE_MAX;
}

/* Returns how many of them it takes. */
static size_t grant(nb_run *run, size_t tokens) {
    size_t taken = run->takes_part ? NB_MIN(tokens, run->backlog - run->share) : 0;
    run->share += taken;
    return taken;
}

static void share_tokens(nb_scheduled_step *step, const nb_run_list *running, size_t tokens) {
    size_t for_oldest = tokens / 2, for_shortest = tokens - for_oldest;
    for (size_t i = 0; i < step->run_count; i++)
        for_shortest -= grant(step->by_backlog[i], for_shortest);
    for_oldest += for_shortest;
    for (nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link))
        for_oldest -= grant(run, for_oldest);
}

/* ---- Inputs and readouts ---- */

/* The run's next tokens, within both limits. What its outputs keep it from using is left to the next run. */
static nb_step_input next_input(nb_scheduled_step *step, const nb_run *run, size_t max_outputs) {
    const nb_sequence *sequence = nb_session_sequence(step->session, run->sequence);
    size_t max_tokens = is_answer(run) + run->share + step->unused_tokens;
    size_t end_by_tokens = sequence->cached + NB_MIN(nb_unread_tokens(sequence), max_tokens);
    size_t end_by_outputs = run->next_output + max_outputs;
    size_t end = NB_MIN(end_by_tokens, end_by_outputs);
    size_t outputs = end > run->next_output ? end - run->next_output : 0;
    step->unused_tokens = max_tokens - (end - sequence->cached);
    return (nb_step_input){run->sequence, (uint32_t)(end - sequence->cached), (uint32_t)outputs};
}

static void add_input(nb_scheduled_step *step, nb_run *run, nb_step_input input, const void *outputs) {
    size_t index = step->plan.input_count++;
    step->inputs[index] = input;
    step->runs[index] = run;
    step->outputs[index] = outputs;
}

static void add_readout(nb_scheduled_step *step, nb_readout readout) {
    if (readout.rows)
        step->readouts[step->plan.readout_count++] = readout;
}

/* Each gets an output, and they share the spare ones. */
static void add_answers(nb_scheduled_step *step, const nb_run_list *running, size_t answers) {
    nb_readout readout = {.head = NB_HEAD_VOCABULARY, .requests = step->requests, .samples = step->samples};
    size_t spare_outputs = step->max_samples - answers;
    for (nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link)) {
        if (!run->takes_part || !is_answer(run))
            continue;
        nb_step_input input = next_input(step, run, 1 + spare_outputs);
        add_input(step, run, input, step->samples + readout.rows);
        for (size_t i = 0; i < input.outputs; i++)
            step->requests[readout.rows++] = run->job->kind->sample(run, run->next_output + i);
        spare_outputs -= input.outputs ? input.outputs - 1 : 0;
    }
    add_readout(step, readout);
}

/* The runs are all those of one job. */
static void add_scoring(nb_scheduled_step *step, nb_run *const *runs, size_t count) {
    const nb_readout *wanted = &runs[0]->job->readout;
    size_t width = nb_readout_width(&nb_session_model(step->session)->transformer, wanted);
    nb_readout readout = *wanted;
    readout.rows = 0;
    for (size_t i = 0; i < count; i++) {
        nb_step_input input = next_input(step, runs[i], wanted->rows - readout.rows);
        if (input.tokens)
            add_input(step, runs[i], input, readout.values + readout.rows * width);
        readout.rows += input.outputs;
    }
    add_readout(step, readout);
}

void nb_step_fill(nb_scheduled_step *step, const nb_run_list *running) {
    size_t answers = choose_runs(step, running);
    size_t spare_tokens = nb_session_settings(step->session)->batch - answers;
    share_tokens(step, running, NB_MIN(spare_tokens, limit_for_short_jobs(step)));

    step->plan = (nb_step_plan){.inputs = step->inputs, .readouts = step->readouts};
    step->unused_tokens = 0;
    add_answers(step, running, answers);
    nb_run *const *runs = step->by_backlog;
    for (size_t first = 0, end = 0; first < step->run_count; first = end) {
        while (end < step->run_count && runs[end]->job == runs[first]->job)
            end++;
        if (!is_answer(runs[first]))
            add_scoring(step, runs + first, end - first);
    }
}
