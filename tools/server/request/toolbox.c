#include "toolbox.h"

listed_tool *find_tool(const toolbox *box, nb_text name) {
    for (size_t i = 0; i < box->count; i++) {
        nb_text known = box->tools[i].tool.name;
        if (known.length == name.length && memcmp(known.data, name.data, name.length) == 0)
            return &box->tools[i];
    }
    return NULL;
}

void add_tool(toolbox *box, listed_tool tool) {
    listed_tool *earlier = find_tool(box, tool.tool.name);
    if (earlier && !box->may_replace)
        refuse(box->request, MHD_HTTP_BAD_REQUEST, "tools", "two tools are named '%.64s'",
               tool.tool.name.data);
    if (earlier) {
        *earlier = tool;
        return;
    }
    if (box->count == MAX_TOOLS)
        refuse(box->request, MHD_HTTP_BAD_REQUEST, "tools", "there are more than %d tools", MAX_TOOLS);
    listed_tool *tools = make_room(box->request, box->tools, box->count, &box->capacity, sizeof *tools);
    if (!tools)
        return;
    box->tools = tools;
    tools[box->count++] = tool;
}

void hide_tools(toolbox *box) {
    for (size_t i = 0; i < box->count; i++)
        box->tools[i].is_hidden = true;
}

listed_tool *allow_tool(toolbox *box, const section *choice, nb_text name) {
    listed_tool *wanted = find_tool(box, name);
    if (wanted)
        wanted->is_hidden = false;
    else
        refuse_field(box->request, choice, "name", "is '%.64s', which is not among the tools%s", name.data,
                     box->hosted_type.length ? " that the client runs; Nibble has no hosted tools" : "");
    return wanted;
}

void force_tool(toolbox *box, const section *choice, nb_text name, generation *run) {
    const listed_tool *wanted = allow_tool(box, choice, name);
    if (!wanted)
        return;
    run->options.tool_choice = NB_TOOLS_REQUIRED;
    run->options.tool_name = wanted->tool.name.data;
    run->options.single_call = true;
}

void offer_tools(const toolbox *box, generation *run) {
    nb_tool *offered = allocate(box->request, box->count, sizeof *offered);
    size_t count = 0;
    for (size_t i = 0; offered && i < box->count; i++)
        if (!box->tools[i].is_hidden)
            offered[count++] = box->tools[i].tool;
    run->prompts->tools = count ? offered : NULL;
    run->prompts->tool_count = count;
    if (count)
        return;
    bool needs_call = run->options.tool_choice == NB_TOOLS_REQUIRED;
    run->options.tool_choice = NB_TOOLS_AUTO;
    run->options.single_call = false;
    if (!needs_call)
        return;
    if (box->hosted_type.length)
        refuse(box->request, MHD_HTTP_BAD_REQUEST, "tool_choice",
               "tool_choice asks for a call, but Nibble has no hosted tools such as %.60s",
               box->hosted_type.data);
    refuse(box->request, MHD_HTTP_BAD_REQUEST, "tool_choice",
           "tool_choice asks for a call, but there are no tools");
}
