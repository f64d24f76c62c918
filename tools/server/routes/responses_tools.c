#include "responses.h"

enum { MAX_NAMESPACE_BYTES = 256 }; /* each of its tools has a copy */

static bool is_callable(yyjson_val *type) {
    return yyjson_equals_str(type, "function") || yyjson_equals_str(type, "custom");
}

bool is_clients_tool(yyjson_val *type) {
    return is_callable(type) || yyjson_equals_str(type, "namespace");
}

/* "functions" is the namespace of tools that name none. */
static nb_text full_name(exchange *request, nb_text namespace_name, nb_text name) {
    bool is_named = namespace_name.length && strcmp(namespace_name.data, "functions") != 0;
    return is_named ? JOIN(request, namespace_name, text_of("."), name) : name;
}

nb_text read_tool_name(exchange *request, const section *in) {
    nb_text name = read_text_in(request, in, "name");
    return full_name(request, read_optional_text_in(request, in, "namespace"), name);
}

/* ---- Tools ---- */

/* The JSON Schema keyword that holds a whole string to the regular expression in a JSON string. */
static nb_text pattern_of(exchange *request, yyjson_val *definition) {
    nb_text quoted = json_text(request, definition);
    if (is_refused(request))
        return text_of("");
    nb_text bare = {quoted.data + 1, quoted.length - 2};
    return JOIN(request, text_of(",\"pattern\":\"^(?:"), bare, text_of(")$\""));
}

/* A regular expression is enforced. A Lark grammar, such as that of Codex's patches, is only shown. */
static nb_tool read_custom_tool(exchange *request, const section *in) {
    enum { TEXT_FORMAT, GRAMMAR_FORMAT };
    enum { LARK, REGEX };
    nb_tool tool = {.name = text_of(read_name_in(request, in, "name"))};
    tool.description = read_optional_text_in(request, in, "description");
    section format = read_section_in(request, in, "format", NULL);
    nb_text pattern = text_of("");
    if (read_word_in(request, &format, "type", (const char *const[]){"text", "grammar", NULL}) ==
        GRAMMAR_FORMAT) {
        nb_text definition = read_text_in(request, &format, "definition");
        tool.strict =
            read_word_in(request, &format, "syntax", (const char *const[]){"lark", "regex", NULL}) == REGEX;
        if (tool.strict)
            pattern = pattern_of(request, field_in(request, &format, "definition"));
        else
            tool.description =
                JOIN(request, tool.description, text_of("\nThe input follows this grammar:\n"), definition);
    }
    tool.parameters = JOIN(
        request, text_of("{\"type\":\"object\",\"properties\":{\"" CUSTOM_INPUT "\":{\"type\":\"string\""),
        pattern, text_of("}},\"required\":[\"" CUSTOM_INPUT "\"],\"additionalProperties\":false}"));
    return tool;
}

/* `preface` goes before its description. */
static void read_callable(toolbox *box, const section *in, nb_text namespace_name, nb_text preface) {
    exchange *request = box->request;
    listed_tool listed = {.namespace_name = namespace_name,
                          .is_custom = yyjson_equals_str(field_in(request, in, "type"), "custom")};
    if (field_in(request, in, "function"))
        refuse_field(request, in, "function",
                     "is for chat completions; here a tool's name and parameters stand beside its type");
    listed.tool = listed.is_custom ? read_custom_tool(request, in) : read_function(request, in, "parameters");
    listed.own_name = listed.tool.name;
    listed.tool.name = full_name(request, namespace_name, listed.own_name);
    if (preface.length)
        listed.tool.description = JOIN(request, preface, text_of("\n"), listed.tool.description);
    add_tool(box, listed);
}

/* Templates have no namespaces, so the first of its tools carries its description. */
static void read_namespace(toolbox *box, const section *in) {
    exchange *request = box->request;
    nb_text name = text_of(read_name_in(request, in, "name"));
    if (name.length > MAX_NAMESPACE_BYTES)
        refuse_field(request, in, "name", "is longer than %d bytes", MAX_NAMESPACE_BYTES);
    nb_text description = read_optional_text_in(request, in, "description");
    for (item_walk tools = walk_items(request, in, "tools", MAX_TOOLS); next_item(&tools);) {
        if (!is_callable(field_in(request, &tools.item, "type")))
            refuse_field(request, &tools.item, "type", "must be function or custom");
        read_callable(box, &tools.item, name, description);
        description = text_of("");
    }
}

/* Agents list hosted tools, such as web_search, whatever the server. The model is not told of them. */
void read_response_tools(toolbox *box, const section *in) {
    exchange *request = box->request;
    for (item_walk tools = walk_items(request, in, "tools", MAX_TOOLS); next_item(&tools);) {
        yyjson_val *type = field_in(request, &tools.item, "type");
        if (is_callable(type))
            read_callable(box, &tools.item, text_of(""), text_of(""));
        else if (is_clients_tool(type))
            read_namespace(box, &tools.item);
        else
            box->hosted_type = read_text_in(request, &tools.item, "type");
    }
}

/* ---- The choice ---- */

static nb_tool_choice read_mode(exchange *request, const section *in, const char *name) {
    static const char *const modes[] = {
        [NB_TOOLS_AUTO] = "auto", [NB_TOOLS_NONE] = "none", [NB_TOOLS_REQUIRED] = "required", NULL};
    int mode = read_word_in(request, in, name, modes);
    return mode < 0 ? NB_TOOLS_AUTO : (nb_tool_choice)mode;
}

static void hide_all_but_allowed(toolbox *box, const section *choice) {
    exchange *request = box->request;
    hide_tools(box);
    for (item_walk allowed = walk_items(request, choice, "tools", MAX_TOOLS); next_item(&allowed);)
        if (is_callable(field_in(request, &allowed.item, "type")))
            allow_tool(box, &allowed.item, read_tool_name(request, &allowed.item));
}

static void read_choice_object(toolbox *box, generation *run) {
    exchange *request = box->request;
    section choice = read_section(request, "tool_choice", NULL);
    yyjson_val *type = field_in(request, &choice, "type");
    if (is_callable(type)) {
        force_tool(box, &choice, read_tool_name(request, &choice), run);
    } else if (yyjson_equals_str(type, "allowed_tools")) {
        run->options.tool_choice = read_mode(request, &choice, "mode");
        hide_all_but_allowed(box, &choice);
    } else {
        refuse_field(
            request, &choice, "type",
            "is '%.40s'; Nibble has no hosted tools, so it must be function, custom or allowed_tools",
            read_text_in(request, &choice, "type").data);
    }
}

void choose_response_tools(toolbox *box, generation *run) {
    exchange *request = box->request;
    section body = body_of(request);
    if (yyjson_is_obj(field_of(request, "tool_choice")))
        read_choice_object(box, run);
    else
        run->options.tool_choice = read_mode(request, &body, "tool_choice");
    run->options.single_call |= !read_flag(request, "parallel_tool_calls", true);
    offer_tools(box, run);
}
