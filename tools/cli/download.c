#include "common/common.h"
#include "common/hub/hub.h"

#include <stdlib.h>

static bool print_as_json(const char *path) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_obj_add_str(json, yyjson_mut_doc_get_root(json), "path", path);
    return print_json(json);
}

static outcome download(char **arguments, size_t count) {
    (void)count;
    char *path = NULL;
    bool done = resolve_model(arguments[0], false, &path);
    if (done && common.json)
        done = print_as_json(path);
    else if (done)
        puts(path);
    free(path);
    return done ? DONE : FAILED;
}

const command download_command = {
    .name = "download",
    .arguments = "MODEL",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Fetch a model into the Hugging Face cache, if it is not there, and print its path",
    .example = "nibble download HuggingFaceTB/SmolLM2-135M-Instruct",
    .run = download,
};
