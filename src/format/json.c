#include "format/json.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/numbers.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A tokenizer.json with 260,000 tokens has about 33 MB and 1.8 million values. */
enum { MAX_JSON_MIB = 128 };
static const nb_json_bounds bounds = {.max_depth = 64, .max_values = 1 << 23};

nb_status nb_json_parse(const char *name, nb_text text, yyjson_doc **document) {
    *document = NULL;
    if (text.length > (size_t)MAX_JSON_MIB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "%s is larger than %d MiB", name, MAX_JSON_MIB);
    nb_json_fault fault;
    nb_status status = nb_json_read_text(text, NB_JSON_AS_PYTHON, bounds, document, &fault);
    if (status == NB_ERROR_FORMAT)
        return NB_FAIL(status, "%s is not valid JSON: line %zu: %s", name, fault.line, fault.cause);
    if (status == NB_ERROR_LIMIT)
        return NB_FAIL(status, "%s is nested more than %zu deep, or has more than %zu values", name,
                       bounds.max_depth, bounds.max_values);
    if (status != NB_OK)
        return NB_FAIL_MEMORY();
    if (yyjson_is_obj(yyjson_doc_get_root(*document)))
        return NB_OK;
    yyjson_doc_free(*document);
    *document = NULL;
    return NB_FAIL(NB_ERROR_FORMAT, "%s does not hold a JSON object", name);
}

nb_status nb_json_read(const char *folder, const char *name, bool required, yyjson_doc **document) {
    *document = NULL;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return NB_FAIL(NB_ERROR_LIMIT, "the path of %s is too long", name);
    if (!required && access(path, F_OK) != 0 && errno == ENOENT)
        return NB_OK;
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_status status = nb_json_parse(path, (nb_text){(const char *)file.data, file.bytes}, document);
    nb_mapping_close(&file);
    return status;
}

static int compare_keys(nb_text a, nb_text b) {
    int order = memcmp(a.data, b.data, NB_MIN(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

/* A document's values lie in one array, in the order of its text. */
static int compare_members(const void *first, const void *second) {
    const nb_json_member *a = first, *b = second;
    int order = compare_keys(a->key, b->key);
    return order ? order : (a->value > b->value) - (a->value < b->value);
}

nb_status nb_json_members(yyjson_val *object, nb_arena *arena, nb_json_member **members, size_t *count) {
    size_t size = yyjson_obj_size(object);
    nb_json_member *all = nb_arena_array(arena, size, sizeof *all);
    if (!all)
        return NB_ERROR_MEMORY;
    yyjson_obj_iter keys = yyjson_obj_iter_with(object);
    for (size_t i = 0; i < size; i++) {
        yyjson_val *key = yyjson_obj_iter_next(&keys);
        all[i] = (nb_json_member){nb_json_string(key), yyjson_obj_iter_get_val(key)};
    }
    qsort(all, size, sizeof *all, compare_members);
    *members = all;
    *count = 0;
    for (size_t i = 0; i < size; i++)
        if (i + 1 == size || compare_keys(all[i].key, all[i + 1].key) != 0)
            all[(*count)++] = all[i];
    return NB_OK;
}
