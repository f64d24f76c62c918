/* Sessions: checks a ragged batch, gives it pages, and cuts it into steps. */
#include "engine/session/session.h"

#include "base/error.h"
#include "base/progress.h"
#include "engine/session/runner.h"
#include "engine/tokens.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    DEFAULT_SEQUENCES = 32,
    DEFAULT_BATCH = 512,
    DEFAULT_GPU_BATCH = 2048,
    MAX_CONTEXT = 1 << 22,
    MAX_SEQUENCES = 4096,
    MAX_BATCH = 8192,
    MAX_CACHE_TOKENS = 1 << 28,
};

struct nb_session {
    nb_session_options settings;
    nb_arena arena;
    nb_pages pages;
    nb_sequence *sequences;
    bool *in_batch;
    nb_runner runner;
    uint64_t passed_task;
};

static nb_status settle(const nb_model *model, nb_session_options *settings) {
    if (!settings->context)
        settings->context = NB_MIN(model->info.trained_context, NB_MAX_DEFAULT_CONTEXT);
    settings->sequences = settings->sequences ? settings->sequences : DEFAULT_SEQUENCES;
    settings->cache_tokens = settings->cache_tokens ? settings->cache_tokens : settings->context;
    if (!settings->batch)
        settings->batch = model->device->backend->uses_host_memory
                              ? DEFAULT_BATCH
                              : (uint32_t)NB_MIN(settings->cache_tokens, DEFAULT_GPU_BATCH);
    const struct {
        const char *name;
        uint64_t value, most;
    } limits[] = {{"context", settings->context, MAX_CONTEXT},
                  {"number of sequences", settings->sequences, MAX_SEQUENCES},
                  {"batch", settings->batch, MAX_BATCH},
                  {"number of cached tokens", settings->cache_tokens, MAX_CACHE_TOKENS}};
    for (size_t i = 0; i < NB_COUNT(limits); i++)
        if (limits[i].value > limits[i].most)
            return NB_FAIL(NB_ERROR_LIMIT, "the %s, %" PRIu64 ", is past the limit of %" PRIu64,
                           limits[i].name, limits[i].value, limits[i].most);
    if (settings->context > model->info.trained_context)
        return NB_FAIL(NB_ERROR_LIMIT, "a context of %u is past the %u tokens that the model was trained for",
                       settings->context, model->info.trained_context);
    return NB_OK;
}

static nb_status build(nb_session *session, const nb_model *model) {
    const nb_session_options *settings = &session->settings;
    NB_TRY(settle(model, &session->settings));
    const nb_transformer *transformer = &model->transformer;
    uint32_t window = nb_kv_page_bytes(transformer, NB_POOL_WINDOW) ? transformer->window : 0;
    NB_TRY(nb_pages_create(&session->pages, &session->arena, settings, window));
    session->sequences = nb_arena_array(&session->arena, settings->sequences, sizeof *session->sequences);
    session->in_batch = nb_arena_array(&session->arena, settings->sequences, sizeof *session->in_batch);
    if (!session->sequences || !session->in_batch)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < settings->sequences; i++)
        NB_TRY(nb_sequence_create(&session->sequences[i], &session->arena, settings->context));
    return nb_runner_create(&session->runner, &session->arena, model, settings, &session->pages);
}

nb_status nb_session_create(const nb_model *model, const nb_session_options *given, nb_session **result) {
    NB_REQUIRE(model && result, "model or session is NULL");
    *result = NULL;
    nb_session_options options = {.size = sizeof options};
    if (given)
        NB_TRY(NB_READ_SIZED(options, given));
    nb_session *session = calloc(1, sizeof *session);
    if (!session)
        return NB_FAIL_MEMORY();
    session->settings = options;
    nb_status status = build(session, model);
    if (status == NB_OK)
        *result = session;
    else
        nb_session_free(session);
    return status;
}

void nb_session_free(nb_session *session) {
    if (!session)
        return;
    nb_runner_free(&session->runner);
    nb_arena_free(&session->arena);
    free(session);
}

static nb_status check_sequence(const nb_session *session, uint32_t sequence) {
    NB_REQUIRE(session, "session is NULL");
    NB_REQUIRE(sequence < session->settings.sequences, "there is no sequence %u: the session has %u",
               sequence, session->settings.sequences);
    return NB_OK;
}

nb_status nb_session_check_ids(const nb_session *session, const int32_t *ids, size_t count,
                               const char *name) {
    uint32_t vocabulary = nb_session_vocabulary(session);
    NB_REQUIRE(ids || !count, "the %ss are NULL", name);
    for (size_t i = 0; i < count; i++)
        NB_REQUIRE((uint32_t)ids[i] < vocabulary, "%s %d is outside the vocabulary of %u", name, ids[i],
                   vocabulary);
    return NB_OK;
}

static nb_status check_input(nb_session *session, const nb_input *input) {
    NB_TRY(check_sequence(session, input->sequence));
    NB_REQUIRE(!session->in_batch[input->sequence], "sequence %u is in the batch twice", input->sequence);
    session->in_batch[input->sequence] = true;
    NB_REQUIRE(input->outputs <= input->count, "%zu outputs are wanted from %zu tokens", input->outputs,
               input->count);
    uint64_t length = nb_size_add(session->sequences[input->sequence].length, input->count);
    if (length > session->settings.context)
        return NB_FAIL(NB_ERROR_CONTEXT, "%" PRIu64 " tokens do not fit the context of %u", length,
                       session->settings.context);
    return nb_session_check_ids(session, input->tokens, input->count, "token id");
}

static uint32_t uncached(const nb_sequence *sequence) {
    return sequence->length - sequence->cached;
}

static nb_status check_head(const nb_transformer *model, nb_head head) {
    if (head == NB_HEAD_NONE || head == model->head)
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no output layer, so it can only %s",
                   model->head == NB_HEAD_YES_NO ? "rerank" : "embed");
}

static nb_status check_batch(nb_session *session, const nb_batch *batch, nb_head head) {
    NB_REQUIRE(batch->inputs || !batch->input_count, "batch.inputs is NULL");
    memset(session->in_batch, 0, session->settings.sequences * sizeof *session->in_batch);
    uint64_t outputs = 0, vocabulary = nb_session_vocabulary(session);
    for (size_t i = 0; i < batch->input_count; i++) {
        const nb_input *input = &batch->inputs[i];
        NB_TRY(check_input(session, input));
        outputs += input->outputs;
    }
    NB_REQUIRE(!batch->select || batch->select_count, "no token is selected");
    if (batch->select_count > vocabulary)
        return NB_FAIL(NB_ERROR_LIMIT, "%zu ids are selected from a vocabulary of %" PRIu64,
                       batch->select_count, vocabulary);
    NB_TRY(nb_session_check_ids(session, batch->select, batch->select_count, "selected id"));
    NB_REQUIRE(!batch->top || (batch->top_ids && !batch->select), "top needs top_ids, and no select");
    NB_REQUIRE(!batch->logprobs || batch->select, "logprobs needs select");
    if (batch->top > NB_MIN(vocabulary, NB_MAX_CANDIDATES))
        return NB_FAIL(NB_ERROR_LIMIT, "top is %u; the limit is %" PRIu64, batch->top,
                       NB_MIN(vocabulary, NB_MAX_CANDIDATES));
    const nb_transformer *model = &session->runner.model->transformer;
    NB_TRY(outputs ? check_head(model, head) : NB_OK);
    uint64_t values = outputs * (batch->top      ? batch->top
                                 : batch->select ? batch->select_count
                                                 : nb_head_width(model, head));
    NB_REQUIRE(!values || (batch->logits && batch->logits_capacity >= values),
               "the logits need room for %" PRIu64 " values but have %zu", values,
               batch->logits ? batch->logits_capacity : 0);
    uint64_t pages = nb_pages_to_run(&session->pages, session->sequences, batch);
    if (pages > nb_session_free_pages(session))
        return NB_FAIL(NB_ERROR_CACHE_FULL,
                       "the KV cache is full: the batch needs %" PRIu64
                       " pages of %d tokens, and %zu are free",
                       pages, NB_PAGE_TOKENS, nb_session_free_pages(session));
    return NB_OK;
}

nb_status nb_session_report(const nb_session *session, const char *stage, uint64_t done, uint64_t total) {
    return nb_report(session->settings.progress, stage, done, total);
}

static nb_status run_steps(nb_session *session, const nb_batch *batch, nb_head head, const nb_draw *draws,
                           uint64_t total) {
    nb_runner *runner = &session->runner;
    NB_TRY(nb_runner_begin(runner, batch, head, draws));
    const nb_input *input = batch->inputs, *end = input + batch->input_count;
    for (uint64_t done = 0; done < total;) {
        const nb_input *first = input;
        for (; input < end; input++) {
            nb_sequence *sequence = &session->sequences[input->sequence];
            NB_TRY(nb_runner_add(runner, &session->pages, sequence,
                                 sequence->length - (uint32_t)input->outputs));
            if (uncached(sequence))
                break;
        }
        uint32_t tokens = runner->shape.tokens;
        NB_TRY(nb_runner_step(runner));
        for (; first <= input && first < end; first++)
            nb_sequence_slide(&session->pages, &session->sequences[first->sequence]);
        done += tokens;
        if (tokens < total)
            NB_TRY(nb_session_report(session, "reading", done, total));
    }
    return NB_OK;
}

static nb_status run_batch(nb_session *session, const nb_batch *given, nb_head head, const nb_draw *draws) {
    NB_REQUIRE(session, "session is NULL");
    nb_batch batch;
    NB_TRY(NB_READ_SIZED(batch, given));
    NB_TRY(check_batch(session, &batch, head));
    uint64_t total = 0;
    for (size_t i = 0; i < batch.input_count; i++) {
        nb_sequence *sequence = &session->sequences[batch.inputs[i].sequence];
        for (size_t j = 0; j < batch.inputs[i].count; j++)
            sequence->tokens[sequence->length++] = batch.inputs[i].tokens[j];
        total += uncached(sequence);
    }
    nb_status status = total ? run_steps(session, &batch, head, draws, total) : NB_OK;
    for (size_t i = 0; status != NB_OK && i < batch.input_count; i++) {
        nb_sequence *sequence = &session->sequences[batch.inputs[i].sequence];
        nb_sequence_truncate(&session->pages, sequence, sequence->length - batch.inputs[i].count);
    }
    return status;
}

nb_status nb_session_read(nb_session *session, const nb_batch *given, nb_head head) {
    return run_batch(session, given, head, NULL);
}

nb_status nb_session_draw(nb_session *session, const nb_batch *given, const nb_draw *draws) {
    return run_batch(session, given, NB_HEAD_VOCABULARY, given->top ? draws : NULL);
}

nb_status nb_session_run(nb_session *session, const nb_batch *batch) {
    return nb_session_read(session, batch, NB_HEAD_VOCABULARY);
}

void nb_session_clear_others(nb_session *session) {
    for (uint32_t i = 1; i < session->settings.sequences; i++)
        nb_sequence_truncate(&session->pages, &session->sequences[i], 0);
}

nb_status nb_session_truncate(nb_session *session, uint32_t sequence, size_t length) {
    NB_TRY(check_sequence(session, sequence));
    nb_sequence_truncate(&session->pages, &session->sequences[sequence], length);
    return NB_OK;
}

nb_status nb_session_fork(nb_session *session, uint32_t from, uint32_t to) {
    NB_TRY(check_sequence(session, from));
    NB_TRY(check_sequence(session, to));
    /* Tokens that lost their pages run again now, once, rather than later in each copy. */
    NB_TRY(nb_session_run(
        session,
        &(nb_batch){.size = sizeof(nb_batch), .inputs = &(nb_input){.sequence = from}, .input_count = 1}));
    nb_sequence_fork(&session->pages, &session->sequences[from], &session->sequences[to]);
    return NB_OK;
}

const nb_model *nb_session_model(const nb_session *session) {
    return session->runner.model;
}

uint32_t nb_session_vocabulary(const nb_session *session) {
    return session->runner.model->info.vocabulary;
}

const nb_session_options *nb_session_settings(const nb_session *session) {
    return &session->settings;
}

size_t nb_session_common_prefix(const nb_session *session, uint32_t index, const int32_t *tokens,
                                size_t count) {
    const nb_sequence *sequence = &session->sequences[index];
    size_t common =
        nb_common_tokens((nb_tokens){tokens, count}, (nb_tokens){sequence->tokens, sequence->length});
    return session->settings.reuse_whole_pages ? common - common % NB_PAGE_TOKENS : common;
}

size_t nb_session_cached(const nb_session *session, uint32_t index) {
    return session->sequences[index].cached;
}

size_t nb_session_free_pages(const nb_session *session) {
    return session->pages.pools[NB_POOL_FULL].free_count;
}

uint64_t *nb_session_passed_task(nb_session *session) {
    return &session->passed_task;
}
