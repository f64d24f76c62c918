#include "common/common.h"

static bool force;

static const option options[] = {
    {"--lora ADAPTER", OPTION_TEXT, &common.lora, "fetch this LoRA adapter too, and print its path next"},
    {"--force", OPTION_SWITCH, &force, "fetch even a model that Nibble cannot run"},
    {0},
};

static bool print_paths(const char *model, const char *lora) {
    if (!common.json) {
        puts(model);
        if (lora)
            puts(lora);
        return true;
    }
    yyjson_mut_doc *json = new_json();
    yyjson_mut_obj_add_str(json, yyjson_mut_doc_get_root(json), "path", model);
    if (lora)
        yyjson_mut_obj_add_str(json, yyjson_mut_doc_get_root(json), "lora", lora);
    return print_json(json);
}

static outcome download(char **arguments, size_t count) {
    (void)count;
    char *path;
    bool done = resolve_model(arguments[0], NB_FOR_MODEL, force, &path) && print_paths(path, common.lora);
    nb_free(path);
    return done ? DONE : FAILED;
}

const command download_command = {
    .name = "download",
    .arguments = "MODEL",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Fetch a model into the Hugging Face cache, if it is not there, and print its path",
    .example = "nibble download HuggingFaceTB/SmolLM2-135M-Instruct",
    .options = options,
    .run = download,
};
