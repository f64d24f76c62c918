#include "text/checkpoint_template.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/numbers.h"
#include "names/checkpoint.h"
#include "text/jinja/jinja.h"
#include "text/keys.h"
#include "text/unicode.h"

#include <unistd.h>

static nb_status write_variables(const nb_tokenizer_files *files, nb_metadata *metadata) {
    size_t count = 0;
    while (count < nb_named_count(files) && nb_named_at(files, count)->variable.length)
        count++;
    nb_text *texts = nb_arena_array(&metadata->arena, 2 * count, sizeof *texts);
    if (!texts)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < 2 * count; i++) {
        const nb_named_token *named = nb_named_at(files, i / 2);
        nb_text text = i % 2 ? named->name : named->variable;
        texts[i] = (nb_text){nb_arena_string(&metadata->arena, text.data, text.length), text.length};
        if (!texts[i].data)
            return NB_ERROR_MEMORY;
    }
    return nb_metadata_add(metadata,
                           (nb_value){NB_KEY_TEMPLATE_TOKENS, NB_VALUE_STRING, true, 2 * count, texts});
}

/* Does nothing if there is no such file. */
static nb_status write_file(const char *folder, const char *name, const char *key, nb_metadata *metadata) {
    const char *path = nb_arena_format(&metadata->arena, "%s/%s", folder, name);
    if (!path)
        return NB_ERROR_MEMORY;
    if (nb_metadata_find(metadata, key) || access(path, F_OK) != 0)
        return NB_OK;
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_text source = nb_without_bom((nb_text){(const char *)file.data, file.bytes});
    nb_status status = nb_jinja_check_length(source);
    if (status == NB_OK)
        status = nb_metadata_add_text(metadata, key, source);
    nb_mapping_close(&file);
    return status;
}

/* The setting is the default template, or several with names, in a list or in an object. */
static nb_text named_template(yyjson_val *setting, const char *name) {
    yyjson_val *found = strcmp(name, "default") == 0 ? setting : NULL;
    if (yyjson_is_obj(setting))
        found = nb_json_get(setting, name);
    yyjson_arr_iter entries = yyjson_arr_iter_with(setting);
    for (yyjson_val *entry; (entry = yyjson_arr_iter_next(&entries));)
        if (yyjson_equals_str(nb_json_get(entry, "name"), name))
            found = nb_json_get(entry, "template");
    return nb_json_string(found);
}

static nb_status write_setting(const nb_tokenizer_files *files, const char *name, const char *key,
                               nb_metadata *metadata) {
    nb_text source = named_template(nb_tokenizer_setting(files, "chat_template"), name);
    if (!source.length)
        source = named_template(nb_file_key(files, NB_CHAT_TEMPLATE_JSON, "chat_template"), name);
    bool is_wanted = source.length && !nb_metadata_find(metadata, key);
    return is_wanted ? nb_metadata_add_text(metadata, key, source) : NB_OK;
}

/* For each key, the first that is found counts. As in transformers, a file hides all of the setting. */
nb_status nb_write_chat_template(const char *folder, const nb_tokenizer_files *files, nb_metadata *metadata) {
    NB_TRY(write_variables(files, metadata));
    NB_TRY(write_file(folder, NB_TOOL_TEMPLATE_FILE, NB_KEY_TOOL_TEMPLATE, metadata));
    NB_TRY(write_file(folder, NB_DEFAULT_TEMPLATE_FILE, NB_KEY_CHAT_TEMPLATE, metadata));
    NB_TRY(write_file(folder, NB_TEMPLATE_FILE, NB_KEY_CHAT_TEMPLATE, metadata));
    if (nb_metadata_find(metadata, NB_KEY_CHAT_TEMPLATE))
        return NB_OK;
    NB_TRY(write_setting(files, "default", NB_KEY_CHAT_TEMPLATE, metadata));
    return write_setting(files, "tool_use", NB_KEY_TOOL_TEMPLATE, metadata);
}
