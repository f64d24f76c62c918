#include "names/checkpoint.h"

#include <fnmatch.h>
#include <string.h>

const nb_checkpoint_file nb_checkpoint_files[] = {
    {NB_ADAPTER_CONFIG_FILE, NB_ROLE_SETTINGS},
    {NB_ADDED_TOKENS_FILE, NB_ROLE_SETTINGS},
    {NB_DEFAULT_TEMPLATE_FILE, NB_ROLE_SETTINGS},
    {NB_TOOL_TEMPLATE_FILE, NB_ROLE_SETTINGS},
    {NB_TEMPLATE_FILE, NB_ROLE_SETTINGS},
    {NB_TEMPLATE_JSON_FILE, NB_ROLE_SETTINGS},
    {NB_GENERATION_CONFIG_FILE, NB_ROLE_SETTINGS},
    {NB_GPTQ_CONFIG_FILE, NB_ROLE_SETTINGS},
    {NB_AWQ_CONFIG_FILE, NB_ROLE_SETTINGS},
    {NB_MODELOPT_CONFIG_FILE, NB_ROLE_SETTINGS},
    {NB_MODULES_FILE, NB_ROLE_SETTINGS},
    {NB_USUAL_POOLING_FILE, NB_ROLE_SETTINGS},
    {NB_SPECIAL_TOKENS_FILE, NB_ROLE_SETTINGS},
    {NB_TOKENIZER_CONFIG_FILE, NB_ROLE_MAIN_SETTINGS},
    {NB_TOKENIZER_FILE, NB_ROLE_MAIN_SETTINGS},
    {NB_CONFIG_FILE, NB_ROLE_MAIN_SETTINGS},
    {NB_SENTENCE_MODEL_FILE, NB_ROLE_MODULE_SETTINGS},
    {NB_SENTENCE_TRANSFORMER_FILE, NB_ROLE_MODULE_SETTINGS},
    {NB_WEIGHTS_FILE, NB_ROLE_WEIGHTS},
    {NB_WEIGHTS_INDEX_FILE, NB_ROLE_WEIGHTS},
    {"tokenizer.model", NB_ROLE_OTHER_TOKENIZER},
    {"vocab.json", NB_ROLE_OTHER_TOKENIZER},
    {"tekken.json", NB_ROLE_OTHER_TOKENIZER},
    {"tiktoken.model", NB_ROLE_OTHER_TOKENIZER},
    {"merges.txt", NB_ROLE_UNREAD},
    {0},
};

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Shards and chat templates may have any name. Other JSON files do not count, since a table job's input and
 * output may lie in the folder. */
bool nb_is_checkpoint_file(const char *path) {
    const char *name = last_part(path);
    if (name[0] == '.')
        return false;
    const char *extension = strrchr(name, '.');
    if (extension && (strcmp(extension, ".safetensors") == 0 || strcmp(extension, ".jinja") == 0))
        return true;
    for (const nb_checkpoint_file *file = nb_checkpoint_files; file->name; file++)
        if (strcmp(name, last_part(file->name)) == 0)
            return true;
    return false;
}

/* As transformers, AutoGPTQ and early versions of MLX name them. */
bool nb_is_unindexed_weights(const char *name) {
    return fnmatch("@(model-*-of-*|gptq_model-*|weights|weights.*).safetensors", name,
                   FNM_EXTMATCH | FNM_PATHNAME) == 0;
}
