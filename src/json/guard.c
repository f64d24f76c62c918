#include "json/guard.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

/* Items with commas between, as inside a list. */
typedef struct items {
    nb_text text;
    size_t values;
    size_t depth;
    size_t longest; /* no token has more bytes */
    size_t closed;  /* the bytes up to where the first list or object ends, or 0 */
    bool cut_short;
} items;

static size_t larger(size_t a, size_t b) {
    return a > b ? a : b;
}

/* Stops at the end of the list, after `count` items, or past `most_values`. */
static items look_over(nb_text text, size_t count, size_t most_values) {
    items seen = {0};
    size_t at = 0, start = 0, depth = 0;
    for (; at < text.length && seen.values <= most_values; at++) {
        char c = text.data[at];
        if (c == '"')
            while (++at < text.length && text.data[at] != '"')
                at += text.data[at] == '\\';
        bool opens = c == '[' || c == '{', closes = c == ']' || c == '}';
        if (!opens && !closes && c != ',')
            continue;
        if (!depth && (closes || (c == ',' && --count == 0)))
            break;
        depth = depth + opens - closes;
        if (closes && !depth && !seen.closed)
            seen.closed = at + 1;
        seen.values += !closes;
        seen.depth = larger(seen.depth, depth);
        seen.longest = larger(seen.longest, at - start);
        start = at;
    }
    seen.text = (nb_text){text.data, at < text.length ? at : text.length};
    seen.longest = larger(seen.longest, at - start);
    seen.cut_short = depth > 0;
    return seen;
}

nb_json_limits nb_json_measure(nb_text text, size_t most_values) {
    items whole = look_over(text, 1, most_values);
    return (nb_json_limits){whole.depth, whole.values};
}

/* Jansson's lexer does not notice when it fails to double its buffer: it drops a byte, and then misreads,
 * aborts or runs off the end. So the items are read after a string of spaces that grows the buffer for good,
 * and which is not closed if memory ran out. */
enum { OPENING, SPACES, CLOSING, ITEMS, END, PARTS };

static size_t feed(void *buffer, size_t room, void *user) {
    nb_text *parts = user, *part = parts;
    while (!part->length && part < &parts[END])
        part++;
    if (part == &parts[CLOSING] && errno == ENOMEM)
        return 0;
    size_t count = room < part->length ? room : part->length;
    if (part == &parts[SPACES]) {
        memset(buffer, ' ', count);
    } else {
        memcpy(buffer, part->data, count);
        part->data += count;
    }
    part->length -= count;
    return count;
}

static nb_status load(items given, size_t flags, nb_json_limits most, json_t **array, json_error_t *error) {
    *array = NULL;
    if (given.depth > most.depth || given.values > most.values)
        return NB_ERROR_LIMIT;
    nb_text parts[PARTS] = {{"[\"", 2}, {NULL, 16}, {"\",", 2}, given.text, {"]", !given.cut_short}};
    while (2 * parts[SPACES].length < given.longest + 2) /* a power of two just overfills the buffer */
        parts[SPACES].length *= 2;
    errno = 0;
    *array = json_load_callback(feed, parts, flags, error);
    if (!*array)
        return errno == ENOMEM ? NB_ERROR_MEMORY : NB_ERROR_FORMAT;
    json_array_remove(*array, 0); /* the spaces */
    return NB_OK;
}

static size_t after_spaces(nb_text text, size_t at) {
    while (at < text.length && text.data[at] && strchr(" \t\r\n", text.data[at]))
        at++;
    return at;
}

static nb_status refuse(nb_text text, size_t at, const char *cause, json_error_t *error) {
    *error = (json_error_t){.line = 1};
    snprintf(error->text, sizeof error->text, "%s", cause);
    for (size_t i = 0; i < at; i++)
        error->line += text.data[i] == '\n';
    return NB_ERROR_FORMAT;
}

nb_status nb_json_load(nb_text text, size_t flags, nb_json_limits most, json_t **value, json_error_t *error) {
    *value = NULL;
    if (after_spaces(text, 0) == text.length)
        return refuse(text, 0, "it is empty", error);
    items whole = look_over(text, 1, most.values);
    if (whole.closed) {
        whole.text.length = whole.closed;
        whole.cut_short = false;
    }
    json_t *array;
    nb_status status = load(whole, flags, most, &array, error);
    size_t rest = after_spaces(text, whole.text.length);
    if (status == NB_OK && rest < text.length)
        status = refuse(text, rest, "it goes on after its end", error);
    if (status == NB_OK)
        *value = json_incref(json_array_get(array, 0));
    json_decref(array);
    return status;
}

size_t nb_json_span(nb_text list, size_t count) {
    return look_over(list, count, SIZE_MAX).text.length;
}

nb_status nb_json_load_span(nb_text span, size_t flags, nb_json_limits most, json_t **array) {
    return load(look_over(span, SIZE_MAX, most.values), flags, most, array, NULL);
}
