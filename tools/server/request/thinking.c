/* Whether the model should think first, how hard and for how long, and what else its template is told. Each
 * server has its own fields for that, and all of them count. */
#include "fields.h"

typedef struct reader {
    exchange *request;
    generation *run;
    nb_prompt *prompt;
    bool has_no_budget; /* one of 0 tokens */
} reader;

/* ---- On or off ---- */

static void note(reader *at, const section *in, const char *name, bool thinks) {
    exchange *request = at->request;
    if (thinks && !request->engine->can_think) {
        /* The agents that use these routes ask for thinking whatever the model is. */
        if (!(request->route & (RESPONSES | MESSAGES)))
            refuse_field(request, in, name, "asks for thinking, which this model does not have");
        return;
    }
    nb_thinking wanted = thinks ? NB_THINKING_ON : NB_THINKING_OFF;
    if (at->prompt->thinking != NB_THINKING_DEFAULT && at->prompt->thinking != wanted)
        refuse_field(request, in, name, "turns thinking %s, and another field turns it %s",
                     thinks ? "on" : "off", thinks ? "off" : "on");
    at->prompt->thinking = wanted;
}

static void read_switch(reader *at, const section *in, const char *name) {
    if (field_in(at->request, in, name))
        note(at, in, name, read_flag_in(at->request, in, name, false));
}

/* ---- Effort ---- */

enum { NO_EFFORT = 0, HIGHEST_EFFORT = 4 };
static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max", NULL};

/* Returns its place in `efforts`, or -1. */
static int read_level(reader *at, const section *in, const char *name) {
    int level = read_word_in(at->request, in, name, efforts);
    if (level <= NO_EFFORT || !at->request->engine->can_think)
        return level;
    const char *effort = efforts[level < HIGHEST_EFFORT ? level : HIGHEST_EFFORT];
    const char *other = at->prompt->reasoning_effort;
    if (other && other != effort)
        refuse_field(at->request, in, name, "is %s, and another field asks for %s", efforts[level], other);
    at->prompt->reasoning_effort = effort;
    return level;
}

static void read_effort(reader *at, const section *in, const char *name) {
    int level = read_level(at, in, name);
    if (level >= 0)
        note(at, in, name, level != NO_EFFORT);
}

/* ---- The budget ---- */

/* -1 is no limit. Of several, the lowest holds. */
static void read_budget(reader *at, const section *in, const char *name) {
    int64_t tokens = read_whole_in(at->request, in, name, -1, -1, UINT32_MAX);
    uint32_t *budget = &at->run->options.reasoning_budget;
    at->has_no_budget |= tokens == 0;
    if (tokens > 0 && at->request->engine->can_think && (!*budget || tokens < *budget))
        *budget = (uint32_t)tokens;
}

/* ---- Each API's fields ---- */

static void read_plain_fields(reader *at) {
    static const char *const budgets[] = {"reasoning_budget", "reasoning_budget_tokens", "thinking_budget",
                                          "thinking_budget_tokens", "thinking_token_budget"};
    exchange *request = at->request;
    section body = body_of(request);
    /* OpenAI's default, which some clients always send, so it suits a model that does not think as well. */
    bool is_default = yyjson_equals_str(field_of(request, "reasoning_effort"), "medium");
    if (request->engine->can_think || !is_default)
        read_effort(at, &body, "reasoning_effort");
    read_switch(at, &body, "enable_thinking");
    if (yyjson_is_str(field_of(request, "think")))
        read_effort(at, &body, "think");
    else
        read_switch(at, &body, "think");
    for (size_t i = 0; i < sizeof budgets / sizeof *budgets; i++)
        read_budget(at, &body, budgets[i]);
    at->run->hides_reasoning |= !read_flag(request, "include_reasoning", true);
}

/* The Responses API's and OpenRouter's. The whole reasoning is given where a summary is asked for. */
static void read_reasoning_object(reader *at) {
    static const char *const known[] = {"effort",  "enabled",          "exclude", "max_tokens",
                                        "summary", "generate_summary", "context", NULL};
    section reasoning = read_section(at->request, "reasoning", known);
    read_effort(at, &reasoning, "effort");
    read_switch(at, &reasoning, "enabled");
    read_budget(at, &reasoning, "max_tokens");
    at->run->hides_reasoning |= read_flag_in(at->request, &reasoning, "exclude", false);
}

/* Anthropic's. There an effort does not turn thinking on. */
static void read_thinking_object(reader *at) {
    enum { DISABLED, ENABLED };
    static const char *const types[] = {"disabled", "enabled", "adaptive", NULL};
    static const char *const displays[] = {"omitted", "summarized", "updates", "titles", NULL};
    exchange *request = at->request;
    section thinking =
        read_section(request, "thinking", (const char *const[]){"type", "budget_tokens", "display", NULL});
    int type = read_word_in(request, &thinking, "type", types);
    if (type == DISABLED || type == ENABLED || (type > ENABLED && request->engine->can_think))
        note(at, &thinking, "type", type != DISABLED);
    read_budget(at, &thinking, "budget_tokens");
    at->run->hides_reasoning |= read_word_in(request, &thinking, "display", displays) == 0;
    section output = read_section(request, "output_config", NULL);
    read_level(at, &output, "effort");
}

/* Two of the variables have fields of their own in a prompt. */
static void read_template_arguments(reader *at) {
    static const char *const own[] = {"enable_thinking", "reasoning_effort", NULL};
    exchange *request = at->request;
    section variables = read_section(request, "chat_template_kwargs", NULL);
    read_switch(at, &variables, "enable_thinking");
    read_effort(at, &variables, "reasoning_effort");
    growing_text rest = {0};
    yyjson_obj_iter keys = yyjson_obj_iter_with(variables.object);
    for (yyjson_val *key; !is_refused(request) && (key = yyjson_obj_iter_next(&keys));) {
        if (find_among(key, own) >= 0)
            continue;
        append_text(request, &rest, text_of(rest.length ? "," : "{"));
        append_text(request, &rest, json_text(request, key));
        append_text(request, &rest, text_of(":"));
        append_text(request, &rest, json_text(request, yyjson_obj_iter_get_val(key)));
    }
    if (rest.length && append_text(request, &rest, text_of("}")))
        at->prompt->template_arguments = text_so_far(&rest);
}

void read_thinking(exchange *request, generation *run) {
    reader at = {.request = request, .run = run, .prompt = run->prompts};
    read_plain_fields(&at);
    read_template_arguments(&at);
    read_reasoning_object(&at);
    read_thinking_object(&at);
    if (at.has_no_budget)
        at.prompt->thinking = NB_THINKING_OFF;
    if (at.prompt->thinking == NB_THINKING_OFF)
        at.prompt->reasoning_effort = NULL;
}

void change_effort(exchange *request, const section *in, generation *run) {
    if (!field_in(request, in, "effort") || run->prompts->thinking == NB_THINKING_OFF)
        return;
    run->prompts->reasoning_effort = NULL;
    read_level(&(reader){.request = request, .run = run, .prompt = run->prompts}, in, "effort");
}
