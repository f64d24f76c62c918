/* The lists that come from the hub: of a repository's files, of a checkpoint's shards and of its modules. */
#include "parts.h"

#include <stdlib.h>

static const nb_json_bounds bounds = {.max_depth = 64, .max_values = 1 << 20};

yyjson_doc *hub_parse_json(nb_text text, const char **excess) {
    yyjson_doc *document = NULL;
    *excess = text.length > MAX_LIST_BYTES ? hub_text("is larger than %d MiB", MAX_LIST_BYTES >> 20) : NULL;
    if (*excess)
        return NULL;
    nb_status status = nb_json_read_text(text, NB_JSON_AS_PYTHON, bounds, &document, &(nb_json_fault){0});
    if (status == NB_ERROR_LIMIT)
        *excess = hub_text("is nested more than %zu deep, or has more than %zu values", bounds.max_depth,
                           bounds.max_values);
    return status == NB_ERROR_MEMORY ? allocated(NULL) : document;
}

yyjson_doc *hub_read_json(const hub_repository *repository, const char *name, const char **excess) {
    *excess = NULL;
    FILE *file = fopen(hub_snapshot_path(repository, name), "re");
    if (!file)
        return NULL;
    char *text = allocated(malloc(MAX_LIST_BYTES + 1));
    size_t length = fread(text, 1, MAX_LIST_BYTES + 1, file);
    fclose(file);
    yyjson_doc *document = hub_parse_json((nb_text){text, length}, excess);
    free(text);
    return document;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void hub_sort_names(hub_names *set) {
    qsort(set->names, set->count, sizeof *set->names, compare_names);
    size_t kept = 0;
    for (size_t i = 0; i < set->count; i++)
        if (!kept || strcmp(set->names[kept - 1], set->names[i]) != 0)
            set->names[kept++] = set->names[i];
    set->count = kept;
}

bool hub_has_name(const hub_names *set, const char *name) {
    return bsearch(&name, set->names, set->count, sizeof *set->names, compare_names);
}
