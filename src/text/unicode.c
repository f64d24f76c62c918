#include "text/unicode.h"

#include "base/error.h"
#include "format/metadata.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* utf8proc sorts each run of marks in quadratic time. Unicode's stream-safe text has at most 30. */
enum { MAX_MARKS_IN_A_ROW = 512 };

size_t nb_utf8_read(nb_text text, size_t offset, uint32_t *code) {
    const uint8_t *start = (const uint8_t *)text.data + offset;
    *code = *start;
    if (*start < 0x80)
        return 1;
    utf8proc_ssize_t bytes =
        utf8proc_iterate(start, (utf8proc_ssize_t)(text.length - offset), (int32_t *)code);
    return bytes > 0 ? (size_t)bytes : 0;
}

static bool has_ascii_word(nb_text text, size_t offset) {
    uint64_t word;
    if (text.length - offset < sizeof word)
        return false;
    memcpy(&word, text.data + offset, sizeof word);
    return !(word & 0x8080808080808080U);
}

nb_status nb_utf8_check(nb_text text) {
    uint32_t code;
    for (size_t at = 0, bytes; at < text.length; at += bytes) {
        bytes = has_ascii_word(text, at) ? sizeof(uint64_t) : nb_utf8_read(text, at, &code);
        NB_REQUIRE(bytes, "the text is not valid UTF-8: byte 0x%02X at offset %zu", (uint8_t)text.data[at],
                   at);
    }
    return NB_OK;
}

bool nb_is_white_space(uint32_t code) {
    if (code <= 0x85)
        return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
    utf8proc_category_t category = utf8proc_category((int32_t)code);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

size_t nb_replace_by_byte(char *text, size_t length, const char *character, char byte) {
    size_t bytes = strlen(character);
    size_t kept = 0;
    for (size_t at = 0; at < length; kept++) {
        bool found =
            text[at] == character[0] && bytes <= length - at && memcmp(text + at, character, bytes) == 0;
        text[kept] = (char)(found ? byte : text[at]);
        at += found ? bytes : 1;
    }
    return kept;
}

nb_text nb_without_bom(nb_text text) {
    const nb_text bom = nb_text_of("\uFEFF");
    bool has_bom = text.data && text.length >= bom.length && memcmp(text.data, bom.data, bom.length) == 0;
    return has_bom ? nb_text_part(text, bom.length, text.length) : text;
}

nb_text nb_trim_start(nb_text text) {
    while (text.length) {
        uint32_t code;
        size_t bytes = nb_utf8_read(text, 0, &code);
        if (!nb_is_white_space(code))
            break;
        text = nb_text_part(text, bytes, text.length);
    }
    return text;
}

nb_text nb_trim_end(nb_text text) {
    for (size_t at = text.length; at-- > 0;) {
        uint32_t code;
        if (!nb_utf8_read(text, at, &code))
            continue;
        if (!nb_is_white_space(code))
            break;
        text.length = at;
    }
    return text;
}

nb_status nb_append_nfc(nb_buffer *buffer, nb_text text) {
    size_t plain = 0; /* nothing before U+0300 changes, and its UTF-8 has no byte from 0xCC on */
    while (plain < text.length && (uint8_t)text.data[plain] < 0xcc)
        plain++;
    if (plain == text.length)
        return nb_buffer_append(buffer, text.data, text.length);
    for (size_t at = 0, marks = 0; at < text.length;) {
        uint32_t code;
        at += nb_utf8_read(text, at, &code);
        utf8proc_category_t category = utf8proc_category((int32_t)code);
        marks = category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME ? marks + 1 : 0;
        if (marks > MAX_MARKS_IN_A_ROW)
            return NB_FAIL(NB_ERROR_LIMIT, "the text has more than %d combining marks in a row",
                           MAX_MARKS_IN_A_ROW);
    }
    uint8_t *composed;
    utf8proc_ssize_t length = utf8proc_map((const uint8_t *)text.data, (utf8proc_ssize_t)text.length,
                                           &composed, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    if (length < 0) /* the text is valid */
        return NB_FAIL_MEMORY();
    nb_status status = nb_buffer_append(buffer, composed, (size_t)length);
    free(composed);
    return status;
}
