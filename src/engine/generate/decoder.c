#include "engine/generate/decoder.h"

#include "base/error.h"
#include "base/numbers.h"

/* The model's stop strings count beside the caller's, but none may cut an answer that is held. */
static nb_status start_answer(nb_decoder *decoder, const nb_generation_config *config,
                              const nb_generate_options *options, const nb_reply_form *form,
                              nb_arena *arena) {
    NB_REQUIRE(options->stop || !options->stop_count, "stop is NULL");
    size_t count = form->holds_answer ? 0 : nb_size_add(options->stop_count, config->stop_count);
    const char **stops = nb_arena_array(arena, NB_MAX_STOPS, sizeof *stops);
    if (!stops)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < NB_MIN(count, NB_MAX_STOPS); i++) /* the stream refuses more */
        stops[i] = i < options->stop_count ? options->stop[i] : config->stops[i - options->stop_count];
    size_t longest_push =
        nb_longest_token_bytes(decoder->tokenizer) + (form->calls ? NB_MAX_HELD_SYMBOLS : 0);
    return nb_stream_init(&decoder->answer, stops, count, longest_push, arena);
}

nb_status nb_decoder_start(nb_decoder *decoder, const nb_generation_config *config,
                           const nb_generate_options *options, const nb_prompt_text *prompt,
                           const nb_reply_form *form, nb_arena *arena) {
    const nb_tokenizer *tokenizer = decoder->tokenizer = prompt->tokenizer;
    size_t prompt_tokens = decoder->piece.prompt_tokens = nb_id_count(&prompt->ids);
    decoder->context = prompt->context;
    decoder->max_tokens = options->max_tokens;
    if (!options->max_tokens && config->max_length > prompt_tokens)
        decoder->max_tokens = config->max_length - (uint32_t)prompt_tokens;
    nb_reply_form free_text = {0};
    if (!form && prompt->form == NB_PROMPT_CHAT)
        free_text = nb_reply_form_after(tokenizer, &prompt->marked, prompt->continued > 0);
    form = form ? form : &free_text;
    decoder->ignore_eos = options->ignore_eos && !form->holds_answer;
    NB_TRY(nb_reader_start(&decoder->reader, tokenizer, form, arena));
    NB_TRY(start_answer(decoder, config, options, form, arena));
    return nb_stream_init(&decoder->reasoning, NULL, 0, nb_longest_token_bytes(tokenizer), arena);
}

/* Nothing can follow the calls, so their end is never ignored. */
static nb_finish finish_of(const nb_decoder *decoder) {
    const nb_piece *piece = &decoder->piece;
    bool ends_turn = nb_token_ends_turn(decoder->tokenizer, piece->token);
    if (ends_turn && nb_reader_in_calls(&decoder->reader))
        return NB_FINISH_TOOL_CALLS;
    if (ends_turn && !decoder->ignore_eos)
        return NB_FINISH_END_OF_TURN;
    if (piece->generated_tokens == decoder->max_tokens)
        return NB_FINISH_MAX_TOKENS;
    if (piece->prompt_tokens + piece->generated_tokens > decoder->context)
        return NB_FINISH_CONTEXT;
    return NB_FINISH_NONE;
}

static void fill_piece(nb_decoder *decoder) {
    nb_piece *piece = &decoder->piece;
    nb_reader *reader = &decoder->reader;
    bool last = piece->finish != NB_FINISH_NONE;
    bool ends_turn = piece->finish == NB_FINISH_END_OF_TURN || piece->finish == NB_FINISH_TOOL_CALLS;
    size_t held = nb_reader_held_bytes(reader);
    nb_reading reading = nb_reader_take(reader, ends_turn ? -1 : piece->token, last);
    bool reasons = reader->reply.part == NB_PART_REASONING;
    piece->offset = nb_stream_offset(&decoder->answer, reading.text) + (reading.in_answer ? held : 0);
    piece->reasoning = nb_stream_push(&decoder->reasoning, reading.reasoning, last || !reasons);
    piece->text = nb_stream_push(&decoder->answer, reading.text, last || nb_reader_in_calls(reader));
    piece->stop = decoder->answer.met;
    piece->in_answer = reading.in_answer;
    piece->still_reasoning = nb_reply_is_reasoning(&reader->reply);
    if (reader->calls && !piece->stop.data) {
        piece->calls = reader->calls->pieces;
        piece->call_count = reader->calls->piece_count;
    }
}

void nb_decoder_take(nb_decoder *decoder, int32_t token) {
    nb_piece *next = &decoder->piece;
    next->token = token;
    next->generated_tokens++;
    next->finish = finish_of(decoder);
    fill_piece(decoder);
    if (next->stop.data)
        next->finish = NB_FINISH_STOP;
}
