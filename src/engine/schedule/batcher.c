/* Many answers at once, and scoring calls beside them: a scheduler with a session of its own. */
#include "engine/schedule/answer.h"
#include "engine/schedule/scheduler.h"
#include "engine/session/session.h"

#include <stdlib.h>

struct nb_batcher {
    nb_session *session;
    nb_scheduler *scheduler;
};

/* A sequence's state takes memory, so such a model keeps to the sequences that its plan left room for. */
static uint32_t count_scorers(const nb_model *model, const nb_session_options *options) {
    const nb_model_info *info = &model->info;
    if (!info->state_bytes || model->placement.use == NB_USE_BATCHER)
        return info->table_sequences;
    uint32_t planned = model->placement.session.sequences;
    uint32_t answers = options && options->sequences ? options->sequences : info->default_sequences;
    return planned > answers ? planned - answers : 1;
}

static nb_status build(nb_batcher *batcher, const nb_model *model, const nb_session_options *options) {
    uint32_t scorers = count_scorers(model, options);
    NB_TRY(nb_session_create_for_batcher(model, options, scorers, &batcher->session));
    const nb_session_options *settings = nb_session_settings(batcher->session);
    uint32_t answers = settings->sequences - scorers;
    return nb_scheduler_create(batcher->session, answers, scorers, &batcher->scheduler);
}

nb_status nb_batcher_create(const nb_model *model, const nb_session_options *options, nb_batcher **batcher) {
    NB_REQUIRE(model && batcher, "model or batcher is NULL");
    *batcher = NULL;
    nb_batcher *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    nb_status status = build(made, model, options);
    if (status == NB_OK)
        *batcher = made;
    else
        nb_batcher_free(made);
    return status;
}

void nb_batcher_free(nb_batcher *batcher) {
    if (!batcher)
        return;
    nb_scheduler_free(batcher->scheduler, nb_answer_free);
    nb_session_free(batcher->session);
    free(batcher);
}

nb_status nb_batcher_add(nb_batcher *batcher, const nb_prompt *prompt, const nb_generate_options *options,
                         const nb_request *given) {
    NB_REQUIRE(batcher, "batcher is NULL");
    nb_request request;
    NB_TRY(NB_READ_SIZED(request, given));
    NB_REQUIRE(request.on_event, "request.on_event is NULL");
    if (request.top_logprobs > NB_MAX_TOP_LOGPROBS)
        return NB_FAIL(NB_ERROR_LIMIT, "top_logprobs is %u; the limit is %d", request.top_logprobs,
                       NB_MAX_TOP_LOGPROBS);
    nb_answer *answer;
    NB_TRY(nb_answer_create(batcher->session, prompt, options, &request, &answer));
    nb_scheduler_add(batcher->scheduler, &answer->run);
    return NB_OK;
}

size_t nb_batcher_step(nb_batcher *batcher) {
    return batcher ? nb_scheduler_step(batcher->scheduler) : 0;
}

nb_status nb_batcher_lend_session(nb_batcher *batcher, const nb_loan *given, nb_session **session) {
    NB_REQUIRE(batcher && session, "batcher or session is NULL");
    *session = NULL;
    nb_loan loan = {.size = sizeof loan};
    if (given)
        NB_TRY(NB_READ_SIZED(loan, given));
    nb_origin *origin;
    NB_TRY(nb_origin_create(loan.cache_scope, 0, false, &origin));
    *session = nb_session_create_stand_in(batcher->session);
    if (!*session) {
        nb_origin_release(origin);
        return NB_FAIL_MEMORY();
    }
    *nb_session_notes_of(*session) =
        (nb_session_notes){.scheduler = batcher->scheduler, .origin = origin, .loan = loan};
    return NB_OK;
}

void nb_batcher_return_session(nb_session *session) {
    if (!session || !nb_session_notes_of(session)->scheduler)
        return;
    nb_origin_release(nb_session_notes_of(session)->origin);
    *nb_session_notes_of(session) = (nb_session_notes){0};
    nb_session_free(session);
}
