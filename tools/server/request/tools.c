/* The tools of chat completions, and `functions`, which is their older form. */
#include "fields.h"

nb_tool read_function(exchange *request, const section *in, const char *schema) {
    nb_tool tool = {.name = text_of(read_name_in(request, in, "name"))};
    tool.description = read_optional_text_in(request, in, "description");
    tool.parameters = read_json_in(request, in, schema);
    tool.strict = read_flag_in(request, in, "strict", false);
    return tool;
}

section read_function_section(exchange *request, const section *in) {
    read_word_in(request, in, "type", (const char *const[]){"function", NULL});
    section function = read_section_in(request, in, "function", NULL);
    if (!function.object)
        refuse_field(request, in, "function", "is missing");
    return function;
}

static void read_list_of_tools(exchange *request, const char *name, bool are_wrapped, nb_prompt *prompt) {
    section body = body_of(request);
    yyjson_val *list = read_list_in(request, &body, name, MAX_TOOLS);
    size_t count = yyjson_arr_size(list);
    if (count && prompt->tool_count)
        refuse(request, MHD_HTTP_BAD_REQUEST, name, "give either tools or functions");
    nb_tool *tools = count ? allocate(request, count, sizeof *tools) : NULL;
    if (!tools)
        return;
    yyjson_arr_iter each = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < count && !is_refused(request); i++) {
        section item = read_item_in(request, &body, name, i, yyjson_arr_iter_next(&each));
        section function = are_wrapped ? read_function_section(request, &item) : item;
        tools[i] = read_function(request, &function, "parameters");
    }
    prompt->tools = tools;
    prompt->tool_count = count;
}

/* ---- The choice ---- */

const nb_tool *read_named_tool(exchange *request, const section *in, const nb_prompt *prompt) {
    const char *name = read_name_in(request, in, "name");
    for (size_t i = 0; i < prompt->tool_count && !is_refused(request); i++)
        if (strcmp(prompt->tools[i].name.data, name) == 0)
            return &prompt->tools[i];
    refuse_field(request, in, "name", "is '%.64s', which is not among the tools", name);
    return NULL;
}

static void read_mode(exchange *request, const section *in, const char *name, generation *run) {
    static const char *const words[] = {"auto", "none", "required", "any", NULL}; /* the last is Mistral's */
    static const nb_tool_choice modes[] = {NB_TOOLS_AUTO, NB_TOOLS_NONE, NB_TOOLS_REQUIRED,
                                           NB_TOOLS_REQUIRED};
    int word = read_word_in(request, in, name, words);
    if (word < 0)
        return;
    if (run->prompts->tool_count)
        run->options.tool_choice = modes[word];
    else if (modes[word] == NB_TOOLS_REQUIRED)
        refuse_field(request, in, name, "asks for a call, but there are no tools");
}

static void require_tool(exchange *request, const section *function, generation *run) {
    const nb_tool *tool = read_named_tool(request, function, run->prompts);
    run->options.tool_choice = NB_TOOLS_REQUIRED;
    run->options.tool_name = tool ? tool->name.data : NULL;
    run->options.single_call = true;
}

/* The model is then shown no others. */
static void keep_allowed_tools(exchange *request, const section *allowed, generation *run) {
    yyjson_val *list = read_list_in(request, allowed, "tools", MAX_TOOLS);
    size_t count = yyjson_arr_size(list);
    nb_tool *kept = allocate(request, count, sizeof *kept);
    yyjson_arr_iter each = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < count && !is_refused(request); i++) {
        section item = read_item_in(request, allowed, "tools", i, yyjson_arr_iter_next(&each));
        section function = read_function_section(request, &item);
        const nb_tool *tool = read_named_tool(request, &function, run->prompts);
        if (tool)
            kept[i] = *tool;
    }
    run->prompts->tools = count ? kept : NULL;
    run->prompts->tool_count = count;
    read_mode(request, allowed, "mode", run);
}

static void read_choice(exchange *request, const char *name, bool is_wrapped, generation *run) {
    section body = body_of(request);
    if (!yyjson_is_obj(field_of(request, name))) {
        read_mode(request, &body, name, run);
        return;
    }
    section choice = read_section(request, name, NULL);
    if (yyjson_equals_str(field_in(request, &choice, "type"), "allowed_tools")) {
        section allowed = read_section_in(request, &choice, "allowed_tools", NULL);
        if (!allowed.object)
            refuse_field(request, &choice, "allowed_tools", "is missing");
        keep_allowed_tools(request, &allowed, run);
    } else {
        section function = is_wrapped ? read_function_section(request, &choice) : choice;
        require_tool(request, &function, run);
    }
}

void read_tools(exchange *request, generation *run) {
    read_list_of_tools(request, "tools", true, run->prompts);
    read_list_of_tools(request, "functions", false, run->prompts);
    bool has_functions = yyjson_arr_size(field_of(request, "functions")) > 0;
    bool allows_several = read_flag(request, "parallel_tool_calls", true) && !has_functions;
    run->options.single_call = run->prompts->tool_count && !allows_several;
    read_choice(request, "tool_choice", true, run);
    read_choice(request, "function_call", false, run);
}
