#include "text/reader.h"

#include "base/error.h"
#include "text/unicode.h"

nb_reply_form nb_reply_form_after(const nb_tokenizer *tokenizer, const nb_marked_text *chat, bool continues) {
    nb_reply_form form = {.start = nb_reply_after(tokenizer, chat),
                          .drops_space = !continues && nb_tokenizer_adds_space(tokenizer)};
    if (continues) {
        form.start.has_answer = true;
        form.start.breaks = 0;
    }
    return form;
}

nb_status nb_reader_start(nb_reader *reader, const nb_tokenizer *tokenizer, const nb_reply_form *form,
                          nb_arena *arena) {
    *reader =
        (nb_reader){.tokenizer = tokenizer, .reply = form->start, .drops_next_space = form->drops_space};
    if (!form->calls)
        return NB_OK;
    NB_TRY(nb_call_parser_create(form->calls, arena, &reader->calls));
    reader->calls->has_text = form->start.has_answer && form->calls->place != NB_CALLS_ONLY;
    return NB_OK;
}

size_t nb_reader_held_bytes(const nb_reader *reader) {
    return reader->calls ? reader->calls->held_count : 0;
}

bool nb_reader_in_calls(const nb_reader *reader) {
    return reader->calls && reader->calls->has_begun;
}

static nb_text without_space(const nb_reader *reader, nb_text bytes) {
    bool drops = reader->drops_next_space && bytes.length && bytes.data[0] == ' ';
    return drops ? nb_text_part(bytes, 1, bytes.length) : bytes;
}

bool nb_reader_would_call(nb_reader *reader, int32_t token) {
    nb_reply reply = reader->reply;
    nb_text bytes = nb_reply_read(&reply, token, nb_token_bytes(reader->tokenizer, token));
    return nb_call_parser_would_begin(reader->calls, token, without_space(reader, bytes));
}

static nb_reading read_without_calls(nb_reader *reader, int32_t token) {
    if (token < 0)
        return (nb_reading){0};
    nb_text bytes = nb_reply_read(&reader->reply, token, nb_token_bytes(reader->tokenizer, token));
    if (reader->reply.part == NB_PART_REASONING)
        return (nb_reading){.reasoning = bytes};
    nb_reading reading = {.text = without_space(reader, bytes), .in_answer = bytes.length > 0};
    reader->drops_next_space &= !bytes.length;
    return reading;
}

/* Harmony names a tool in a message's header, and nothing else there is text. */
static nb_reading read_harmony(nb_reader *reader, int32_t token) {
    bool was_in_header = reader->reply.part == NB_PART_HEADER;
    nb_reading reading = read_without_calls(reader, token);
    if (was_in_header || reader->reply.part == NB_PART_HEADER)
        nb_call_parser_push(reader->calls, token, nb_token_bytes(reader->tokenizer, token), false);
    return reading;
}

nb_reading nb_reader_take(nb_reader *reader, int32_t token, bool last) {
    nb_call_parser *calls = reader->calls;
    if (!calls)
        return read_without_calls(reader, token);
    if (calls->has_begun) {
        nb_call_parser_push(calls, token, nb_token_bytes(reader->tokenizer, token), last);
        return (nb_reading){0};
    }
    nb_reading reading;
    if (calls->spec->format->kind == NB_CALLS_HARMONY) {
        reading = read_harmony(reader, token);
    } else {
        reading = read_without_calls(reader, token);
        reading.text =
            nb_call_parser_push(calls, reader->reply.part == NB_PART_ANSWER ? token : -1, reading.text, last);
        reading.in_answer &=
            !nb_call_spec_is_marker(calls->spec, token) && calls->spec->place != NB_CALLS_ONLY;
    }
    if (calls->has_begun) {
        reader->reply.part = NB_PART_ANSWER;
        reading.in_answer = reading.text.length > 0;
    }
    return reading;
}
