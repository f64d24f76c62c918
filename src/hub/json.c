#include "hub/json.h"

#include "base/buffer.h"

#include <fcntl.h>
#include <unistd.h>

static const nb_json_bounds bounds = {.max_depth = 64, .max_values = 1 << 20};

nb_status hub_refuse_long_list(const char *what) {
    return NB_FAIL(NB_ERROR_LIMIT, "%s is larger than %d MiB", what, HUB_MAX_LIST_BYTES >> 20);
}

nb_status hub_parse_json(nb_text text, const char *what, yyjson_doc **document) {
    *document = NULL;
    if (text.length > HUB_MAX_LIST_BYTES)
        return hub_refuse_long_list(what);
    if (!text.length)
        return NB_OK;
    nb_status status = nb_json_read_text(text, NB_JSON_AS_PYTHON, bounds, document, &(nb_json_fault){0});
    if (status == NB_ERROR_LIMIT)
        return NB_FAIL(status, "%s is nested more than %zu deep, or has more than %zu values", what,
                       bounds.max_depth, bounds.max_values);
    return status == NB_ERROR_MEMORY ? NB_FAIL_MEMORY() : NB_OK;
}

nb_status hub_read_json(const char *path, const char *what, yyjson_doc **document) {
    *document = NULL;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return NB_OK;
    nb_buffer text = {0};
    nb_status status = NB_OK;
    char block[1 << 14];
    for (ssize_t bytes; status == NB_OK && text.length <= HUB_MAX_LIST_BYTES &&
                        (bytes = read(descriptor, block, sizeof block)) > 0;)
        status = nb_buffer_append(&text, block, (size_t)bytes);
    close(descriptor);
    if (status == NB_OK)
        status = hub_parse_json((nb_text){text.data, text.length}, what, document);
    nb_buffer_free(&text);
    return status;
}
