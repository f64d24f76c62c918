#include "text/jinja/strings.h"

#include "text/jinja/jinja.h"
#include "text/unicode.h"

#include <string.h>
#include <utf8proc.h>

/* Returns the count of characters. */
static size_t decode(jinja_run *run, nb_text text, nb_mark mark, jinja_char *chars) {
    if (nb_utf8_check(text) != NB_OK)
        jinja_leave(run, NB_ERROR_FORMAT);
    size_t count = 0;
    for (size_t at = 0; at < text.length; count++) {
        uint32_t code = (uint8_t)text.data[at];
        at += code < 0x80 ? 1 : nb_utf8_read(text, at, &code);
        chars[count] = code | (jinja_char)mark << JINJA_MARK_SHIFT;
    }
    return count;
}

jinja_value jinja_from_utf8(jinja_run *run, nb_text text, nb_mark mark) {
    jinja_char *chars = jinja_allocate(run, text.length, sizeof *chars);
    return JINJA_VALUE(JINJA_STRING, .count = decode(run, text, mark, chars), .chars = chars);
}

jinja_value jinja_from_switched(jinja_run *run, nb_text text) {
    jinja_char *chars = jinja_allocate(run, text.length, sizeof *chars);
    size_t count = 0;
    nb_mark mark = NB_MARK_DATA;
    for (size_t start = 0, end = 0; start < text.length; start = ++end) {
        while (end < text.length && !nb_is_switch(text.data[end]))
            end++;
        count += decode(run, nb_text_part(text, start, end), mark, chars + count);
        if (end < text.length)
            mark = (nb_mark)((uint8_t)text.data[end] - (uint8_t)NB_AS_TEMPLATE[0]);
    }
    return JINJA_VALUE(JINJA_STRING, .count = count, .chars = chars);
}

nb_text jinja_utf8(jinja_run *run, jinja_value string) {
    uint8_t *bytes = jinja_allocate(run, string.count + 1, 4);
    size_t length = 0;
    for (size_t i = 0; i < string.count; i++) {
        uint32_t code = jinja_code(string, i);
        bytes[length] = (uint8_t)code;
        length += code < 0x80 ? 1 : (size_t)utf8proc_encode_char((int32_t)code, bytes + length);
    }
    return (nb_text){(const char *)bytes, length};
}

void jinja_put(jinja_run *run, jinja_vector *text, jinja_value string) {
    jinja_append(run, text, string.chars, string.count, sizeof(jinja_char));
}

void jinja_put_char(jinja_run *run, jinja_vector *text, jinja_char character) {
    jinja_append(run, text, &character, 1, sizeof character);
}

void jinja_put_ascii(jinja_run *run, jinja_vector *text, const char *ascii) {
    for (; *ascii; ascii++)
        jinja_put_char(run, text, (uint8_t)*ascii);
}

/* Templates build prompts by adding to one string in a loop. Extending it in place keeps that linear. */
jinja_value jinja_concatenate(jinja_run *run, jinja_value a, jinja_value b) {
    if (!a.count || !b.count)
        return a.count ? a : b;
    jinja_vector *text = a.growing;
    if (!text || a.chars + a.count != (const jinja_char *)text->data + text->count) {
        text = jinja_allocate(run, 1, sizeof *text);
        jinja_put(run, text, a);
    }
    jinja_put(run, text, b);
    jinja_value whole = jinja_finish(JINJA_STRING, *text);
    whole.growing = text;
    return jinja_part(whole, text->count - b.count - a.count, text->count);
}

/* Python counts the four information separators too. */
bool jinja_is_space(uint32_t code) {
    return nb_is_white_space(code) || (code >= 0x1c && code <= 0x1f);
}

bool jinja_has_at(jinja_value string, size_t index, const char *ascii) {
    for (; *ascii; ascii++, index++)
        if (index >= string.count || jinja_code(string, index) != (uint8_t)*ascii)
            return false;
    return true;
}

bool jinja_spells(jinja_value string, const char *ascii) {
    return string.kind == JINJA_STRING && jinja_has_at(string, 0, ascii) && string.count == strlen(ascii);
}

int64_t jinja_search(jinja_run *run, jinja_value string, jinja_value part, size_t start, bool backward) {
    for (size_t i = 0; start + i + part.count <= string.count; i++) {
        size_t at = backward ? string.count - part.count - i : start + i;
        size_t same = 0;
        while (same < part.count && jinja_code(string, at + same) == jinja_code(part, same))
            same++;
        jinja_spend(run, 1 + same);
        if (same == part.count)
            return (int64_t)at;
    }
    return -1;
}

static bool is_stripped(jinja_run *run, jinja_value string, size_t index, jinja_value characters) {
    jinja_spend(run, 1);
    if (!jinja_is_given(characters))
        return jinja_is_space(jinja_code(string, index));
    jinja_expect(run, characters, JINJA_STRING);
    return jinja_search(run, characters, jinja_part(string, index, index + 1), 0, false) >= 0;
}

jinja_value jinja_strip(jinja_run *run, jinja_value string, jinja_value characters, int sides) {
    size_t start = 0;
    size_t end = string.count;
    while (sides & JINJA_LEFT && start < end && is_stripped(run, string, start, characters))
        start++;
    while (sides & JINJA_RIGHT && start < end && is_stripped(run, string, end - 1, characters))
        end--;
    return jinja_part(string, start, end);
}

static bool ends_line(uint32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

jinja_value jinja_lines(jinja_run *run, jinja_value string) {
    jinja_spend(run, string.count);
    jinja_vector lines = {0};
    for (size_t start = 0, end = 0; start < string.count; start = end) {
        while (end < string.count && !ends_line(jinja_code(string, end)))
            end++;
        jinja_push(run, &lines, jinja_part(string, start, end));
        end += jinja_has_at(string, end, "\r\n") ? 2 : 1;
    }
    return jinja_finish(JINJA_LIST, lines);
}
