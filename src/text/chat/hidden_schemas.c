#include "text/chat/hidden_schemas.h"

#include "base/error.h"

#include <stdlib.h>

static bool combines_schemas(yyjson_mut_val *schema) {
    return yyjson_mut_obj_get(schema, "$ref") || yyjson_mut_obj_get(schema, "anyOf") ||
           yyjson_mut_obj_get(schema, "oneOf") || yyjson_mut_obj_get(schema, "allOf");
}

/* The depth was limited as it was read. */
static bool combines_schemas_anywhere(yyjson_mut_val *value) {
    bool found = combines_schemas(value);
    yyjson_mut_obj_iter members = yyjson_mut_obj_iter_with(value);
    for (yyjson_mut_val *key; !found && (key = yyjson_mut_obj_iter_next(&members));)
        found = combines_schemas_anywhere(yyjson_mut_obj_iter_get_val(key));
    yyjson_mut_arr_iter items = yyjson_mut_arr_iter_with(value);
    for (yyjson_mut_val *item; !found && (item = yyjson_mut_arr_iter_next(&items));)
        found = combines_schemas_anywhere(item);
    return found;
}

/* Other templates that go through the properties write each as JSON. */
static bool is_hidden(const nb_chat *chat, bool walks_properties, yyjson_mut_val *parameters) {
    if (chat->format->kind == NB_CALLS_HARMONY || chat->format->kind == NB_CALLS_GEMMA4)
        return combines_schemas_anywhere(parameters);
    return walks_properties && combines_schemas(parameters);
}

static nb_status add_to_description(nb_chat *chat, yyjson_mut_val *function, yyjson_mut_val *parameters) {
    size_t length;
    char *schema = yyjson_mut_val_write(parameters, 0, &length);
    if (!schema)
        return NB_FAIL_MEMORY();
    yyjson_mut_val *given = yyjson_mut_obj_get(function, "description");
    nb_text pieces[] = {{given ? yyjson_mut_get_str(given) : "", yyjson_mut_get_len(given)},
                        nb_text_of(given ? " " : ""),
                        nb_text_of("The JSON Schema of its parameters: "),
                        {schema, length}};
    nb_text joined;
    nb_status status = nb_chat_join(chat, pieces, sizeof pieces / sizeof *pieces, &joined);
    free(schema);
    NB_TRY(status);
    yyjson_mut_obj_remove_key(function, "description");
    return nb_add_text(chat->memory->json, function, "description", joined) ? NB_OK : NB_FAIL_MEMORY();
}

nb_status nb_show_hidden_schemas(nb_chat *chat) {
    bool walks_properties = nb_template_mentions(chat, ".parameters.properties");
    yyjson_mut_arr_iter tools = yyjson_mut_arr_iter_with(chat->tools);
    for (yyjson_mut_val *tool; (tool = yyjson_mut_arr_iter_next(&tools));) {
        yyjson_mut_val *function = yyjson_mut_obj_get(tool, "function");
        yyjson_mut_val *parameters = yyjson_mut_obj_get(function, "parameters");
        if (is_hidden(chat, walks_properties, parameters))
            NB_TRY(add_to_description(chat, function, parameters));
    }
    return NB_OK;
}
