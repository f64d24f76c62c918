#include "format/jansson_file.h"

#include "base/error.h"
#include "base/mapping.h"
#include "format/metadata.h"
#include "json/guard.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A tokenizer.json with 260,000 tokens has about 33 MB. */
enum { MAX_JSON_MIB = 128, ITEMS_AT_ONCE = 1024 };
static const nb_json_limits limits = {.depth = 64, .values = 1 << 21};

/* For a failure other than of syntax. */
static nb_status explain(nb_status status, const char *name) {
    if (status == NB_ERROR_LIMIT)
        return NB_FAIL(status, "%s is nested more than %zu deep, or has more than %zu values", name,
                       limits.depth, limits.values);
    return status == NB_ERROR_MEMORY ? NB_FAIL_MEMORY() : status;
}

static nb_status load_without_nuls(nb_text text, json_t **json, json_error_t *error) {
    nb_buffer copy = {0};
    NB_TRY(nb_buffer_append(&copy, text.data, text.length));
    for (char *escape = strchr(copy.data, '\\'); escape && escape[1]; escape = strchr(escape + 2, '\\'))
        if (strncmp(escape, "\\u0000", 6) == 0)
            memcpy(escape + 2, (char[]){'F', 'D', 'D', '0'}, 4);
    nb_status status = nb_json_load((nb_text){copy.data, copy.length}, 0, limits, json, error);
    nb_buffer_free(&copy);
    return status;
}

nb_status nb_jansson_parse(const char *name, nb_text text, size_t flags, json_t **json) {
    json_error_t error;
    nb_status status = nb_json_load(text, flags, limits, json, &error);
    if (status == NB_ERROR_FORMAT && json_error_code(&error) == json_error_null_byte_in_key &&
        flags & JSON_ALLOW_NUL)
        status = load_without_nuls(text, json, &error);
    if (status == NB_ERROR_FORMAT)
        return NB_FAIL(status, "%s is not valid JSON: line %d: %s", name, error.line, error.text);
    if (status != NB_OK || json_is_object(*json))
        return explain(status, name);
    json_decref(*json);
    *json = NULL;
    return NB_FAIL(NB_ERROR_FORMAT, "%s does not hold a JSON object", name);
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

static nb_status visit_some(const char *path, nb_text some, const nb_json_list *list, size_t *index) {
    json_t *loaded;
    nb_status status = explain(nb_json_load_span(some, JSON_ALLOW_NUL, limits, &loaded), path);
    if (status == NB_ERROR_FORMAT)
        return refuse_items(path, list, *index);
    for (size_t i = 0; status == NB_OK && i < json_array_size(loaded); i++, ++*index)
        status = list->visit(list->user, json_array_get(loaded, i));
    json_decref(loaded);
    return status;
}

static nb_text next_items(nb_text text, size_t at, size_t count) {
    return (nb_text){text.data + at, nb_json_span((nb_text){text.data + at, text.length - at}, count)};
}

static nb_status visit_items(const char *path, nb_text text, const nb_json_list *list, size_t *at) {
    size_t end = *at + next_items(text, *at, NB_MAX_STRINGS).length;
    if (take(text, &end, ','))
        return NB_FAIL(NB_ERROR_LIMIT, "%s has more than %d items in %s", path, NB_MAX_STRINGS, list->key);
    if (take(text, at, ']'))
        return NB_OK;
    size_t index = 0;
    do {
        nb_text some = next_items(text, *at, ITEMS_AT_ONCE);
        NB_TRY(visit_some(path, some, list, &index));
        *at += some.length;
    } while (take(text, at, ','));
    return take(text, at, ']') ? NB_OK : refuse_items(path, list, index);
}

static nb_status parse_around(const char *path, nb_text text, const nb_json_list *list, json_t **json) {
    if (text.length > (size_t)MAX_JSON_MIB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is larger than %d MiB", path, MAX_JSON_MIB);
    size_t start = list ? find_array(text, list->key) : 0, end = start;
    if (!start)
        return nb_jansson_parse(path, text, JSON_ALLOW_NUL, json);
    NB_TRY(visit_items(path, text, list, &end));
    nb_buffer rest = {0};
    nb_status status = nb_buffer_append(&rest, text.data, start);
    if (status == NB_OK)
        status = nb_buffer_append(&rest, text.data + end - 1, text.length - end + 1);
    if (status == NB_OK)
        status = nb_jansson_parse(path, (nb_text){rest.data, rest.length}, JSON_ALLOW_NUL, json);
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

nb_status nb_jansson_read(const char *folder, const char *name, bool required, json_t **json) {
    return read_file(folder, name, required, NULL, json);
}

nb_status nb_jansson_read_around(const char *folder, const char *name, const nb_json_list *list,
                                 json_t **json) {
    return read_file(folder, name, false, list, json);
}
