#include "engine/schedule/answer.h"

#include "base/clock.h"
#include "engine/generate/sampler.h"
#include "engine/schedule/scheduler.h"
#include "engine/session/session.h"

#include <stdlib.h>

static nb_answer *answer_of(nb_job *job) {
    return (nb_answer *)job;
}

/* ---- Tokens ---- */

/* Whether the output at a position only gives the logprob of the prompt's next token. */
static bool scores_prompt(const nb_answer *answer, size_t position) {
    return position + 1 < answer->decoder.piece.prompt_tokens;
}

static bool has_logprobs(const nb_answer *answer, size_t position) {
    return answer->request.logprobs || scores_prompt(answer, position);
}

static uint32_t top_count(const nb_answer *answer, size_t position) {
    return has_logprobs(answer, position) ? NB_MIN(answer->request.top_logprobs, answer->vocabulary) : 0;
}

static bool has_forced_token(const nb_answer *answer) {
    return answer->next_forced < answer->forced_count;
}

static nb_sample_request sample(nb_run *run, size_t position) {
    nb_answer *answer = answer_of(run->job);
    nb_sample_request request = {.sampling = NB_GREEDY_SAMPLING, .top = top_count(answer, position)};
    answer->is_masked = false;
    if (scores_prompt(answer, position)) {
        request.sampling.given_token = run->prefix.ids[position + 1];
    } else if (has_forced_token(answer)) {
        request.sampling.given_token = answer->forced[answer->next_forced];
    } else {
        size_t generated = run->prefix.count - answer->decoder.piece.prompt_tokens;
        nb_editor_list(&answer->editor, run->prefix);
        request.sampling = nb_sampling_for(&answer->options, answer->vocabulary, generated);
        request.sampling.edit_count = answer->editor.count;
        request.edits = answer->editor.edits;
        answer->is_masked = answer->constraint && nb_constraint_restricts(answer->constraint);
        request.mask = answer->is_masked ? answer->mask : NULL;
    }
    request.sampling.wants_log_total = has_logprobs(answer, position);
    return request;
}

static nb_status make_mask(nb_run *run) {
    nb_answer *answer = answer_of(run->job);
    if (!answer->is_masked)
        return NB_OK;
    double start = nb_thread_seconds();
    nb_status status =
        nb_constraint_mask(answer->constraint, answer->mask, nb_mask_words(answer->vocabulary));
    run->constraint_seconds += nb_thread_seconds() - start;
    return status;
}

static nb_status find_forced_tokens(nb_answer *answer) {
    answer->next_forced = answer->forced_count = 0;
    NB_TRY(nb_constraint_forced(answer->constraint, answer->forced, NB_MAX_FORCED_TOKENS,
                                &answer->forced_count));
    for (size_t i = 0; i < answer->forced_count; i++)
        NB_TRY(nb_constraint_take(answer->constraint, answer->forced[i]));
    return NB_OK;
}

static nb_status constrain_after(nb_answer *answer, int32_t token) {
    if (has_forced_token(answer)) {
        answer->next_forced++; /* the constraint has taken it already */
        return NB_OK;
    }
    NB_REQUIRE(
        !answer->is_masked || nb_mask_allows(answer->mask, (uint32_t)token),
        "every token that the reply's schema, pattern or tools allow here is banned, by a logit bias or by "
        "the model's generation settings");
    double start = nb_thread_seconds();
    NB_TRY(nb_constraint_take(answer->constraint, token));
    NB_TRY(find_forced_tokens(answer));
    answer->run.constraint_seconds += nb_thread_seconds() - start;
    return NB_OK;
}

static nb_status take(nb_run *run, const void *outputs, size_t count) {
    nb_answer *answer = answer_of(run->job);
    const nb_sample *samples = outputs;
    if (answer->decoder.piece.finish)
        return NB_OK; /* at a forced token, while this step ran */
    for (size_t i = 0; i < count; i++)
        NB_TRY(nb_check_logits(&samples[i].pick.logit, 1));
    if (!scores_prompt(answer, run->next_output + count - 1)) {
        int32_t token = samples[count - 1].pick.token;
        if (answer->constraint)
            NB_TRY(constrain_after(answer, token));
        nb_decoder_take(&answer->decoder, token);
    }
    answer->unsent = samples;
    answer->unsent_count = count;
    answer->unsent_position = run->next_output;
    return NB_OK;
}

static void append_token(nb_answer *answer, int32_t token) {
    nb_buffer_append(&answer->ids, &token, sizeof token); /* cannot fail: there is room */
}

/* The last token that is picked is never run. */
static void complete(nb_scheduler *scheduler, nb_run *run) {
    nb_answer *answer = answer_of(run->job);
    const nb_piece *piece = &answer->decoder.piece;
    size_t length = run->prefix.count;
    if (piece->finish) {
        if (answer->job.origin)
            answer->job.origin->answer_end = length;
        nb_run_finish(scheduler, run, length);
        return;
    }
    append_token(answer, piece->token);
    while (has_forced_token(answer) && !answer->request.logprobs &&
           nb_id_count(&answer->ids) < answer->max_length)
        append_token(answer, answer->forced[answer->next_forced++]);
    run->prefix = nb_tokens_of(&answer->ids);
    run->next_output = run->prefix.count - 1;
    nb_run_continue(scheduler, run, length);
}

bool nb_answer_decode_forced(nb_answer *answer) {
    const nb_piece *last = &answer->decoder.piece;
    size_t decoded = last->prompt_tokens + last->generated_tokens;
    if (last->finish || decoded >= nb_id_count(&answer->ids))
        return false;
    nb_decoder_take(&answer->decoder, nb_ids(&answer->ids)[decoded]);
    return true;
}

/* ---- Events ---- */

static void send_event(const nb_answer *answer, size_t position, const nb_sample *picked) {
    nb_logprob top[NB_MAX_TOP_LOGPROBS] = {0};
    nb_event event = {.piece = scores_prompt(answer, position) ? NULL : &answer->decoder.piece,
                      .token = {picked->pick.token, NAN},
                      .top = top,
                      .top_count = top_count(answer, position),
                      .cached_tokens = answer->run.reused};
    if (has_logprobs(answer, position))
        event.token.logprob = picked->pick.logit - picked->log_total;
    for (size_t i = 0; i < event.top_count; i++)
        top[i] = (nb_logprob){picked->top[i].token, picked->top[i].logit - picked->log_total};
    answer->request.on_event(answer->request.user, &event);
}

/* Nothing comes before the prompt's first token, so that has no logprob. */
static void send_first_token(const nb_answer *answer) {
    nb_logprob first = {answer->run.prefix.ids[0], NAN};
    nb_event event = {.token = first, .top = &first, .cached_tokens = answer->run.reused};
    answer->request.on_event(answer->request.user, &event);
}

static void notify(nb_job *job) {
    nb_answer *answer = answer_of(job);
    if (!answer->request.on_event)
        return;
    if (answer->unsent_count && answer->unsent_position == 0 && answer->request.prompt_logprobs)
        send_first_token(answer);
    for (size_t i = 0; i < answer->unsent_count; i++)
        send_event(answer, answer->unsent_position + i, &answer->unsent[i]);
    answer->unsent_count = 0;
    while (nb_answer_decode_forced(answer))
        send_event(answer, answer->decoder.piece.prompt_tokens,
                   &(nb_sample){.pick.token = answer->decoder.piece.token});
    if (job->runs)
        return;
    if (job->status != NB_OK && !answer->decoder.piece.finish)
        answer->request.on_event(answer->request.user, &(nb_event){.status = nb_job_status(job)});
    nb_answer_free(job);
}

/* A stop string among forced tokens ends an answer before its run. */
static bool is_wanted(nb_job *job) {
    const nb_answer *answer = answer_of(job);
    if (answer->decoder.piece.finish || nb_session_is_cancelled(answer->session))
        return false;
    return !answer->request.is_wanted || answer->request.is_wanted(answer->request.user);
}

static const nb_job_kind generating = {.queue = NB_GENERATING,
                                       .sample = sample,
                                       .make_mask = make_mask,
                                       .take = take,
                                       .complete = complete,
                                       .is_wanted = is_wanted,
                                       .notify = notify};

/* ---- Starting ---- */

/* NULL gives the options that the model publishes. */
static nb_status read_options(const nb_model *model, const nb_generate_options *given,
                              nb_generate_options *options) {
    *options = (nb_generate_options){.size = sizeof *options};
    NB_TRY(given ? nb_read_sized(options, sizeof *options, given, "options")
                 : nb_model_get_sampling(model, options));
    NB_TRY(nb_check_sampling(options));
    return nb_generation_config_check(&model->generation, options);
}

static nb_status start_constraint(nb_answer *answer, const nb_prompt *prompt, const nb_prompt_text *text) {
    NB_TRY(nb_constraint_create(prompt, text, &answer->options, &answer->constraint));
    if (!answer->constraint)
        return NB_OK;
    answer->mask = nb_arena_array(&answer->arena, nb_mask_words(answer->vocabulary), sizeof *answer->mask);
    return answer->mask ? find_forced_tokens(answer) : NB_ERROR_MEMORY;
}

static nb_status read_prompt(nb_answer *answer, const nb_session *session, const nb_prompt *prompt,
                             nb_prompt_text *text) {
    NB_TRY(nb_prompt_render(session, prompt, text));
    NB_TRY(nb_prompt_encode(text));
    NB_TRY(nb_check_fit(session, nb_id_count(&text->ids), 0));
    NB_TRY(nb_session_check_ids(session, nb_ids(&text->ids), nb_id_count(&text->ids), "token id"));
    NB_TRY(nb_session_check_head(session, NB_HEAD_VOCABULARY));
    NB_TRY(start_constraint(answer, prompt, text));
    return nb_decoder_start(&answer->decoder, &nb_session_model(session)->generation, &answer->options, text,
                            nb_constraint_form(answer->constraint), &answer->arena);
}

static nb_status start(nb_answer *answer, const nb_session *session, const nb_prompt *prompt,
                       const nb_generate_options *options) {
    const nb_model *model = nb_session_model(session);
    NB_TRY(read_options(model, options, &answer->options));
    nb_prompt_text text = {0};
    nb_status status = read_prompt(answer, session, prompt, &text);
    answer->ids = text.ids;
    nb_marked_text_free(&text.marked);
    NB_TRY(status);

    const nb_decoder *decoder = &answer->decoder;
    size_t length = nb_id_count(&answer->ids);
    size_t max_added =
        NB_MIN(decoder->context - length, decoder->max_tokens ? decoder->max_tokens - 1 : SIZE_MAX);
    answer->max_length = length + max_added;
    NB_TRY(nb_buffer_reserve(&answer->ids, max_added * sizeof(int32_t)));
    answer->run = (nb_run){.job = &answer->job,
                           .prefix = nb_tokens_of(&answer->ids),
                           .next_output = answer->request.prompt_logprobs ? 0 : length - 1,
                           .resume_point = nb_resume_point(model->tokenizer, nb_tokens_of(&answer->ids)),
                           .is_brief = max_added < NB_BRIEF_ANSWER_TOKENS};
    if (answer->request.on_event)
        NB_TRY(nb_origin_create(answer->request.cache_scope, length, prompt->messages != NULL,
                                &answer->job.origin));
    return nb_editor_start(&answer->editor, model, &answer->options, length, answer->max_length,
                           &answer->arena);
}

nb_status nb_answer_create(const nb_session *session, const nb_prompt *prompt,
                           const nb_generate_options *options, const nb_request *request,
                           nb_answer **answer) {
    nb_answer *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    made->job.kind = &generating;
    made->session = session;
    made->vocabulary = nb_session_vocabulary(session);
    if (request)
        made->request = *request;
    made->job.group = made->request.group;
    nb_status status = start(made, session, prompt, options);
    if (status == NB_OK)
        *answer = made;
    else
        nb_answer_free(&made->job);
    return status;
}

void nb_answer_free(nb_job *job) {
    nb_answer *answer = answer_of(job);
    nb_origin_release(job->origin);
    nb_constraint_free(answer->constraint);
    nb_buffer_free(&answer->ids);
    nb_arena_free(&answer->arena);
    free(answer);
}
