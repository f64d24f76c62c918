#include "engine/generate/decoder.h"

#include "base/error.h"
#include "base/numbers.h"

/* The model's stop strings count beside the caller's. */
static nb_status start_answer(nb_decoder *decoder, const nb_generation_config *config,
                              const nb_generate_options *options, nb_arena *arena) {
    NB_REQUIRE(options->stop || !options->stop_count, "stop is NULL");
    size_t count = nb_size_add(options->stop_count, config->stop_count);
    const char **stops = nb_arena_array(arena, NB_MAX_STOPS, sizeof *stops);
    if (!stops)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < NB_MIN(count, NB_MAX_STOPS); i++) /* the stream refuses more */
        stops[i] = i < options->stop_count ? options->stop[i] : config->stops[i - options->stop_count];
    return nb_stream_init(&decoder->answer, stops, count, nb_longest_token_bytes(decoder->tokenizer), arena);
}

nb_status nb_decoder_start(nb_decoder *decoder, const nb_generation_config *config,
                           const nb_generate_options *options, const nb_prompt_text *prompt,
                           nb_arena *arena) {
    const nb_tokenizer *tokenizer = decoder->tokenizer = prompt->tokenizer;
    size_t prompt_tokens = decoder->piece.prompt_tokens = nb_id_count(&prompt->ids);
    decoder->context = prompt->context;
    decoder->ignore_eos = options->ignore_eos;
    decoder->max_tokens = options->max_tokens;
    if (!options->max_tokens && config->max_length > prompt_tokens)
        decoder->max_tokens = config->max_length - (uint32_t)prompt_tokens;
    if (prompt->form == NB_PROMPT_CHAT) {
        decoder->reply = nb_reply_after(tokenizer, &prompt->marked);
        decoder->drop_next_space = nb_tokenizer_adds_space(tokenizer);
    }
    NB_TRY(start_answer(decoder, config, options, arena));
    return nb_stream_init(&decoder->reasoning, NULL, 0, nb_longest_token_bytes(tokenizer), arena);
}

static nb_finish finish_of(const nb_decoder *decoder) {
    const nb_piece *piece = &decoder->piece;
    if (!decoder->ignore_eos && nb_token_ends_turn(decoder->tokenizer, piece->token))
        return NB_FINISH_END_OF_TURN;
    if (piece->generated_tokens == decoder->max_tokens)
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

void nb_decoder_take(nb_decoder *decoder, int32_t token) {
    nb_piece *next = &decoder->piece;
    next->token = token;
    next->generated_tokens++;
    next->finish = finish_of(decoder);
    fill_texts(decoder);
    if (decoder->answer.stopped)
        next->finish = NB_FINISH_STOP;
}
