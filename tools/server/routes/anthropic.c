#include "anthropic.h"
#include "routes.h"

/* The chat and the tools are read together, as a block may load or withdraw a tool. */
typedef struct reader {
    exchange *request;
    history chat;
    toolbox box;
    section last_config; /* the output_config of the last message that has one */
} reader;

static bool starts_with(nb_text text, const char *start) {
    return text.length >= strlen(start) && memcmp(text.data, start, strlen(start)) == 0;
}

static bool has_type(exchange *request, const section *in, const char *type) {
    return yyjson_equals_str(field_in(request, in, "type"), type);
}

/* ---- Tools ---- */

/* One with a type of its own is Anthropic's, and has no schema. The model is not told of it. */
static void read_tool(reader *from, const section *in, bool may_defer) {
    exchange *request = from->request;
    if (has_type(request, in, "function"))
        refuse_field(request, in, "type", "is OpenAI's; here a tool is a name and an input_schema");
    if (field_in(request, in, "type") && !has_type(request, in, "custom")) {
        from->box.hosted_type = read_text_in(request, in, "type");
        return;
    }
    listed_tool listed = {.tool = read_function(request, in, "input_schema")};
    listed.is_hidden = read_flag_in(request, in, "defer_loading", false) && may_defer;
    yyjson_val *examples = read_list_in(request, in, "input_examples", MAX_TOOLS);
    if (yyjson_arr_size(examples))
        listed.tool.description = JOIN(request, listed.tool.description, text_of("\nExamples of its input: "),
                                       json_text(request, examples));
    add_tool(&from->box, listed);
}

/* A deferred tool waits for a block that names it. None will come if the search for it was to be hosted. */
static void read_listed_tools(reader *from) {
    exchange *request = from->request;
    section body = body_of(request);
    bool may_defer = true;
    for (item_walk tools = walk_items(request, &body, "tools", MAX_TOOLS); next_item(&tools);)
        may_defer &= !starts_with(read_optional_text_in(request, &tools.item, "type"), "tool_search_tool");
    for (item_walk tools = walk_items(request, &body, "tools", MAX_TOOLS); next_item(&tools);)
        read_tool(from, &tools.item, may_defer);
}

static void show_tool(reader *from, nb_text name, bool shown) {
    listed_tool *tool = find_tool(&from->box, name);
    if (tool)
        tool->is_hidden = !shown;
}

static void read_tool_change(reader *from, const section *block, bool adds) {
    exchange *request = from->request;
    section tool = read_section_in(request, block, "tool", NULL);
    if (adds && has_type(request, &tool, "tool_definition")) {
        section definition = read_section_in(request, &tool, "definition", NULL);
        read_tool(from, &definition, false);
    } else if (has_type(request, &tool, "tool_reference")) {
        show_tool(from, read_text_in(request, &tool, "name"), adds);
    } else {
        refuse_field(request, &tool, "type", "must be tool_reference%s", adds ? " or tool_definition" : "");
    }
}

static void read_tool_choice(reader *from, generation *run) {
    enum { ONE_TOOL = NB_TOOLS_REQUIRED + 1 };
    static const char *const types[] = {
        [NB_TOOLS_AUTO] = "auto", [NB_TOOLS_NONE] = "none", [NB_TOOLS_REQUIRED] = "any", "tool", NULL};
    exchange *request = from->request;
    section choice = read_section(request, "tool_choice",
                                  (const char *const[]){"type", "name", "disable_parallel_tool_use", NULL});
    int type = read_word_in(request, &choice, "type", types);
    if (type == ONE_TOOL)
        force_tool(&from->box, &choice, read_text_in(request, &choice, "name"), run);
    else if (type >= 0)
        run->options.tool_choice = (nb_tool_choice)type;
    run->options.single_call |= read_flag_in(request, &choice, "disable_parallel_tool_use", false);
    offer_tools(&from->box, run);
}

/* ---- Blocks ---- */

static void read_document(reader *from, const section *block) {
    exchange *request = from->request;
    section source = read_section_in(request, block, "source", NULL);
    add_content(&from->chat, read_optional_text_in(request, block, "title"));
    add_content(&from->chat, read_optional_text_in(request, block, "context"));
    if (has_type(request, &source, "text"))
        add_content(&from->chat, read_text_in(request, &source, "data"));
    else if (has_type(request, &source, "content"))
        add_content(&from->chat, read_content(request, &source, "content"));
    else
        refuse_field(request, &source, "type",
                     "must be text or content; files such as PDFs are not supported");
}

static void read_search_result(reader *from, const section *block) {
    add_content(&from->chat, read_text_in(from->request, block, "title"));
    add_content(&from->chat, read_text_in(from->request, block, "source"));
    add_content(&from->chat, read_content(from->request, block, "content"));
}

/* A block that adds to the content of the last message. */
static void read_plain_block(reader *from, const section *block) {
    exchange *request = from->request;
    section citations = {0};
    if (has_type(request, block, "text")) {
        add_content(&from->chat, read_text_in(request, block, "text"));
    } else if (has_type(request, block, "tool_reference")) {
        nb_text name = read_text_in(request, block, "tool_name");
        show_tool(from, name, true);
        add_content(&from->chat, JOIN(request, text_of("You can now call "), name, text_of(".")));
    } else if (has_type(request, block, "document")) {
        citations = read_section_in(request, block, "citations", NULL);
        read_document(from, block);
    } else if (has_type(request, block, "search_result")) {
        citations = read_section_in(request, block, "citations", NULL);
        read_search_result(from, block);
    } else {
        refuse_field(request, block, "type",
                     "is '%.40s', which is not supported here; the model reads only text",
                     read_text_in(request, block, "type").data);
    }
    if (read_flag_in(request, &citations, "enabled", false))
        refuse_field(request, &citations, "enabled", "is not supported, except as false");
}

/* Templates have no flag for a failure, so the text says it. */
static void read_tool_result(reader *from, const section *block) {
    exchange *request = from->request;
    begin_result(&from->chat, read_text_in(request, block, "tool_use_id"));
    if (read_flag_in(request, block, "is_error", false))
        add_content(&from->chat, text_of("Error:"));
    if (!yyjson_is_arr(field_in(request, block, "content"))) {
        add_content(&from->chat, read_content(request, block, "content"));
        return;
    }
    for (item_walk parts = walk_items(request, block, "content", MAX_MESSAGES); next_item(&parts);)
        read_plain_block(from, &parts.item);
}

static void read_tool_use(reader *from, const section *block) {
    nb_tool_call call = {.id = read_text_in(from->request, block, "id")};
    call.name = read_text_in(from->request, block, "name");
    call.arguments = read_json_in(from->request, block, "input");
    add_call(&from->chat, call);
}

static void read_thinking_block(reader *from, const section *block) {
    exchange *request = from->request;
    nb_text shown = read_optional_text_in(request, block, "thinking");
    nb_text signature = read_optional_text_in(request, block, "signature");
    add_reasoning(&from->chat, shown.length ? shown : unwrap_reasoning(request, signature));
}

static void read_block(reader *from, const char *role, const section *block) {
    exchange *request = from->request;
    bool by_assistant = strcmp(role, "assistant") == 0;
    if (by_assistant && has_type(request, block, "tool_use")) {
        read_tool_use(from, block);
    } else if (by_assistant && has_type(request, block, "thinking")) {
        read_thinking_block(from, block);
    } else if (by_assistant && has_type(request, block, "redacted_thinking")) {
        return; /* only Anthropic can read it */
    } else if (!by_assistant && has_type(request, block, "tool_result")) {
        read_tool_result(from, block);
    } else if (has_type(request, block, "tool_addition") || has_type(request, block, "tool_removal")) {
        read_tool_change(from, block, has_type(request, block, "tool_addition"));
    } else {
        extend_message(&from->chat, role);
        read_plain_block(from, block);
    }
}

/* ---- Messages ---- */

/* Claude Code starts with a line for Anthropic's accounts. It changes, and would make the cache useless. */
static void add_system_text(history *chat, nb_text text) {
    if (starts_with(text, "x-anthropic-billing-header:")) {
        const char *newline = memchr(text.data, '\n', text.length);
        size_t skipped = newline ? (size_t)(newline + 1 - text.data) : text.length;
        text = (nb_text){text.data + skipped, text.length - skipped};
    }
    if (!text.length)
        return;
    extend_message(chat, "system");
    add_content(chat, text);
}

static void read_system(reader *from) {
    exchange *request = from->request;
    section body = body_of(request);
    if (!yyjson_is_arr(field_of(request, "system"))) {
        add_system_text(&from->chat, read_optional_text_in(request, &body, "system"));
        return;
    }
    for (item_walk blocks = walk_items(request, &body, "system", MAX_MESSAGES); next_item(&blocks);)
        add_system_text(&from->chat, read_text_in(request, &blocks.item, "text"));
}

static void read_message(reader *from, const section *message) {
    static const char *const roles[] = {"user", "assistant", "system", NULL};
    exchange *request = from->request;
    int role = read_word_in(request, message, "role", roles);
    refuse_unsupported_content(request, message);
    if (field_in(request, message, "tool_calls"))
        refuse_field(request, message, "tool_calls", "is OpenAI's; here a call is a tool_use block");
    if (field_in(request, message, "output_config"))
        from->last_config = read_section_in(request, message, "output_config", NULL);
    if (role < 0) {
        refuse_field(request, message, "role", "is missing");
    } else if (yyjson_is_arr(field_in(request, message, "content"))) {
        for (item_walk blocks = walk_items(request, message, "content", MAX_MESSAGES); next_item(&blocks);)
            read_block(from, roles[role], &blocks.item);
    } else {
        extend_message(&from->chat, roles[role]);
        add_content(&from->chat, read_text_in(request, message, "content"));
    }
}

static void read_chat(reader *from, nb_prompt *prompt) {
    exchange *request = from->request;
    section body = body_of(request);
    read_system(from);
    read_length(request, field_of(request, "messages"), "messages", MAX_MESSAGES);
    size_t last_question = 0;
    for (item_walk all = walk_items(request, &body, "messages", MAX_MESSAGES); next_item(&all);)
        if (yyjson_equals_str(field_in(request, &all.item, "role"), "user"))
            last_question = all.index;
    for (item_walk all = walk_items(request, &body, "messages", MAX_MESSAGES); next_item(&all);) {
        bool lasts_one_turn =
            yyjson_equals_str(field_in(request, &all.item, "clear_at"), "next_user_message");
        if (!lasts_one_turn || all.index >= last_question)
            read_message(from, &all.item);
    }
    finish_history(&from->chat, true, prompt);
    if (!prompt->message_count)
        refuse_field(request, &body, "messages", "has no content");
}

/* ---- The request ---- */

/* This API thinks only when asked, and so its users take a reply's first block for the text. */
static void read_thinking_settings(const reader *from, generation *run, message_style *style) {
    read_thinking(from->request, run);
    change_effort(from->request, &from->last_config, run);
    if (run->prompts->thinking == NB_THINKING_DEFAULT)
        run->prompts->thinking = NB_THINKING_OFF;
    style->omits_thinking = run->hides_reasoning;
    run->hides_reasoning = run->prompts->thinking == NB_THINKING_OFF;
}

static void read_output_format(exchange *request, generation *run) {
    section config = read_section(request, "output_config", NULL);
    section format = read_section_in(request, &config, "format", NULL);
    section older = read_section(request, "output_format", NULL);
    if (format.object && older.object)
        refuse_field(request, &config, "format", "cannot go with output_format");
    read_format(request, format.object ? &format : &older, run);
}

/* The tool runner of Anthropic's client asks for one. Given this code, it sends whole histories instead. */
static void refuse_thread(exchange *request) {
    if (!field_of(request, "thread") || is_refused(request))
        return;
    refuse(request, MHD_HTTP_BAD_REQUEST, "thread",
           "thread is not supported; Nibble stores no messages, so send the whole history");
    request->refused.code = "thread_unsupported_request";
}

/* NULL after a refusal. */
static generation *read_request(exchange *request) {
    generation *run = new_generation(request, &message_writer);
    message_style *style = allocate(request, 1, sizeof *style);
    if (!run || !style)
        return NULL;
    run->user = style;
    reader from = {request, .chat = {.request = request}, .box = {.request = request}};
    refuse_thread(request);
    read_listed_tools(&from);
    from.box.may_replace = true;
    read_chat(&from, run->prompts);
    read_tool_choice(&from, run);
    read_thinking_settings(&from, run, style);
    read_output_format(request, run);
    read_sampling(request, &run->options);
    uint32_t max_tokens = read_max_tokens(request, UINT32_MAX, 0);
    run->prompt_only = max_tokens == 0; /* which warms the cache */
    run->options.max_tokens = run->prompt_only ? 1 : max_tokens;
    run->stream = read_flag(request, "stream", false);

    section metadata = read_section(request, "metadata", NULL);
    read_scope_part(request, &metadata, "user_id", &request->scope.user_id);
    return is_refused(request) ? NULL : run;
}

void messages_route(exchange *request) {
    generation *run = read_request(request);
    if (run)
        run_generation(request, run);
}

void message_tokens_route(exchange *request) {
    generation *run = read_request(request);
    if (!run)
        return;
    size_t count = count_prompt_tokens(request, run);
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_obj_add_uint(request->reply, root, "input_tokens", count);
}
