#include "format/json.h"

#include "base/buffer.h"
#include "base/error.h"
#include "base/mapping.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A tokenizer.json with 260,000 tokens has about 33 MB. */
enum { MAX_JSON_MB = 128 };

static nb_status parse_without_nuls(nb_text text, json_t **parsed, json_error_t *error) {
    nb_buffer copy = {0};
    NB_TRY(nb_buffer_append(&copy, text.data, text.length));
    for (char *escape = strchr(copy.data, '\\'); escape && escape[1]; escape = strchr(escape + 2, '\\'))
        if (strncmp(escape, "\\u0000", 6) == 0)
            memcpy(escape + 2, (char[]){'F', 'D', 'D', '0'}, 4);
    *parsed = json_loadb(copy.data, copy.length, 0, error);
    nb_buffer_free(&copy);
    return NB_OK;
}

static nb_status parse(const char *path, nb_text text, json_t **json) {
    json_error_t error;
    json_t *parsed = json_loadb(text.data, text.length, JSON_ALLOW_NUL, &error);
    if (!parsed && json_error_code(&error) == json_error_null_byte_in_key)
        NB_TRY(parse_without_nuls(text, &parsed, &error));
    if (!parsed)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not valid JSON: line %d: %s", path, error.line, error.text);
    if (!json_is_object(parsed)) {
        json_decref(parsed);
        return NB_FAIL(NB_ERROR_FORMAT, "%s does not hold a JSON object", path);
    }
    *json = parsed;
    return NB_OK;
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

static nb_status visit_items(const char *path, nb_text text, const nb_json_list *list, size_t *at) {
    for (size_t index = 0; !take(text, at, ']'); index++) {
        json_t *item = NULL;
        json_error_t error;
        if (index == 0 || take(text, at, ','))
            item = json_loadb(text.data + *at, text.length - *at,
                              JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
        if (!item)
            return NB_FAIL(NB_ERROR_FORMAT, "%s is not valid JSON: item %zu of %s", path, index, list->key);
        *at += (size_t)error.position;
        nb_status status = list->visit(list->user, item);
        json_decref(item);
        NB_TRY(status);
    }
    return NB_OK;
}

static nb_status parse_around(const char *path, nb_text text, const nb_json_list *list, json_t **json) {
    if (text.length > (size_t)MAX_JSON_MB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is larger than %d MB", path, MAX_JSON_MB);
    size_t start = list ? find_array(text, list->key) : 0, end = start;
    if (!start)
        return parse(path, text, json);
    NB_TRY(visit_items(path, text, list, &end));
    nb_buffer rest = {0};
    nb_status status = nb_buffer_append(&rest, text.data, start);
    if (status == NB_OK)
        status = nb_buffer_append(&rest, text.data + end - 1, text.length - end + 1);
    if (status == NB_OK)
        status = parse(path, (nb_text){rest.data, rest.length}, json);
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
