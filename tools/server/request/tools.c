/* The tools of chat completions, and `functions`, which is their older form. */
#include "toolbox.h"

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

/* The newer fields wrap each function in an object with a `type`. */
static section function_of(exchange *request, const section *in, bool is_wrapped) {
    return is_wrapped ? read_function_section(request, in) : *in;
}

static void add_tools(toolbox *box, const char *name, bool are_wrapped) {
    exchange *request = box->request;
    section body = body_of(request);
    for (item_walk walk = walk_items(request, &body, name, MAX_TOOLS); next_item(&walk);) {
        section function = function_of(request, &walk.item, are_wrapped);
        add_tool(box, (listed_tool){.tool = read_function(request, &function, "parameters")});
    }
}

/* ---- The choice ---- */

static void read_mode(exchange *request, const section *in, const char *name, generation *run) {
    static const char *const words[] = {"auto", "none", "required", "any", NULL}; /* the last is Mistral's */
    static const nb_tool_choice modes[] = {NB_TOOLS_AUTO, NB_TOOLS_NONE, NB_TOOLS_REQUIRED,
                                           NB_TOOLS_REQUIRED};
    int word = read_word_in(request, in, name, words);
    if (word >= 0)
        run->options.tool_choice = modes[word];
}

static void read_allowed_tools(toolbox *box, const section *choice, generation *run) {
    exchange *request = box->request;
    section allowed = read_section_in(request, choice, "allowed_tools", NULL);
    if (!allowed.object)
        refuse_field(request, choice, "allowed_tools", "is missing");
    read_mode(request, &allowed, "mode", run);
    hide_tools(box);
    for (item_walk walk = walk_items(request, &allowed, "tools", MAX_TOOLS); next_item(&walk);) {
        section function = read_function_section(request, &walk.item);
        allow_tool(box, &function, read_text_in(request, &function, "name"));
    }
}

static void read_choice(toolbox *box, const char *name, bool is_wrapped, generation *run) {
    exchange *request = box->request;
    section body = body_of(request);
    if (!yyjson_is_obj(field_of(request, name))) {
        read_mode(request, &body, name, run);
        return;
    }
    section choice = read_section(request, name, NULL);
    if (yyjson_equals_str(field_in(request, &choice, "type"), "allowed_tools")) {
        read_allowed_tools(box, &choice, run);
        return;
    }
    section function = function_of(request, &choice, is_wrapped);
    force_tool(box, &function, read_text_in(request, &function, "name"), run);
}

bool has_functions(exchange *request) {
    return yyjson_arr_size(field_of(request, "functions")) > 0;
}

void read_tools(exchange *request, generation *run) {
    toolbox box = {.request = request};
    add_tools(&box, "tools", true);
    if (box.count && has_functions(request))
        refuse(request, MHD_HTTP_BAD_REQUEST, "functions", "give either tools or functions");
    add_tools(&box, "functions", false);
    run->options.single_call = !read_flag(request, "parallel_tool_calls", true) || has_functions(request);
    read_choice(&box, "tool_choice", true, run);
    read_choice(&box, "function_call", false, run);
    offer_tools(&box, run);
}
