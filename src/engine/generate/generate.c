#include "backend/ops.h"
#include "base/error.h"
#include "engine/generate/decoder.h"
#include "engine/session/session.h"

#include <stdlib.h>

struct nb_generation {
    nb_session *session;
    nb_arena arena;
    nb_decoder decoder;
    nb_batch batch;   /* holds the last logits */
    bool token_waits; /* the piece's token has not been run; the last one never is */
};

static nb_status prepare_batch(nb_generation *generation) {
    const nb_sampler *sampler = &generation->decoder.sampler;
    /* Reading the prompt draws nothing, so the first token is drawn on the host, from a whole row. */
    uint32_t top = sampler->device_draws ? 0 : sampler->top, count = top ? top : sampler->vocabulary;
    generation->batch =
        (nb_batch){.size = sizeof(nb_batch),
                   .logits = nb_arena_array(&generation->arena, count, sizeof(float)),
                   .logits_capacity = count,
                   .top = top,
                   .top_ids = nb_arena_array(&generation->arena, NB_MAX_CANDIDATES, sizeof(int32_t))};
    return generation->batch.logits && generation->batch.top_ids ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status start(nb_generation *generation, const nb_prompt *prompt, const nb_generate_options *options,
                       nb_buffer *ids) {
    uint32_t vocabulary = nb_session_vocabulary(generation->session);
    NB_TRY(nb_sampler_init(&generation->decoder.sampler, options, vocabulary, &generation->arena));
    NB_TRY(nb_decoder_start(&generation->decoder, generation->session, prompt, &generation->arena, ids));
    NB_TRY(prepare_batch(generation));
    return nb_read_prompt(generation->session, ids, generation->batch);
}

nb_status nb_generation_create(nb_session *session, const nb_prompt *prompt,
                               const nb_generate_options *options, nb_generation **generation) {
    NB_REQUIRE(session && generation, "session or generation is NULL");
    *generation = NULL;
    nb_generate_options settings;
    NB_TRY(nb_read_generate_options(session, options, &settings));
    nb_generation *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    made->session = session;
    nb_buffer ids = {0};
    nb_status status = start(made, prompt, &settings, &ids);
    nb_buffer_free(&ids);
    if (status == NB_OK)
        *generation = made;
    else
        nb_generation_free(made);
    return status;
}

static nb_status run_waiting_token(nb_generation *generation) {
    nb_input input = {.tokens = &generation->decoder.piece.token, .count = 1, .outputs = 1};
    nb_batch batch = generation->batch;
    batch.inputs = &input;
    batch.input_count = 1;
    const nb_sampler *sampler = &generation->decoder.sampler;
    nb_draw draw = nb_sampler_next_draw(sampler);
    batch.top = generation->batch.top = sampler->top;
    NB_TRY(nb_session_draw(generation->session, &batch, sampler->device_draws ? &draw : NULL));
    generation->token_waits = false;
    return NB_OK;
}

nb_status nb_generation_next(nb_generation *generation, const nb_piece **piece) {
    NB_REQUIRE(generation && piece, "generation or piece is NULL");
    const nb_piece *next = &generation->decoder.piece;
    NB_REQUIRE(next->finish == NB_FINISH_NONE, "the generation has finished");
    if (generation->token_waits)
        NB_TRY(run_waiting_token(generation));
    const nb_batch *batch = &generation->batch;
    NB_TRY(nb_decoder_pick(&generation->decoder, batch->logits, batch->top ? batch->top_ids : NULL));
    generation->token_waits = true;
    *piece = next;
    return NB_OK;
}

void nb_generation_free(nb_generation *generation) {
    if (generation)
        nb_arena_free(&generation->arena);
    free(generation);
}
