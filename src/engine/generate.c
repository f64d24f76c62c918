#include "backend/ops.h"
#include "base/error.h"
#include "engine/prompt.h"
#include "engine/sampler.h"
#include "engine/session.h"
#include "engine/stream.h"
#include "text/reasoning.h"

#include <stdlib.h>

struct nb_generation {
    nb_session *session;
    const nb_tokenizer *tokenizer;
    nb_arena arena;
    nb_sampler sampler;
    nb_reply reply;
    nb_stream answer, reasoning;
    nb_batch batch;       /* holds the last logits */
    bool token_waits;     /* the piece's token has not been run; the last one never is */
    bool drop_next_space; /* SentencePiece puts one before a chat's answer */
    nb_piece piece;
};

static nb_status prepare_batch(nb_generation *generation) {
    uint32_t top = generation->sampler.top, count = top ? top : generation->sampler.vocabulary;
    generation->batch =
        (nb_batch){.size = sizeof(nb_batch),
                   .logits = nb_arena_array(&generation->arena, count, sizeof(float)),
                   .logits_capacity = count,
                   .top = top,
                   .top_ids = nb_arena_array(&generation->arena, NB_MAX_CANDIDATES, sizeof(int32_t))};
    return generation->batch.logits && generation->batch.top_ids ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status start(nb_generation *generation, const nb_prompt *prompt, const nb_generate_options *options,
                       nb_prompt_text *text) {
    uint32_t vocabulary = nb_session_vocabulary(generation->session);
    NB_TRY(nb_sampler_init(&generation->sampler, options, vocabulary, &generation->arena));
    NB_TRY(nb_prompt_render(generation->session, prompt, text));
    NB_TRY(nb_prompt_encode(text));
    size_t longest = nb_longest_token_bytes(text->tokenizer);
    NB_TRY(
        nb_stream_init(&generation->answer, options->stop, options->stop_count, longest, &generation->arena));
    NB_TRY(nb_stream_init(&generation->reasoning, NULL, 0, longest, &generation->arena));
    NB_TRY(prepare_batch(generation));
    NB_TRY(nb_read_prompt(generation->session, &text->ids, generation->batch));
    generation->tokenizer = text->tokenizer;
    if (text->form == NB_PROMPT_CHAT)
        generation->reply = nb_reply_after(text->tokenizer, &text->marked);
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
    nb_batch batch = generation->batch;
    batch.inputs = &input;
    batch.input_count = 1;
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

static nb_text answer_bytes(nb_generation *generation, nb_text bytes) {
    if (bytes.length == 0)
        return bytes;
    size_t dropped = generation->drop_next_space && bytes.data[0] == ' ';
    generation->drop_next_space = false;
    return (nb_text){bytes.data + dropped, bytes.length - dropped};
}

static void fill_texts(nb_generation *generation) {
    nb_piece *piece = &generation->piece;
    nb_reply *reply = &generation->reply;
    nb_text none = {0}, bytes = none;
    if (piece->finish != NB_FINISH_END_OF_TURN)
        bytes = nb_reply_read(reply, piece->token, nb_token_bytes(generation->tokenizer, piece->token));
    bool last = piece->finish != NB_FINISH_NONE, reasons = reply->part == NB_PART_REASONING;
    piece->reasoning = nb_stream_push(&generation->reasoning, reasons ? bytes : none, last || !reasons);
    piece->text = nb_stream_push(&generation->answer, reasons ? none : answer_bytes(generation, bytes), last);
    piece->still_reasoning = nb_reply_is_reasoning(reply);
}

nb_status nb_generation_next(nb_generation *generation, const nb_piece **piece) {
    NB_REQUIRE(generation && piece, "generation or piece is NULL");
    nb_piece *next = &generation->piece;
    NB_REQUIRE(next->finish == NB_FINISH_NONE, "the generation has finished");
    if (generation->token_waits)
        NB_TRY(run_waiting_token(generation));
    const nb_batch *batch = &generation->batch;
    NB_TRY(batch->top
               ? nb_sampler_pick_among(&generation->sampler, batch->logits, batch->top_ids, &next->token)
               : nb_sampler_pick(&generation->sampler, batch->logits, &next->token));
    generation->token_waits = true;
    next->generated_tokens++;
    next->finish = finish_of(generation);
    fill_texts(generation);
    if (generation->answer.stopped)
        next->finish = NB_FINISH_STOP;
    *piece = next;
    return NB_OK;
}

void nb_generation_free(nb_generation *generation) {
    if (generation)
        nb_arena_free(&generation->arena);
    free(generation);
}
