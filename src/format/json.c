#include "format/json.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/numbers.h"
#include "format/metadata.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A tokenizer.json with 260,000 tokens has about 33 MB. Jansson takes up to 250 bytes for a value. */
enum { MAX_JSON_MIB = 128, MAX_VALUES = 1 << 21, MAX_DEPTH = 64, ITEMS_AT_ONCE = 1024 };

/* Items with commas between, as inside a list. They need not be valid. */
typedef struct items {
    nb_text text;
    size_t values;
    size_t depth;
    size_t longest; /* no token has more bytes */
    bool cut_short;
} items;

/* Stops at the end of the list, after `most` items, or past `most_values`. */
static items look_over(nb_text text, size_t most, size_t most_values) {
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
        if (!depth && (closes || (c == ',' && --most == 0)))
            break;
        depth = depth + opens - closes;
        seen.values += !closes;
        seen.depth = NB_MAX(seen.depth, depth);
        seen.longest = NB_MAX(seen.longest, at - start);
        start = at;
    }
    seen.text = (nb_text){text.data, NB_MIN(at, text.length)};
    seen.longest = NB_MAX(seen.longest, at - start);
    seen.cut_short = depth > 0;
    return seen;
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
    size_t count = NB_MIN(room, part->length);
    if (part == &parts[SPACES]) {
        memset(buffer, ' ', count);
    } else {
        memcpy(buffer, part->data, count);
        part->data += count;
    }
    part->length -= count;
    return count;
}

/* The items start at index 1 of `*list`. */
static nb_status load(const char *name, items given, size_t flags, json_t **list, json_error_t *error) {
    if (given.depth > MAX_DEPTH || given.values > MAX_VALUES)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is nested more than %d deep, or has more than %d values", name,
                       MAX_DEPTH, MAX_VALUES);
    nb_text parts[PARTS] = {{"[\"", 2}, {NULL, 16}, {"\",", 2}, given.text, {"]", !given.cut_short}};
    while (parts[SPACES].length < given.longest)
        parts[SPACES].length *= 2;
    errno = 0;
    *list = json_load_callback(feed, parts, flags, error);
    if (*list)
        return NB_OK;
    if (errno == ENOMEM)
        return NB_FAIL_MEMORY();
    return NB_FAIL(NB_ERROR_FORMAT, "%s is not valid JSON: line %d: %s", name, error->line, error->text);
}

static nb_status load_without_nuls(const char *name, items given, json_t **list) {
    nb_buffer copy = {0};
    NB_TRY(nb_buffer_append(&copy, given.text.data, given.text.length));
    for (char *escape = strchr(copy.data, '\\'); escape && escape[1]; escape = strchr(escape + 2, '\\'))
        if (strncmp(escape, "\\u0000", 6) == 0)
            memcpy(escape + 2, (char[]){'F', 'D', 'D', '0'}, 4);
    given.text.data = copy.data;
    nb_status status = load(name, given, 0, list, &(json_error_t){0});
    nb_buffer_free(&copy);
    return status;
}

nb_status nb_json_parse(const char *name, nb_text text, size_t flags, json_t **json) {
    items whole = look_over(text, 1, MAX_VALUES);
    if (!text.length || (whole.text.length < text.length && !whole.cut_short))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not valid JSON: it is empty, or goes on after its end", name);
    json_t *list = NULL;
    json_error_t error;
    nb_status status = load(name, whole, flags, &list, &error);
    if (status == NB_ERROR_FORMAT && json_error_code(&error) == json_error_null_byte_in_key &&
        flags & JSON_ALLOW_NUL)
        status = load_without_nuls(name, whole, &list);
    if (status == NB_OK && !json_is_object(json_array_get(list, 1)))
        status = NB_FAIL(NB_ERROR_FORMAT, "%s does not hold a JSON object", name);
    *json = status == NB_OK ? json_incref(json_array_get(list, 1)) : NULL;
    json_decref(list);
    return status;
}

/* Moves past `mark` if that is the next thing but white space. */
static bool take(nb_text text, size_t *at, char mark) {
    while (*at < text.length && text.data[*at] && strchr(" \t\r\n", text.data[*at]))
        ++*at;
    bool found = *at < text.length && text.data[*at] == mark;
    *at += found;
    return found;
}

/* The offset after the bracket that opens the array, or 0. Quotes inside a string are escaped, so no
 * string's content can match. */
static size_t find_array(nb_text text, const char *key) {
    size_t at = 0, length = strlen(key);
    for (const char *found; (found = memmem(text.data + at, text.length - at, key, length));) {
        at = (size_t)(found - text.data) + length;
        if (take(text, &at, ':') && take(text, &at, '['))
            return at;
    }
    return 0;
}

static nb_status refuse_items(const char *path, const nb_json_list *list, size_t index) {
    return NB_FAIL(NB_ERROR_FORMAT, "%s is not valid JSON: item %zu of %s, or one soon after", path, index,
                   list->key);
}

static nb_status visit_some(const char *path, items some, const nb_json_list *list, size_t *index) {
    json_t *loaded = NULL;
    nb_status status = load(path, some, JSON_ALLOW_NUL, &loaded, &(json_error_t){0});
    if (status == NB_ERROR_FORMAT) /* the line that Jansson counted is not the file's */
        return refuse_items(path, list, *index);
    for (size_t i = 1; status == NB_OK && i < json_array_size(loaded); i++, ++*index)
        status = list->visit(list->user, json_array_get(loaded, i));
    json_decref(loaded);
    return status;
}

static nb_status visit_items(const char *path, nb_text text, const nb_json_list *list, size_t *at) {
    size_t end =
        *at + look_over((nb_text){text.data + *at, text.length - *at}, NB_MAX_STRINGS, SIZE_MAX).text.length;
    if (take(text, &end, ','))
        return NB_FAIL(NB_ERROR_LIMIT, "%s has more than %d items in %s", path, NB_MAX_STRINGS, list->key);
    if (take(text, at, ']'))
        return NB_OK;
    size_t index = 0;
    do {
        items some = look_over((nb_text){text.data + *at, text.length - *at}, ITEMS_AT_ONCE, MAX_VALUES);
        NB_TRY(visit_some(path, some, list, &index));
        *at += some.text.length;
    } while (take(text, at, ','));
    return take(text, at, ']') ? NB_OK : refuse_items(path, list, index);
}

static nb_status parse_around(const char *path, nb_text text, const nb_json_list *list, json_t **json) {
    if (text.length > (size_t)MAX_JSON_MIB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is larger than %d MiB", path, MAX_JSON_MIB);
    size_t start = list ? find_array(text, list->key) : 0, end = start;
    if (!start)
        return nb_json_parse(path, text, JSON_ALLOW_NUL, json);
    NB_TRY(visit_items(path, text, list, &end));
    nb_buffer rest = {0};
    nb_status status = nb_buffer_append(&rest, text.data, start);
    if (status == NB_OK)
        status = nb_buffer_append(&rest, text.data + end - 1, text.length - end + 1);
    if (status == NB_OK)
        status = nb_json_parse(path, (nb_text){rest.data, rest.length}, JSON_ALLOW_NUL, json);
    nb_buffer_free(&rest);
    return status;
}

static nb_status read_file(const char *folder, const char *name, bool required, const nb_json_list *list,
                           json_t **json) {
    *json = NULL;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return NB_FAIL(NB_ERROR_LIMIT, "the path of %s is too long", name);
    if (!required && access(path, F_OK) != 0 && errno == ENOENT)
        return NB_OK;
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_status status =
        parse_around(path, (nb_text){file.data ? (const char *)file.data : "", file.bytes}, list, json);
    nb_mapping_close(&file);
    return status;
}

nb_status nb_json_read(const char *folder, const char *name, bool required, json_t **json) {
    return read_file(folder, name, required, NULL, json);
}

nb_status nb_json_read_around(const char *folder, const char *name, const nb_json_list *list, json_t **json) {
    return read_file(folder, name, false, list, json);
}
