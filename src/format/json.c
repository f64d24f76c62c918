#include "format/json.h"

#include "base/error.h"
#include "base/mapping.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* A tokenizer.json with 260,000 tokens has about 33 MB and 1.8 million values. */
enum { MAX_JSON_MIB = 128 };
static const nb_json_bounds bounds = {.max_depth = 64, .max_values = 1 << 24};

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
