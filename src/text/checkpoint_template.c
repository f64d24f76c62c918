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

static nb_status write_file(const char *path, nb_metadata *metadata) {
    nb_mapping file;
    NB_TRY(nb_mapping_open(path, &file));
    nb_text source = nb_without_bom((nb_text){(const char *)file.data, file.bytes});
    nb_status status = nb_jinja_check_length(source);
    if (status == NB_OK)
        status = nb_metadata_add_text(metadata, NB_KEY_CHAT_TEMPLATE, source);
    nb_mapping_close(&file);
    return status;
}

/* The setting is one template, or several with names, in a list or in an object. */
static nb_text default_template(yyjson_val *setting) {
    yyjson_val *found = yyjson_is_obj(setting) ? nb_json_get(setting, "default") : setting;
    yyjson_arr_iter entries = yyjson_arr_iter_with(setting);
    for (yyjson_val *entry; (entry = yyjson_arr_iter_next(&entries));)
        if (yyjson_equals_str(nb_json_get(entry, "name"), "default"))
            found = nb_json_get(entry, "template");
    return nb_json_string(found);
}

nb_status nb_write_chat_template(const char *folder, const nb_tokenizer_files *files, nb_metadata *metadata) {
    static const char *const names[] = {NB_DEFAULT_TEMPLATE_FILE, NB_TEMPLATE_FILE};
    NB_TRY(write_variables(files, metadata));
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        const char *path = nb_arena_format(&metadata->arena, "%s/%s", folder, names[i]);
        if (!path)
            return NB_ERROR_MEMORY;
        if (access(path, F_OK) == 0)
            return write_file(path, metadata);
    }
    nb_text source = default_template(nb_tokenizer_setting(files, "chat_template"));
    if (!source.length)
        source = default_template(nb_file_key(files, NB_CHAT_TEMPLATE_JSON, "chat_template"));
    return source.length ? nb_metadata_add_text(metadata, NB_KEY_CHAT_TEMPLATE, source) : NB_OK;
}
