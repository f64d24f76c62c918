#include "text/spans.h"

#include "base/error.h"
#include "format/metadata.h"
#include "text/keys.h"
#include "text/unicode.h"

#include <string.h>
#include <utf8proc.h>

enum { MAX_PARTS = 4 }; /* of a character's canonical decomposition */

/* The start of the first span, its end, the start of the second, and so on. */
static size_t *place_at(nb_spans spans, size_t index) {
    return index % 2 ? &spans.items[index / 2].end : &spans.items[index / 2].start;
}

void nb_spans_shift(nb_spans spans, size_t bytes) {
    for (size_t i = 0; i < 2 * spans.count; i++)
        *place_at(spans, i) += bytes;
}

/* The added space counts as a part of the first character. */
void nb_spans_undo_spaces(nb_spans spans, nb_text text, bool has_marks) {
    const nb_text mark = nb_text_of(NB_SPACE_MARK);
    size_t spaced = 1, given = 0;
    for (size_t i = 0; i < 2 * spans.count; i++) {
        for (; spaced < *place_at(spans, i); spaced++) {
            bool is_mark = has_marks && text.length - given >= mark.length &&
                           memcmp(text.data + given, mark.data, mark.length) == 0;
            given += is_mark ? mark.length : 1;
        }
        *place_at(spans, i) = given;
    }
}

/* ---- NFC ----
 *
 * As in `tokenizers`, each given character is counted with the first part of its decomposition. A character
 * of the NFC stands at the next given one, and uses up as many as its parts count. */

typedef struct part {
    int32_t code; /* -1 once it is used up */
    bool counts;
} part;

static size_t decompose(uint32_t code, int32_t *codes) {
    return (size_t)utf8proc_decompose_char((int32_t)code, codes, MAX_PARTS, UTF8PROC_DECOMPOSE, NULL);
}

static int combining_class(int32_t code) {
    return utf8proc_get_property(code)->combining_class;
}

/* Keeps the marks after a letter in their canonical order. */
static nb_status add_part(nb_buffer *buffer, part added) {
    NB_TRY(nb_buffer_append(buffer, &added, sizeof added));
    part *parts = (part *)(void *)buffer->data;
    size_t at = buffer->length / sizeof added - 1;
    for (int class = combining_class(added.code); class && at && combining_class(parts[at - 1].code) > class;
         at--)
        parts[at] = parts[at - 1];
    parts[at] = added;
    return NB_OK;
}

static nb_status decompose_text(nb_text text, nb_buffer *parts) {
    for (size_t at = 0; at < text.length;) {
        uint32_t code;
        int32_t codes[MAX_PARTS];
        at += nb_utf8_read(text, at, &code);
        for (size_t i = 0, count = decompose(code, codes); i < count; i++)
            NB_TRY(add_part(parts, (part){codes[i], i == 0}));
    }
    return NB_OK;
}

/* Uses up the parts of a character, moves `*next` to the first part that is left, and gives their count. */
static size_t use_parts(uint32_t code, part **next, const part *end) {
    int32_t codes[MAX_PARTS];
    size_t counted = 0;
    for (size_t i = 0, count = decompose(code, codes); i < count; i++) {
        part *found = *next;
        while (found < end && found->code != codes[i])
            found++;
        if (found == end)
            continue;
        counted += found->counts;
        found->code = -1;
    }
    while (*next < end && (*next)->code < 0)
        ++*next;
    return counted;
}

static void follow_parts(nb_spans spans, nb_text text, nb_text normal, nb_buffer *parts) {
    part *next = (part *)(void *)parts->data, *end = next + parts->length / sizeof *next;
    size_t mapped = 0, given = 0, latest = 0; /* where the given character that was last used up starts */
    for (size_t at = 0; at < normal.length;) {
        uint32_t code;
        at += nb_utf8_read(normal, at, &code);
        size_t counted = use_parts(code, &next, end);
        size_t source = counted ? given : latest;
        for (; mapped < 2 * spans.count && *place_at(spans, mapped) < at; mapped++)
            *place_at(spans, mapped) = source;
        for (; counted; counted--) {
            latest = given;
            given += nb_utf8_read(text, given, &code);
        }
    }
}

nb_status nb_spans_undo_nfc(nb_spans spans, nb_text text, nb_text normal) {
    if (text.length == normal.length && memcmp(text.data, normal.data, text.length) == 0)
        return NB_OK;
    nb_buffer parts = {0};
    nb_status status = decompose_text(text, &parts);
    if (status == NB_OK)
        follow_parts(spans, text, normal, &parts);
    nb_buffer_free(&parts);
    return status;
}

static bool is_inside_character(nb_text text, size_t at) {
    return at < text.length && ((uint8_t)text.data[at] & 0xc0) == 0x80;
}

void nb_spans_finish(nb_spans spans, nb_text text) {
    for (size_t i = 0; i < spans.count; i++) {
        nb_token_span *span = &spans.items[i];
        while (is_inside_character(text, span->start))
            span->start--;
        span->end++;
        while (is_inside_character(text, span->end))
            span->end++;
    }
}
