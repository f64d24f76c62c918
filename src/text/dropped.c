/* Most often the output shows every message as it was given. Otherwise the template has dropped one, or has
 * edited one on purpose, as when it strips past reasoning. To tell which, it runs again with a tag such as
 * "(7)" for each message's text: no edit harms a tag, so a missing one was dropped. */
#include "text/dropped.h"

#include "base/error.h"
#include "text/unicode.h"

#include <stdlib.h>

static bool is_space(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

/* The place of the next byte that came from a message and is not white space. */
static size_t next_literal(const nb_marked_text *rendered, size_t at) {
    while (at < rendered->text.length &&
           (!rendered->is_literal.data[at] || is_space(rendered->text.data[at])))
        at++;
    return at;
}

static bool shows_every_message(nb_chat chat, const nb_marked_text *rendered) {
    size_t at = next_literal(rendered, 0);
    for (size_t i = 0; i < chat.count; i++) {
        nb_text content = chat.messages[i].content;
        for (size_t k = 0; k < content.length; k++) {
            if (is_space(content.data[k]))
                continue;
            if (at == rendered->text.length || rendered->text.data[at] != content.data[k])
                return false;
            at = next_literal(rendered, at + 1);
        }
    }
    return at == rendered->text.length;
}

/* A blank message has nothing to lose, and stays as it is. */
static nb_status tag_messages(nb_chat *chat, bool *is_missing, nb_arena *arena) {
    nb_message *tagged = nb_arena_array(arena, chat->count, sizeof *tagged);
    if (!tagged)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < chat->count; i++) {
        tagged[i] = chat->messages[i];
        is_missing[i] = nb_trim_start(tagged[i].content).length > 0;
        if (!is_missing[i])
            continue;
        const char *tag = nb_arena_format(arena, "(%zu)", i);
        if (!tag)
            return NB_ERROR_MEMORY;
        chat->spare_bytes += tagged[i].content.length;
        tagged[i].content = nb_text_of(tag);
    }
    chat->messages = tagged;
    return NB_OK;
}

static void note_tags(const nb_marked_text *rendered, bool *is_missing, size_t count) {
    const char *text = rendered->text.data; /* a NUL follows it */
    for (size_t at = 0; at < rendered->text.length; at++) {
        if (text[at] != '(' || !rendered->is_literal.data[at])
            continue;
        char *end;
        unsigned long index = strtoul(text + at + 1, &end, 10);
        if (end > text + at + 1 && *end == ')' && index < count)
            is_missing[index] = false;
    }
}

static nb_status find_missing_tag(const nb_tokenizer *tokenizer, nb_chat chat, nb_arena *arena,
                                  nb_marked_text *rendered, size_t *dropped) {
    bool *is_missing = nb_arena_array(arena, chat.count, sizeof *is_missing);
    if (!is_missing)
        return NB_ERROR_MEMORY;
    NB_TRY(tag_messages(&chat, is_missing, arena));
    NB_TRY(nb_run_template(tokenizer, chat, rendered));
    note_tags(rendered, is_missing, chat.count);
    *dropped = 0;
    while (*dropped < chat.count && !is_missing[*dropped])
        ++*dropped;
    return NB_OK;
}

nb_status nb_find_dropped(const nb_tokenizer *tokenizer, nb_chat chat, const nb_marked_text *rendered,
                          size_t *dropped) {
    *dropped = chat.count;
    if (shows_every_message(chat, rendered))
        return NB_OK;
    nb_arena arena = {0};
    nb_marked_text tagged = {0};
    nb_status status = find_missing_tag(tokenizer, chat, &arena, &tagged, dropped);
    nb_marked_text_free(&tagged);
    nb_arena_free(&arena);
    return status;
}
