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

static nb_status parse_without_nuls(const nb_mapping *file, json_t **parsed, json_error_t *error) {
    nb_buffer copy = {0};
    NB_TRY(nb_buffer_append(&copy, file->data, file->bytes));
    for (char *escape = strchr(copy.data, '\\'); escape && escape[1]; escape = strchr(escape + 2, '\\'))
        if (strncmp(escape, "\\u0000", 6) == 0)
            memcpy(escape + 2, (char[]){'F', 'D', 'D', '0'}, 4);
    *parsed = json_loadb(copy.data, copy.length, 0, error);
    nb_buffer_free(&copy);
    return NB_OK;
}

static nb_status parse(const char *path, const nb_mapping *file, json_t **json) {
    if (file->bytes > (size_t)MAX_JSON_MB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is larger than %d MB", path, MAX_JSON_MB);
    json_error_t error;
    json_t *parsed =
        json_loadb(file->data ? (const char *)file->data : "", file->bytes, JSON_ALLOW_NUL, &error);
    if (!parsed && json_error_code(&error) == json_error_null_byte_in_key)
        NB_TRY(parse_without_nuls(file, &parsed, &error));
    if (!parsed)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not valid JSON: line %d: %s", path, error.line, error.text);
    if (!json_is_object(parsed)) {
        json_decref(parsed);
        return NB_FAIL(NB_ERROR_FORMAT, "%s does not hold a JSON object", path);
    }
    *json = parsed;
    return NB_OK;
}

nb_status nb_json_read(const char *folder, const char *name, bool required, json_t **json) {
    *json = NULL;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return NB_FAIL(NB_ERROR_LIMIT, "the path of %s is too long", name);
    if (!required && access(path, F_OK) != 0 && errno == ENOENT)
        return NB_OK;
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_status status = parse(path, &file, json);
    nb_mapping_close(&file);
    return status;
}
