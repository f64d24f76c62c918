#include "common/common.h"
#include "nibble/hub.h"

#include <ctype.h>
#include <stdlib.h>

static bool print_as_json(const nb_cached_model *models, size_t count, uint64_t total) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *root = yyjson_mut_doc_get_root(json);
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(json, root, "models");
    for (const nb_cached_model *model = models; model < models + count; model++) {
        yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, list);
        yyjson_mut_obj_add_str(json, entry, "name", model->name);
        yyjson_mut_obj_add_str(json, entry, "kind", model->kind);
        yyjson_mut_obj_add_str(json, entry, "path", model->path);
        yyjson_mut_obj_add_uint(json, entry, "bytes", model->bytes);
        yyjson_mut_obj_add_bool(json, entry, "source_gone", model->source_gone);
    }
    yyjson_mut_obj_add_uint(json, root, "bytes", total);
    return print_json(json);
}

static void print_row(uint64_t bytes, const char *kind, const char *name, const char *remark) {
    printf("%9s  %-*s", format_size(bytes).text, *name ? 12 : 0, kind);
    for (const char *c = name; *c; c++) /* a file's name must not steer the terminal */
        putchar(iscntrl((unsigned char)*c) ? '?' : *c);
    puts(remark);
}

static outcome list(char **arguments, size_t argument_count) {
    (void)arguments, (void)argument_count;
    nb_cached_model *models;
    size_t count;
    if (!check(nb_list(&models, &count)))
        return FAILED;
    uint64_t total = 0;
    for (const nb_cached_model *model = models; model < models + count; model++) {
        total += model->bytes;
        /* Only its path tells an unfinished file from the rest of its repository. */
        const char *name = strcmp(model->kind, "unfinished") == 0 ? model->path : model->name;
        if (!common.json)
            print_row(model->bytes, model->kind, name, model->source_gone ? " (its source is gone)" : "");
    }
    bool done = !common.json || print_as_json(models, count, total);
    if (!common.json && count)
        print_row(total, "in all", "", "");
    else if (!common.json)
        fputs("No model is cached; 'nibble download MODEL' fetches one.\n", stderr);
    nb_free(models);
    return done ? DONE : FAILED;
}

const command list_command = {
    .name = "list",
    .arguments = "",
    .summary = "List the downloaded models and the quantized copies, with their sizes",
    .example = "nibble list",
    .run = list,
};
