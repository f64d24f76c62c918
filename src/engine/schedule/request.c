#include "engine/schedule/request.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/session/session.h"

#include <math.h>
#include <stdlib.h>

static nb_status start(nb_pending *pending, const nb_session *session, const nb_prompt *prompt,
                       const nb_generate_options *options, const nb_request *request) {
    nb_generate_options settings;
    NB_TRY(nb_read_generate_options(session, options, &settings));
    NB_TRY(nb_read_sized(&pending->request, sizeof pending->request, request, "request"));
    NB_REQUIRE(pending->request.on_event, "request.on_event is NULL");
    if (pending->request.top_logprobs > NB_MAX_TOP_LOGPROBS)
        return NB_FAIL(NB_ERROR_LIMIT, "top_logprobs is %u; the limit is %d", pending->request.top_logprobs,
                       NB_MAX_TOP_LOGPROBS);
    nb_decoder *decoder = &pending->decoder;
    NB_TRY(nb_sampler_reset(&decoder->sampler, &settings));
    NB_TRY(nb_decoder_start(decoder, session, prompt, &pending->arena, &pending->ids));
    size_t count = nb_id_count(&pending->ids);
    NB_TRY(nb_check_fit(session, count, 0));
    NB_TRY(nb_session_check_ids(session, nb_ids(&pending->ids), count, "token id"));
    NB_TRY(nb_origin_create(pending->request.cache_scope, count, prompt->messages != NULL, &pending->origin));
    pending->rows_read = pending->request.prompt_logprobs ? 0 : count - 1;
    size_t most = NB_MIN(decoder->context - count + 1, settings.max_tokens ? settings.max_tokens : SIZE_MAX);
    return nb_buffer_reserve(&pending->ids, most * sizeof(int32_t));
}

nb_status nb_pending_create(const nb_session *session, const nb_sampler *sampler, const nb_prompt *prompt,
                            const nb_generate_options *options, const nb_request *request,
                            nb_pending **pending) {
    nb_pending *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    made->decoder.sampler = *sampler;
    nb_status status = start(made, session, prompt, options, request);
    if (status == NB_OK)
        *pending = made;
    else
        nb_pending_free(made);
    return status;
}

void nb_pending_free(nb_pending *pending) {
    nb_origin_release(pending->origin);
    nb_buffer_free(&pending->ids);
    nb_arena_free(&pending->arena);
    free(pending);
}

static bool scores_prompt(const nb_pending *pending) {
    return pending->rows_read + 1 < pending->decoder.piece.prompt_tokens;
}

uint32_t nb_pending_top(const nb_pending *pending) {
    return pending->request.logprobs || scores_prompt(pending) ? 0 : pending->decoder.sampler.top;
}

/* The lower id comes first among equals. */
static void find_top(const float *logits, size_t count, nb_logprob *top, size_t wanted) {
    for (size_t token = 0; wanted && token < count; token++) {
        if (token >= wanted && logits[token] <= top[wanted - 1].logprob)
            continue;
        size_t at = NB_MIN(token, wanted - 1);
        for (; at > 0 && top[at - 1].logprob < logits[token]; at--)
            top[at] = top[at - 1];
        top[at] = (nb_logprob){(int32_t)token, logits[token]};
    }
}

/* With `logits`, the event has log-probabilities. */
static nb_status send(const nb_pending *pending, const nb_piece *piece, int32_t token, const float *logits) {
    nb_logprob top[NB_MAX_TOP_LOGPROBS] = {0};
    nb_event event = {NB_OK, piece, {token, NAN}, top, 0, pending->cached_tokens};
    if (logits) {
        size_t vocabulary = pending->decoder.sampler.vocabulary;
        int32_t likeliest;
        NB_TRY(nb_likeliest(logits, vocabulary, &likeliest));
        double log_total = nb_log_total(logits, vocabulary, logits[likeliest]);
        event.token.logprob = (float)(logits[token] - log_total);
        event.top_count = NB_MIN(pending->request.top_logprobs, vocabulary);
        find_top(logits, vocabulary, top, event.top_count);
        for (size_t i = 0; i < event.top_count; i++)
            top[i].logprob = (float)(top[i].logprob - log_total);
    }
    pending->request.on_event(pending->request.user, &event);
    return NB_OK;
}

nb_status nb_pending_read(nb_pending *pending, float *logits, const int32_t *top_ids, float *spare) {
    const int32_t *ids = nb_ids(&pending->ids);
    if (pending->request.prompt_logprobs && pending->rows_read == 0)
        NB_TRY(send(pending, NULL, ids[0], NULL));
    if (scores_prompt(pending))
        return send(pending, NULL, ids[++pending->rows_read], logits);
    pending->rows_read++;
    const nb_piece *piece = &pending->decoder.piece;
    bool logprobs = pending->request.logprobs;
    if (logprobs) /* a penalty changes the row */
        memcpy(spare, logits, pending->decoder.sampler.vocabulary * sizeof *logits);
    NB_TRY(nb_decoder_pick(&pending->decoder, logits, top_ids));
    if (piece->finish)
        pending->origin->answer_end = nb_id_count(&pending->ids);
    NB_TRY(nb_buffer_append(&pending->ids, &piece->token, sizeof piece->token));
    return send(pending, piece, piece->token, logprobs ? spare : NULL);
}
