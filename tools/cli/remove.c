#include "common/common.h"
#include "nibble/hub.h"

static outcome remove_models(char **arguments, size_t count) {
    uint64_t total = 0;
    bool done = true;
    for (size_t i = 0; i < count; i++) {
        uint64_t bytes = 0;
        bool removed = check(nb_remove(arguments[i], &bytes));
        if (removed && !common.json)
            printf("%s: freed %s\n", arguments[i], format_size(bytes).text);
        total += bytes;
        done = done && removed;
    }
    if (done && common.json) {
        yyjson_mut_doc *json = new_json();
        yyjson_mut_obj_add_uint(json, yyjson_mut_doc_get_root(json), "freed_bytes", total);
        done = print_json(json);
    }
    return done ? DONE : FAILED;
}

const command remove_command = {
    .name = "remove",
    .arguments = "MODEL...",
    .min_arguments = 1,
    .max_arguments = SIZE_MAX,
    .summary = "Delete a downloaded model and its quantized copies; of a model of your own, only the copies",
    .example = "nibble remove HuggingFaceTB/SmolLM2-135M-Instruct",
    .run = remove_models,
};
