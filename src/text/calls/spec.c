#include "text/calls/spec.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/parts.h"
#include "text/unicode.h"

/* ---- Spelling a format ---- */

bool nb_call_spec_is_marker(const nb_call_spec *spec, int32_t token) {
    for (size_t i = 0; i < spec->marker_count; i++)
        if (spec->markers[i] == token)
            return true;
    return false;
}

/* Some vocabularies have line breaks or "[" as user-defined tokens. Those stay text. */
static int32_t marker_at(const nb_tokenizer *tokenizer, const char *text, size_t *length) {
    if (*text != '<' && *text != '[')
        return -1;
    int32_t token = nb_specials_match(&tokenizer->specials, &tokenizer->vocabulary, NB_MATCH_ANY,
                                      nb_text_of(text), NULL, length);
    return token >= 0 && *length > 2 && strchr(">]", text[*length - 1]) ? token : -1;
}

static nb_symbol symbol_of(char byte) {
    if (byte == *NB_CALL_NAME)
        return NB_SYMBOL_NAME;
    return byte == *NB_CALL_ID ? NB_SYMBOL_ID : (uint8_t)byte;
}

nb_status nb_call_spec_spell(nb_call_spec *spec, const char *text, nb_arena *arena, nb_symbols *symbols) {
    const nb_tokenizer *tokenizer = spec->tokenizer;
    nb_symbol *data = text ? nb_arena_array(arena, strlen(text) + 1, sizeof *data) : NULL;
    if (!data)
        return NB_ERROR_MEMORY;
    size_t count = 0;
    bool adds_space = nb_space_follows_marker(tokenizer);
    while (*text) {
        size_t length = 0;
        int32_t token = marker_at(tokenizer, text, &length);
        if (token < 0) {
            if (adds_space && count && data[count - 1] >= NB_SYMBOL_TOKEN && *text != ' ')
                data[count++] = ' ';
            data[count++] = symbol_of(*text++);
            continue;
        }
        if (!nb_call_spec_is_marker(spec, token) && spec->marker_count < NB_MAX_CALL_MARKERS)
            spec->markers[spec->marker_count++] = token;
        data[count++] = NB_SYMBOL_TOKEN + token;
        text += length;
    }
    *symbols = (nb_symbols){data, count};
    return NB_OK;
}

static const char *brace(const nb_call_spec *spec) {
    return spec->overlap ? "{" : "";
}

static size_t through_name(nb_symbols pattern) {
    size_t count = 0;
    while (pattern.data[count] != NB_SYMBOL_NAME)
        count++;
    return count + 2; /* and its closing quote */
}

static nb_status add_opening(nb_call_spec *spec, const char *marker, const char *start, const char *rest,
                             nb_arena *arena) {
    nb_call_opening *opening = &spec->openings[spec->opening_count++];
    nb_symbols spelled;
    NB_TRY(nb_call_spec_spell(spec, marker, arena, &spelled));
    NB_TRY(nb_call_spec_spell(spec, nb_arena_format(arena, "%s%s%s", start, rest, brace(spec)), arena,
                              &opening->pattern));
    opening->is_bare = marker[0] == '{' || marker[1] == '{';
    bool may_be_answer = opening->is_bare && spec->place == NB_CALLS_OR_ANSWER;
    opening->marker = may_be_answer ? through_name(opening->pattern) : spelled.count;
    return NB_OK;
}

/* A model that must call is held to its template's spelling. One that chooses must be free to do so in the
 * words that it was trained on. */
static nb_status spell_format(nb_call_spec *spec, nb_arena *arena) {
    const nb_call_format *format = spec->format;
    NB_TRY(add_opening(spec, format->marker, format->open, format->head, arena));
    for (size_t i = 0; i < NB_MAX_CALL_VARIANTS && spec->place != NB_CALLS_ONLY; i++) {
        nb_call_variant variant = format->variants[i];
        if (variant.marker)
            NB_TRY(add_opening(spec, variant.marker, variant.marker, variant.rest, arena));
    }
    if (format->separator) {
        char *next =
            nb_arena_format(arena, "%s%s%s%s", format->tail, format->separator, format->head, brace(spec));
        NB_TRY(nb_call_spec_spell(spec, next, arena, &spec->next));
    }
    if (format->syntax != NB_ARGUMENTS_JSON) {
        const char *end = format->syntax == NB_ARGUMENTS_XML ? NB_XML_VALUE_CLOSE : NB_GEMMA_QUOTE;
        NB_TRY(nb_call_spec_spell(spec, end, arena, &spec->string_end));
    }
    return nb_call_spec_spell(spec, nb_arena_format(arena, "%s%s", format->tail, format->close), arena,
                              &spec->last);
}

/* ---- Tools ---- */

/* Formats write a name without escapes. */
static nb_status check_name(nb_text name) {
    bool is_plain = name.length > 0 && name.length <= NB_LONGEST_TOOL_NAME && nb_utf8_check(name) == NB_OK;
    for (size_t i = 0; is_plain && i < name.length; i++)
        is_plain = (uint8_t)name.data[i] >= ' ' && !strchr("\"\\<>[]{}", name.data[i]);
    NB_REQUIRE(
        is_plain,
        "the tool '%.*s' needs a name of 1 to %d bytes, without control characters or any of \"\\<>[]{}",
        NB_QUOTED(name), NB_LONGEST_TOOL_NAME);
    return NB_OK;
}

nb_status nb_call_spec_init(nb_call_spec *spec, const nb_tokenizer *tokenizer, const nb_tool *tools,
                            size_t tool_count, nb_call_place place, nb_arena *arena) {
    const nb_call_format *format = nb_call_format_of(tokenizer);
    *spec = (nb_call_spec){.tokenizer = tokenizer,
                           .format = format,
                           .place = place,
                           .words = nb_value_words_of(tokenizer),
                           .overlap = format->syntax != NB_ARGUMENTS_XML,
                           .tools = nb_arena_array(arena, tool_count + 1, sizeof *spec->tools),
                           .tool_count = tool_count};
    if (!spec->tools)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < tool_count; i++) {
        nb_text name = tools[i].name;
        NB_TRY(check_name(name));
        spec->tools[i].name = (nb_text){nb_arena_string(arena, name.data, name.length), name.length};
        if (!spec->tools[i].name.data)
            return NB_ERROR_MEMORY;
    }
    return spell_format(spec, arena);
}

/* Mistral's templates insist on nine letters or digits. */
void nb_call_id(const nb_call_spec *spec, size_t index, char id[NB_CALL_ID_LENGTH]) {
    static const char alphabet[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    uint64_t bits = nb_hash_mix(nb_hash_mix(spec->id_seed + index));
    for (size_t i = 0; i < NB_CALL_ID_LENGTH; i++, bits /= sizeof alphabet - 1)
        id[i] = alphabet[bits % (sizeof alphabet - 1)];
}

/* ---- Matching ---- */

static nb_call_match match_name(const nb_call_spec *spec, nb_symbols rest, nb_symbols text, size_t *tool) {
    nb_call_match best = NB_MATCHES_NOT;
    for (size_t i = 0; i < spec->tool_count && best != NB_MATCHES_WHOLE; i++) {
        nb_text name = spec->tools[i].name;
        size_t same = 0;
        while (same < name.length && same < text.count && text.data[same] == (uint8_t)name.data[same])
            same++;
        nb_call_match match = same == text.count ? NB_MATCHES_SO_FAR : NB_MATCHES_NOT;
        if (same == name.length)
            match = nb_call_spec_match(spec, rest, nb_symbols_from(text, same), tool);
        best = NB_MAX(best, match);
        *tool = i;
    }
    return best;
}

nb_call_match nb_call_spec_match(const nb_call_spec *spec, nb_symbols pattern, nb_symbols text,
                                 size_t *tool) {
    for (size_t i = 0, at = 0; i < pattern.count; i++) {
        nb_symbol wanted = pattern.data[i];
        if (at >= text.count)
            return NB_MATCHES_SO_FAR;
        if (wanted == NB_SYMBOL_NAME)
            return match_name(spec, nb_symbols_from(pattern, i + 1), nb_symbols_from(text, at), tool);
        if (wanted != NB_SYMBOL_ID && wanted != text.data[at])
            return NB_MATCHES_NOT;
        at += wanted == NB_SYMBOL_ID ? NB_CALL_ID_LENGTH : 1;
    }
    return NB_MATCHES_WHOLE;
}
