#include "engine/session/session.h"

#include "base/error.h"
#include "base/progress.h"
#include "engine/session/runner.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

struct nb_session {
    const nb_model *model;
    nb_session_options settings;
    nb_arena arena;
    nb_pages pages;
    nb_sequence *sequences;
    nb_step_input *spare_inputs;
    nb_runner runner;
    nb_session_notes notes;
    atomic_bool is_cancelled;
};

static nb_status build(nb_session *session, const nb_model *model, uint32_t scorers) {
    nb_session_options *settings = &session->settings;
    nb_capacity room;
    NB_TRY(nb_settle_session(model, settings, scorers, &room));
    NB_TRY(nb_pages_create(&session->pages, &session->arena, room));
    settings->sequences += scorers;
    session->sequences = nb_arena_array(&session->arena, settings->sequences, sizeof *session->sequences);
    session->spare_inputs = nb_arena_array(&session->arena, settings->sequences, sizeof(nb_step_input));
    if (!session->sequences || !session->spare_inputs)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < settings->sequences; i++)
        NB_TRY(nb_sequence_create(&session->sequences[i], &session->arena, i, settings->context));
    return nb_runner_create(&session->runner, &session->arena, model, settings, room);
}

static void destroy(nb_session *session) {
    nb_runner_free(&session->runner);
    nb_arena_free(&session->arena);
    free(session);
}

nb_status nb_session_create_for_batcher(const nb_model *model, const nb_session_options *given,
                                        uint32_t scorers, nb_session **result) {
    NB_REQUIRE(model && result, "model or session is NULL");
    *result = NULL;
    nb_session_options options = {.size = sizeof options};
    if (given)
        NB_TRY(NB_READ_SIZED(options, given));
    nb_session *session = calloc(1, sizeof *session);
    if (!session)
        return NB_FAIL_MEMORY();
    session->model = model;
    session->settings = options;
    nb_status status = build(session, model, scorers);
    if (status == NB_OK)
        *result = session;
    else
        destroy(session);
    return status;
}

nb_status nb_session_create(const nb_model *model, const nb_session_options *options, nb_session **session) {
    return nb_session_create_for_batcher(model, options, 0, session);
}

nb_session *nb_session_create_stand_in(const nb_session *session) {
    nb_session *made = calloc(1, sizeof *made);
    if (made) {
        made->model = session->model;
        made->settings = session->settings;
    }
    return made;
}

void nb_session_free(nb_session *session) {
    if (session && !session->notes.scheduler) /* a lent one is given back instead */
        destroy(session);
}

const nb_model *nb_session_model(const nb_session *session) {
    return session->model;
}

uint32_t nb_session_vocabulary(const nb_session *session) {
    return session->model->info.vocabulary;
}

const nb_session_options *nb_session_settings(const nb_session *session) {
    return &session->settings;
}

nb_session_notes *nb_session_notes_of(nb_session *session) {
    return &session->notes;
}

nb_sequence *nb_session_sequence(nb_session *session, uint32_t index) {
    return &session->sequences[index];
}

nb_pages *nb_session_pages(nb_session *session) {
    return &session->pages;
}

nb_step_input *nb_session_spare_inputs(nb_session *session) {
    return session->spare_inputs;
}

nb_status nb_session_check_own(const nb_session *session) {
    NB_REQUIRE(session, "session is NULL");
    NB_REQUIRE(!session->notes.scheduler, "a batcher's session can only choose, classify, rerank and embed");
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

nb_status nb_session_check_head(const nb_session *session, nb_head head) {
    nb_head own = session->model->transformer.head;
    if (head == NB_HEAD_NONE || head == own)
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "the model has no output layer, so it can only %s",
                   own == NB_HEAD_YES_NO ? "rerank" : "embed");
}

nb_status nb_session_check_pages(nb_session *session, const nb_step_input *inputs, size_t count) {
    uint64_t needed = nb_pages_to_run(&session->pages, session->sequences, inputs, count);
    uint32_t free_pages = session->pages.pools[NB_POOL_FULL].free_count;
    if (needed > free_pages)
        return NB_FAIL(NB_ERROR_CACHE_FULL,
                       "the KV cache is full: the batch needs %" PRIu64
                       " pages of %d tokens, and %u are free",
                       needed, NB_PAGE_TOKENS, free_pages);
    return NB_OK;
}

void nb_session_begin_call(nb_session *session) {
    session->is_cancelled = false;
}

void nb_session_cancel(nb_session *session) {
    if (session)
        session->is_cancelled = true;
}

bool nb_session_is_cancelled(const nb_session *session) {
    return session->is_cancelled;
}

nb_status nb_session_report(const nb_session *session, const char *stage, uint64_t done, uint64_t total) {
    if (session->is_cancelled)
        return NB_FAIL(NB_ERROR_CANCELLED, "the request was cancelled");
    return nb_report(session->settings.progress, stage, done, total);
}

nb_status nb_session_submit(nb_session *session, const nb_step_plan *plan) {
    NB_TRY(nb_session_check_pages(session, plan->inputs, plan->input_count));
    return nb_runner_submit(&session->runner, &session->pages, session->sequences, plan);
}

nb_status nb_session_collect(nb_session *session) {
    return nb_runner_collect(&session->runner);
}
