/* An nb_prompt of messages from JSON whose keys are the structs' fields. It points into the JSON. */
#ifndef NB_TESTS_JSON_PROMPT_H
#define NB_TESTS_JSON_PROMPT_H

#include "base/arena.h"
#include "json/read.h"

static inline nb_text text_at(yyjson_val *object, const char *key) {
    return nb_json_string(nb_json_get(object, key));
}

static inline nb_message read_message(yyjson_val *item, nb_arena *arena) {
    yyjson_val *list = nb_json_get(item, "tool_calls");
    size_t count = yyjson_arr_size(list);
    nb_tool_call *calls = nb_arena_array(arena, count, sizeof *calls);
    yyjson_arr_iter items = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < count; i++) {
        yyjson_val *call = yyjson_arr_iter_next(&items);
        calls[i] = (nb_tool_call){text_at(call, "id"), text_at(call, "name"), text_at(call, "arguments")};
    }
    return (nb_message){yyjson_get_str(nb_json_get(item, "role")),
                        text_at(item, "content"),
                        text_at(item, "reasoning"),
                        calls,
                        count,
                        text_at(item, "tool_call_id")};
}

static inline nb_prompt read_prompt(yyjson_val *request, nb_arena *arena) {
    yyjson_arr_iter said = yyjson_arr_iter_with(nb_json_get(request, "messages"));
    nb_message *messages = nb_arena_array(arena, said.max, sizeof *messages);
    for (size_t i = 0; i < said.max; i++)
        messages[i] = read_message(yyjson_arr_iter_next(&said), arena);
    yyjson_arr_iter offered = yyjson_arr_iter_with(nb_json_get(request, "tools"));
    nb_tool *tools = nb_arena_array(arena, offered.max, sizeof *tools);
    for (size_t i = 0; i < offered.max; i++) {
        yyjson_val *tool = yyjson_arr_iter_next(&offered);
        tools[i] = (nb_tool){text_at(tool, "name"), text_at(tool, "description"), text_at(tool, "parameters"),
                             yyjson_is_true(nb_json_get(tool, "strict"))};
    }
    return (nb_prompt){sizeof(nb_prompt),
                       messages,
                       said.max,
                       .thinking = (nb_thinking)yyjson_get_int(nb_json_get(request, "thinking")),
                       .tools = tools,
                       .tool_count = offered.max,
                       .reasoning_effort = yyjson_get_str(nb_json_get(request, "reasoning_effort")),
                       .template_arguments = text_at(request, "template_arguments"),
                       .continue_last = yyjson_is_true(nb_json_get(request, "continue_last"))};
}

#endif
