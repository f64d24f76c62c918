#include "text/calls/parser.h"

#include "base/numbers.h"

nb_status nb_call_parser_create(const nb_call_spec *spec, nb_arena *arena, nb_call_parser **parser) {
    size_t longest_token = nb_longest_token_bytes(spec->tokenizer) + 1;
    nb_call_parser *made = *parser = nb_arena_array(arena, 1, sizeof *made);
    if (!made)
        return NB_ERROR_MEMORY;
    made->spec = spec;
    made->held = nb_arena_array(arena, NB_MAX_HELD_SYMBOLS + longest_token, sizeof *made->held);
    made->text = nb_arena_array(arena, NB_MAX_HELD_SYMBOLS + longest_token, 1);
    made->json.data = nb_arena_array(arena, NB_JSON_HELD + longest_token * NB_JSON_PER_SYMBOL, 1);
    return made->held && made->text && made->json.data ? NB_OK : NB_ERROR_MEMORY;
}

static nb_symbols held_symbols(const nb_call_parser *parser) {
    return (nb_symbols){parser->held, parser->held_count};
}

/* ---- Calls ---- */

static void push_argument(nb_call_parser *parser, nb_symbol symbol) {
    size_t before = parser->json.length;
    if (nb_arguments_push(&parser->arguments, symbol))
        parser->state = parser->spec->next.count ? NB_BETWEEN_CALLS : NB_AFTER_CALLS;
    parser->pieces[parser->piece_count - 1].call.arguments.length += parser->json.length - before;
}

/* What is held is a whole head. */
static void start_call(nb_call_parser *parser, size_t tool) {
    const nb_call_spec *spec = parser->spec;
    size_t index = parser->call_count++;
    nb_call_id(spec, index, parser->ids[index]);
    parser->pieces[parser->piece_count++] =
        (nb_call_piece){.index = index,
                        .call = {.id = {parser->ids[index], NB_CALL_ID_LENGTH},
                                 .name = spec->tools[tool].name,
                                 .arguments = {parser->json.data + parser->json.length, 0}}};
    parser->arguments = (nb_arguments){.spec = spec, .tool = &spec->tools[tool], .output = &parser->json};
    parser->state = NB_IN_ARGUMENTS;
    parser->has_begun = true;
    parser->held_count = 0;
    if (spec->overlap)
        push_argument(parser, '{');
}

static void look_for_next_call(nb_call_parser *parser) {
    size_t tool = 0;
    nb_call_match match = nb_call_spec_match(parser->spec, parser->spec->next, held_symbols(parser), &tool);
    if (match == NB_MATCHES_NOT || parser->call_count == NB_MAX_CALLS)
        parser->state = NB_AFTER_CALLS;
    else if (match == NB_MATCHES_WHOLE)
        start_call(parser, tool);
}

/* ---- Text ---- */

static bool may_open(const nb_call_spec *spec, const nb_call_opening *opening, bool after_text) {
    if (spec->format->kind == NB_CALLS_HARMONY) /* what came before was a header, and no text */
        return true;
    return !after_text || (!opening->is_bare && spec->place == NB_CALLS_AFTER_TEXT);
}

static bool starts_with_marker(const nb_call_spec *spec, nb_symbols text, bool after_text) {
    for (size_t i = 0, tool; i < spec->opening_count; i++) {
        const nb_call_opening *opening = &spec->openings[i];
        nb_symbols marker = {opening->pattern.data, spec->is_barred && !after_text ? 1 : opening->marker};
        if (may_open(spec, opening, after_text) &&
            nb_call_spec_match(spec, marker, text, &tool) == NB_MATCHES_WHOLE)
            return true;
    }
    return false;
}

/* The template will write the gap again, so it is no part of the text. */
static size_t gap_in(const nb_call_spec *spec, nb_symbols text) {
    size_t longest = spec->place == NB_CALLS_AFTER_TEXT ? strlen(spec->format->gap) : 0, gap = 0;
    while (gap < longest && gap < text.count && text.data[gap] == '\n')
        gap++;
    return gap;
}

nb_symbols nb_call_parser_partial_marker(const nb_call_parser *parser) {
    nb_symbols held = held_symbols(parser);
    return nb_symbols_from(held, gap_in(parser->spec, held));
}

static void release_first(nb_call_parser *parser) {
    if (parser->held[0] < NB_SYMBOL_TOKEN) {
        parser->text[parser->text_length++] = (char)parser->held[0];
        parser->has_text = true;
    }
    memmove(parser->held, parser->held + 1, --parser->held_count * sizeof *parser->held);
}

/* Returns whether what is held starts a call, or still may. */
static bool look_for_first_call(nb_call_parser *parser) {
    const nb_call_spec *spec = parser->spec;
    nb_symbols text = nb_call_parser_partial_marker(parser);
    nb_call_match best = NB_MATCHES_NOT;
    size_t tool = 0;
    for (size_t i = 0; i < spec->opening_count && best != NB_MATCHES_WHOLE; i++)
        if (may_open(spec, &spec->openings[i], parser->has_text)) {
            nb_call_match match = nb_call_spec_match(spec, spec->openings[i].pattern, text, &tool);
            best = NB_MAX(best, match);
        }
    parser->has_begun = best != NB_MATCHES_NOT && starts_with_marker(spec, text, parser->has_text);
    if (best == NB_MATCHES_WHOLE)
        start_call(parser, tool);
    return best != NB_MATCHES_NOT;
}

bool nb_call_parser_would_begin(nb_call_parser *parser, int32_t token, nb_text bytes) {
    nb_symbols text = held_symbols(parser);
    if (nb_call_spec_is_marker(parser->spec, token))
        parser->held[text.count++] = NB_SYMBOL_TOKEN + token;
    else
        for (size_t i = 0; i < bytes.length; i++)
            parser->held[text.count++] = (uint8_t)bytes.data[i];
    size_t gap = gap_in(parser->spec, text);
    for (size_t start = gap; start < text.count; start++)
        if (starts_with_marker(parser->spec, nb_symbols_from(text, start), parser->has_text || start > gap))
            return true;
    return false;
}

/* ---- Tokens ---- */

static void push_symbol(nb_call_parser *parser, nb_symbol symbol) {
    switch (parser->state) {
    case NB_BEFORE_CALLS:
        parser->held[parser->held_count++] = symbol;
        while (parser->held_count && !look_for_first_call(parser))
            release_first(parser);
        break;
    case NB_IN_ARGUMENTS: push_argument(parser, symbol); break;
    case NB_BETWEEN_CALLS:
        parser->held[parser->held_count++] = symbol;
        look_for_next_call(parser);
        break;
    case NB_AFTER_CALLS: break;
    }
}

static void start_pieces(nb_call_parser *parser) {
    nb_json_output *json = &parser->json;
    memmove(json->data, json->data + json->length - parser->unfinished_json, parser->unfinished_json);
    json->length = parser->unfinished_json;
    parser->text_length = parser->piece_count = parser->unfinished_json = 0;
    if (parser->state == NB_IN_ARGUMENTS)
        parser->pieces[parser->piece_count++] = (nb_call_piece){
            .index = parser->call_count - 1,
            .call = {.id = nb_text_of(""), .name = nb_text_of(""), .arguments = {json->data, json->length}}};
}

static size_t unfinished_bytes(nb_text text) {
    for (size_t count = 1; count <= NB_MIN(text.length, 3); count++) {
        uint8_t byte = (uint8_t)text.data[text.length - count];
        size_t needed = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : byte >= 0xc0 ? 2 : 1;
        if (byte < 0x80 || byte >= 0xc0)
            return needed > count ? count : 0;
    }
    return 0;
}

static void end_pieces(nb_call_parser *parser) {
    if (parser->state != NB_IN_ARGUMENTS)
        return;
    nb_tool_call *call = &parser->pieces[parser->piece_count - 1].call;
    parser->unfinished_json = unfinished_bytes(call->arguments);
    call->arguments.length -= parser->unfinished_json;
    if (!call->arguments.length && !call->name.length)
        parser->piece_count--;
}

nb_text nb_call_parser_push(nb_call_parser *parser, int32_t token, nb_text bytes, bool last) {
    start_pieces(parser);
    if (nb_call_spec_is_marker(parser->spec, token))
        push_symbol(parser, NB_SYMBOL_TOKEN + token);
    else
        for (size_t i = 0; i < bytes.length; i++)
            push_symbol(parser, (uint8_t)bytes.data[i]);
    while (last && parser->held_count && !parser->has_begun && parser->spec->place != NB_CALLS_ONLY)
        release_first(parser);
    end_pieces(parser);
    return (nb_text){parser->text, parser->text_length};
}
