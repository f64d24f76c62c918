/* Whether the model should think first. Each server has its own field for that, and all of them count. */
#include "fields.h"

typedef struct wishes {
    exchange *request;
    nb_thinking thinking;
} wishes;

static void note(wishes *all, const section *in, const char *name, bool thinks) {
    if (thinks && !all->request->engine->can_think)
        refuse_field(all->request, in, name, "asks for thinking, which this model does not have");
    nb_thinking wanted = thinks ? NB_THINKING_ON : NB_THINKING_OFF;
    if (all->thinking != NB_THINKING_DEFAULT && all->thinking != wanted)
        refuse_field(all->request, in, name, "turns thinking %s, and another field turns it %s",
                     thinks ? "on" : "off", thinks ? "off" : "on");
    all->thinking = wanted;
}

static void read_switch(wishes *all, const section *in, const char *name) {
    if (field_in(all->request, in, name))
        note(all, in, name, read_flag_in(all->request, in, name, false));
}

static void read_effort(wishes *all, const section *in, const char *name) {
    yyjson_val *effort = field_in(all->request, in, name);
    bool thinks = yyjson_equals_str(effort, "medium");
    if (thinks || yyjson_equals_str(effort, "none"))
        note(all, in, name, thinks);
    else if (effort)
        refuse_field(all->request, in, name,
                     "must be none or medium, which turn thinking off and on; it has no other levels");
}

static void read_type(wishes *all, const section *in) {
    yyjson_val *type = field_in(all->request, in, "type");
    bool thinks = yyjson_equals_str(type, "enabled");
    if (thinks || yyjson_equals_str(type, "disabled"))
        note(all, in, "type", thinks);
    else if (type)
        refuse_field(all->request, in, "type", "must be enabled or disabled");
}

nb_thinking read_thinking(exchange *request) {
    wishes all = {request, NB_THINKING_DEFAULT};
    section body = body_of(request);
    /* OpenAI's default, which some clients always send, so it suits a model that does not think as well. */
    bool is_default = yyjson_equals_str(field_of(request, "reasoning_effort"), "medium");
    if (request->engine->can_think || !is_default)
        read_effort(&all, &body, "reasoning_effort");
    read_switch(&all, &body, "enable_thinking");
    if (yyjson_is_str(field_of(request, "think")))
        read_effort(&all, &body, "think");
    else
        read_switch(&all, &body, "think");

    section variables = read_section(request, "chat_template_kwargs",
                                     (const char *const[]){"enable_thinking", "reasoning_effort", NULL});
    read_switch(&all, &variables, "enable_thinking");
    read_effort(&all, &variables, "reasoning_effort");

    section reasoning =
        read_section(request, "reasoning", (const char *const[]){"effort", "enabled", "exclude", NULL});
    read_effort(&all, &reasoning, "effort");
    read_switch(&all, &reasoning, "enabled");
    if (read_flag_in(request, &reasoning, "exclude", false))
        refuse_field(request, &reasoning, "exclude", "is not supported, except as false");

    section thinking = read_section(request, "thinking", (const char *const[]){"type", NULL});
    read_type(&all, &thinking);
    return all.thinking;
}
