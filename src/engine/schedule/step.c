#include "engine/schedule/step.h"

#include "engine/session/session.h"

/* Outputs in a step for the logprobs of prompts, beyond one for each answer. */
enum { PROMPT_SAMPLES = 511 };

nb_status nb_step_create(nb_scheduled_step *step, nb_session *session, uint32_t answers, uint32_t scorers,
                         nb_arena *arena) {
    size_t runs = answers + scorers;
    uint32_t max_samples = answers ? answers + PROMPT_SAMPLES : 0;
    *step = (nb_scheduled_step){.session = session,
                                .inputs = nb_arena_array(arena, runs, sizeof *step->inputs),
                                .runs = (nb_run **)nb_arena_array(arena, runs, sizeof(nb_run *)),
                                .outputs = (const void **)nb_arena_array(arena, runs, sizeof *step->outputs),
                                .max_samples = max_samples,
                                .requests = nb_arena_array(arena, max_samples, sizeof *step->requests),
                                .samples = nb_arena_array(arena, max_samples, sizeof *step->samples)};
    bool allocated = step->inputs && step->runs && step->outputs && step->requests && step->samples;
    return allocated ? NB_OK : NB_ERROR_MEMORY;
}

/* The run's next tokens, within both limits. */
static nb_step_input next_input(nb_session *session, const nb_run *run, size_t max_tokens,
                                size_t max_outputs) {
    const nb_sequence *sequence = nb_session_sequence(session, run->sequence);
    size_t end_by_tokens = sequence->cached + NB_MIN(nb_unread_tokens(sequence), max_tokens);
    size_t end_by_outputs = run->next_output + max_outputs;
    size_t end = NB_MIN(end_by_tokens, end_by_outputs);
    size_t outputs = end > run->next_output ? end - run->next_output : 0;
    return (nb_step_input){run->sequence, (uint32_t)(end - sequence->cached), (uint32_t)outputs};
}

static void add_input(nb_scheduled_step *step, nb_run *run, nb_step_input input, const void *outputs) {
    size_t index = step->plan.input_count++;
    step->inputs[index] = input;
    step->runs[index] = run;
    step->outputs[index] = outputs;
}

static bool takes_part(const nb_scheduled_step *step, const nb_run *run, nb_queue queue) {
    return run->job->kind->queue == queue && (!step->only_run || run == step->only_run);
}

/* Each gets a token and an output, and they share the spare ones. */
static void add_answers(nb_scheduled_step *step, const nb_run_list *running, size_t answers,
                        size_t *spare_tokens) {
    nb_readout readout = {.head = NB_HEAD_VOCABULARY, .requests = step->requests, .samples = step->samples};
    size_t spare_outputs = step->max_samples - answers;
    for (nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link)) {
        if (!takes_part(step, run, NB_GENERATING))
            continue;
        nb_step_input input = next_input(step->session, run, 1 + *spare_tokens, 1 + spare_outputs);
        add_input(step, run, input, step->samples + readout.rows);
        for (size_t i = 0; i < input.outputs; i++)
            step->requests[readout.rows++] = run->job->kind->sample(run, run->next_output + i);
        *spare_tokens -= input.tokens - 1;
        spare_outputs -= input.outputs ? input.outputs - 1 : 0;
    }
    if (readout.rows)
        step->readouts[step->plan.readout_count++] = readout;
}

static void add_scoring(nb_scheduled_step *step, const nb_run_list *running, size_t *spare_tokens) {
    const nb_transformer *model = &nb_session_model(step->session)->transformer;
    const nb_readout *wanted = NULL;
    uint32_t rows = 0;
    for (nb_run *run = TAILQ_FIRST(running); run && *spare_tokens; run = TAILQ_NEXT(run, link)) {
        if (!takes_part(step, run, NB_SCORING))
            continue;
        wanted = &run->job->readout;
        nb_step_input input = next_input(step->session, run, *spare_tokens, wanted->rows - rows);
        if (input.tokens)
            add_input(step, run, input, wanted->values + rows * nb_readout_width(model, wanted));
        rows += input.outputs;
        *spare_tokens -= input.tokens;
    }
    if (rows) {
        nb_readout *readout = &step->readouts[step->plan.readout_count++];
        *readout = *wanted;
        readout->rows = rows;
    }
}

static const nb_run *find_run_to_go_alone(nb_session *session, const nb_run_list *running) {
    for (const nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link)) {
        const nb_sequence *sequence = nb_session_sequence(session, run->sequence);
        if (sequence->cached < run->alone_until && nb_unread_tokens(sequence) > 0)
            return run;
    }
    return NULL;
}

void nb_step_fill(nb_scheduled_step *step, const nb_run_list *running) {
    step->only_run = find_run_to_go_alone(step->session, running);
    step->plan = (nb_step_plan){.inputs = step->inputs, .readouts = step->readouts};
    step->scoring_is_first = !step->scoring_is_first;
    size_t answers = 0;
    for (const nb_run *run = TAILQ_FIRST(running); run; run = TAILQ_NEXT(run, link))
        answers += takes_part(step, run, NB_GENERATING);

    size_t spare_tokens = nb_session_settings(step->session)->batch - answers;
    if (step->scoring_is_first)
        add_scoring(step, running, &spare_tokens);
    add_answers(step, running, answers, &spare_tokens);
    if (!step->scoring_is_first)
        add_scoring(step, running, &spare_tokens);
}
