#include "base/error.h"
#include "engine/prompt.h"
#include "engine/sampler.h"
#include "engine/session.h"
#include "engine/stream.h"

#include <stdlib.h>

struct nb_generation {
    nb_session *session;
    const nb_tokenizer *tokenizer;
    nb_arena arena;
    nb_sampler sampler;
    nb_stream stream;
    float *logits;
    bool token_waits;     /* the piece's token has not been run; the last one never is */
    bool drop_next_space; /* SentencePiece puts one before a chat's answer */
    nb_piece piece;
};

static nb_status start(nb_generation *generation, const nb_prompt *prompt, const nb_generate_options *options,
                       nb_prompt_text *text) {
    uint32_t vocabulary = nb_session_vocabulary(generation->session);
    NB_TRY(nb_sampler_init(&generation->sampler, options, vocabulary, &generation->arena));
    NB_TRY(nb_prompt_render(generation->session, prompt, text));
    NB_TRY(nb_prompt_encode(text));
    NB_TRY(nb_stream_init(&generation->stream, options->stop, options->stop_count,
                          nb_longest_token_bytes(text->tokenizer), &generation->arena));
    generation->logits = nb_arena_array(&generation->arena, vocabulary, sizeof(float));
    if (!generation->logits)
        return NB_ERROR_MEMORY;
    NB_TRY(nb_read_prompt(generation->session, &text->ids, NULL, generation->logits));
    generation->tokenizer = text->tokenizer;
    generation->drop_next_space = text->form == NB_PROMPT_CHAT && nb_tokenizer_adds_space(text->tokenizer);
    generation->piece.prompt_tokens = nb_id_count(&text->ids);
    for (size_t i = 0; i < nb_id_count(&text->ids); i++)
        nb_sampler_note(&generation->sampler, nb_ids(&text->ids)[i]);
    return NB_OK;
}

nb_status nb_generation_create(nb_session *session, const nb_prompt *prompt,
                               const nb_generate_options *options, nb_generation **generation) {
    NB_REQUIRE(session && generation, "session or generation is NULL");
    *generation = NULL;
    nb_generate_options settings = {0};
    if (options)
        NB_TRY(nb_read_sized(&settings, sizeof settings, options, "options"));
    nb_generation *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    made->session = session;
    nb_prompt_text text = {0};
    nb_status status = start(made, prompt, &settings, &text);
    nb_prompt_text_free(&text);
    if (status == NB_OK)
        *generation = made;
    else
        nb_generation_free(made);
    return status;
}

static nb_status run_waiting_token(nb_generation *generation) {
    nb_input input = {.tokens = &generation->piece.token, .count = 1, .outputs = 1};
    nb_batch batch = {.size = sizeof batch,
                      .inputs = &input,
                      .input_count = 1,
                      .logits = generation->logits,
                      .logits_capacity = generation->sampler.vocabulary};
    NB_TRY(nb_session_run(generation->session, &batch));
    generation->token_waits = false;
    return NB_OK;
}

static nb_finish finish_of(const nb_generation *generation) {
    const nb_piece *piece = &generation->piece;
    if (nb_token_ends_turn(generation->tokenizer, piece->token))
        return NB_FINISH_END_OF_TURN;
    if (piece->generated_tokens == generation->sampler.settings.max_tokens)
        return NB_FINISH_MAX_TOKENS;
    if (piece->prompt_tokens + piece->generated_tokens > nb_session_settings(generation->session)->context)
        return NB_FINISH_CONTEXT;
    return NB_FINISH_NONE;
}

static nb_text answer_bytes(nb_generation *generation) {
    nb_text bytes = nb_token_bytes(generation->tokenizer, generation->piece.token);
    if (generation->piece.finish == NB_FINISH_END_OF_TURN || bytes.length == 0)
        return (nb_text){0};
    size_t dropped = generation->drop_next_space && bytes.data[0] == ' ';
    generation->drop_next_space = false;
    return (nb_text){bytes.data + dropped, bytes.length - dropped};
}

nb_status nb_generation_next(nb_generation *generation, const nb_piece **piece) {
    NB_REQUIRE(generation && piece, "generation or piece is NULL");
    nb_piece *next = &generation->piece;
    NB_REQUIRE(next->finish == NB_FINISH_NONE, "the generation has finished");
    if (generation->token_waits)
        NB_TRY(run_waiting_token(generation));
    NB_TRY(nb_sampler_pick(&generation->sampler, generation->logits, &next->token));
    generation->token_waits = true;
    next->generated_tokens++;
    next->finish = finish_of(generation);
    next->text =
        nb_stream_push(&generation->stream, answer_bytes(generation), next->finish != NB_FINISH_NONE);
    if (generation->stream.stopped)
        next->finish = NB_FINISH_STOP;
    *piece = next;
    return NB_OK;
}

void nb_generation_free(nb_generation *generation) {
    if (generation)
        nb_arena_free(&generation->arena);
    free(generation);
}
