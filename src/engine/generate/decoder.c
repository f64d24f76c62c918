#include "engine/generate/decoder.h"

#include "base/error.h"
#include "engine/session/session.h"
#include "model/model.h"

nb_status nb_read_generate_options(const nb_session *session, const nb_generate_options *given,
                                   nb_generate_options *options) {
    *options = (nb_generate_options){.size = sizeof *options};
    return given ? nb_read_sized(options, sizeof *options, given, "options")
                 : nb_model_get_sampling(nb_session_model(session), options);
}

/* The model's stop strings count beside the caller's. */
static nb_status start_answer(nb_decoder *decoder, const nb_generation_config *config, size_t longest_token,
                              nb_arena *arena) {
    const nb_generate_options *options = &decoder->sampler.settings;
    NB_REQUIRE(options->stop || !options->stop_count, "stop is NULL");
    size_t count = nb_size_add(options->stop_count, config->stop_count);
    const char **stops = nb_arena_array(arena, NB_MOST_STOPS, sizeof *stops);
    if (!stops)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < NB_MIN(count, NB_MOST_STOPS); i++) /* the stream refuses more */
        stops[i] = i < options->stop_count ? options->stop[i] : config->stops[i - options->stop_count];
    return nb_stream_init(&decoder->answer, stops, count, longest_token, arena);
}

static nb_status start(nb_decoder *decoder, const nb_session *session, const nb_prompt *prompt,
                       nb_arena *arena, nb_prompt_text *text) {
    nb_generate_options *options = &decoder->sampler.settings;
    const nb_generation_config *config = &nb_session_model(session)->generation;
    NB_TRY(nb_generation_config_check(config, options));
    NB_TRY(nb_prompt_render(session, prompt, text));
    NB_TRY(nb_prompt_encode(text));
    size_t longest = nb_longest_token_bytes(text->tokenizer);
    NB_TRY(start_answer(decoder, config, longest, arena));
    NB_TRY(nb_stream_init(&decoder->reasoning, NULL, 0, longest, arena));
    decoder->tokenizer = text->tokenizer;
    decoder->context = nb_session_settings(session)->context;
    if (text->form == NB_PROMPT_CHAT)
        decoder->reply = nb_reply_after(text->tokenizer, &text->marked);
    decoder->drop_next_space = text->form == NB_PROMPT_CHAT && nb_tokenizer_adds_space(text->tokenizer);
    decoder->piece.prompt_tokens = nb_id_count(&text->ids);
    for (size_t i = 0; i < nb_id_count(&text->ids); i++)
        nb_sampler_note(&decoder->sampler, nb_ids(&text->ids)[i]);
    if (!options->max_tokens && config->max_length > decoder->piece.prompt_tokens)
        options->max_tokens = config->max_length - (uint32_t)decoder->piece.prompt_tokens;
    decoder->rules = (nb_logit_rules){.config = config, .tokenizer = text->tokenizer};
    return nb_logit_rules_start(&decoder->rules, nb_tokens_of(&text->ids), decoder->context,
                                &decoder->sampler, arena);
}

nb_status nb_decoder_start(nb_decoder *decoder, const nb_session *session, const nb_prompt *prompt,
                           nb_arena *arena, nb_buffer *ids) {
    nb_prompt_text text = {0};
    nb_status status = start(decoder, session, prompt, arena, &text);
    *ids = text.ids;
    nb_marked_text_free(&text.marked);
    return status;
}

static nb_finish finish_of(const nb_decoder *decoder) {
    const nb_piece *piece = &decoder->piece;
    if (!decoder->sampler.settings.ignore_eos && nb_token_ends_turn(decoder->tokenizer, piece->token))
        return NB_FINISH_END_OF_TURN;
    if (piece->generated_tokens == decoder->sampler.settings.max_tokens)
        return NB_FINISH_MAX_TOKENS;
    if (piece->prompt_tokens + piece->generated_tokens > decoder->context)
        return NB_FINISH_CONTEXT;
    return NB_FINISH_NONE;
}

static nb_text answer_bytes(nb_decoder *decoder, nb_text bytes) {
    if (bytes.length == 0)
        return bytes;
    size_t dropped = decoder->drop_next_space && bytes.data[0] == ' ';
    decoder->drop_next_space = false;
    return (nb_text){bytes.data + dropped, bytes.length - dropped};
}

static void fill_texts(nb_decoder *decoder) {
    nb_piece *piece = &decoder->piece;
    nb_reply *reply = &decoder->reply;
    nb_text none = {0}, bytes = none;
    if (piece->finish != NB_FINISH_END_OF_TURN)
        bytes = nb_reply_read(reply, piece->token, nb_token_bytes(decoder->tokenizer, piece->token));
    bool last = piece->finish != NB_FINISH_NONE, reasons = reply->part == NB_PART_REASONING;
    piece->reasoning = nb_stream_push(&decoder->reasoning, reasons ? bytes : none, last || !reasons);
    piece->text = nb_stream_push(&decoder->answer, reasons ? none : answer_bytes(decoder, bytes), last);
    piece->in_answer = !reasons && bytes.length;
    piece->still_reasoning = nb_reply_is_reasoning(reply);
}

nb_status nb_decoder_pick(nb_decoder *decoder, float *logits, const int32_t *top_ids) {
    nb_piece *next = &decoder->piece;
    size_t count = top_ids ? decoder->sampler.top : decoder->sampler.vocabulary;
    nb_logit_rules_apply(&decoder->rules, (nb_logit_row){logits, top_ids, count});
    NB_TRY(top_ids ? nb_sampler_pick_among(&decoder->sampler, logits, top_ids, &next->token)
                   : nb_sampler_pick(&decoder->sampler, logits, &next->token));
    nb_logit_rules_note(&decoder->rules, next->token);
    next->generated_tokens++;
    next->finish = finish_of(decoder);
    fill_texts(decoder);
    if (decoder->answer.stopped)
        next->finish = NB_FINISH_STOP;
    return NB_OK;
}
