#include "responses.h"
#include "routes.h"

#define SEND_THE_HISTORY "Nibble stores no responses, so send the whole history as input, with store false"

/* ---- Input items ---- */

static void read_message(history *chat, const section *item) {
    enum { USER, ASSISTANT, SYSTEM, DEVELOPER };
    static const char *const roles[] = {"user", "assistant", "system", "developer", NULL};
    exchange *request = chat->request;
    int role = read_word_in(request, item, "role", roles);
    if (role < 0)
        refuse_field(request, item, "role", "is missing");
    if (!field_in(request, item, "content") && role != ASSISTANT)
        refuse_field(request, item, "content", "is missing");
    if (role == USER)
        begin_message(chat, "user");
    else
        extend_message(chat, role == ASSISTANT ? "assistant" : "system");
    add_content(chat, read_content(request, item, "content"));
}

/* Returns whether the list had any text. */
static bool read_reasoning_parts(history *chat, const section *item, const char *name) {
    bool found = false;
    for (item_walk parts = walk_items(chat->request, item, name, MAX_MESSAGES); next_item(&parts);) {
        nb_text text = read_text_in(chat->request, &parts.item, "text");
        add_reasoning(chat, text);
        found |= text.length > 0;
    }
    return found;
}

/* Clients differ in which of its three forms they keep. */
static void read_reasoning(history *chat, const section *item) {
    exchange *request = chat->request;
    if (read_reasoning_parts(chat, item, "content"))
        return;
    nb_text unwrapped = unwrap_reasoning(request, read_optional_text_in(request, item, "encrypted_content"));
    if (unwrapped.length)
        add_reasoning(chat, unwrapped);
    else
        read_reasoning_parts(chat, item, "summary");
}

static void read_call(history *chat, const section *item, nb_text arguments) {
    nb_tool_call call = {.id = read_text_in(chat->request, item, "call_id"), .arguments = arguments};
    call.name = read_tool_name(chat->request, item);
    add_call(chat, call);
}

static void read_function_call(history *chat, const section *item) {
    read_text_in(chat->request, item, "arguments");
    read_call(chat, item, read_call_arguments(chat->request, item, "arguments"));
}

static void read_custom_call(history *chat, const section *item) {
    exchange *request = chat->request;
    read_text_in(request, item, "input");
    if (is_refused(request))
        return;
    nb_text quoted = json_text(request, field_in(request, item, "input"));
    read_call(chat, item, JOIN(request, text_of("{\"" CUSTOM_INPUT "\":"), quoted, text_of("}")));
}

static void read_result(history *chat, const section *item) {
    begin_result(chat, read_optional_text_in(chat->request, item, "call_id"));
    add_content(chat, read_content(chat->request, item, "output"));
}

static void read_item(history *chat, toolbox *box, const section *item) {
    static const struct {
        const char *type;
        void (*read)(history *chat, const section *item);
    } readers[] = {
        {"message", read_message},
        {"reasoning", read_reasoning},
        {"function_call", read_function_call},
        {"function_call_output", read_result},
        {"custom_tool_call", read_custom_call},
        {"custom_tool_call_output", read_result},
    };
    exchange *request = chat->request;
    const char *implied =
        field_in(request, item, "id") && !field_in(request, item, "role") ? "item_reference" : "message";
    const char *type = field_in(request, item, "type") ? read_name_in(request, item, "type") : implied;
    for (size_t i = 0; i < sizeof readers / sizeof *readers; i++) {
        if (strcmp(type, readers[i].type) == 0) {
            readers[i].read(chat, item);
            return;
        }
    }
    if (strcmp(type, "additional_tools") == 0)
        read_response_tools(box, item);
    else if (strcmp(type, "item_reference") == 0)
        refuse_field(request, item, "id", "refers to a stored item; " SEND_THE_HISTORY);
    else
        refuse_field(request, item, "type",
                     "is '%.40s'; only messages, reasoning, and the calls and outputs of function and custom "
                     "tools are supported",
                     type);
}

static bool is_unfinished(exchange *request, const section *item) {
    yyjson_val *status = field_in(request, item, "status");
    return yyjson_equals_str(status, "incomplete") || yyjson_equals_str(status, "in_progress");
}

static void read_input(exchange *request, toolbox *box, nb_prompt *prompt) {
    section body = body_of(request);
    history chat = {.request = request};
    nb_text instructions = read_optional_text_in(request, &body, "instructions");
    if (instructions.length) {
        begin_message(&chat, "system");
        add_content(&chat, instructions);
    }
    bool may_continue = false;
    if (yyjson_is_arr(field_of(request, "input"))) {
        for (item_walk items = walk_items(request, &body, "input", MAX_MESSAGES); next_item(&items);) {
            read_item(&chat, box, &items.item);
            may_continue = is_unfinished(request, &items.item);
        }
    } else if (field_of(request, "input")) {
        begin_message(&chat, "user");
        add_content(&chat, read_text(request, "input"));
    }
    finish_history(&chat, may_continue, prompt);
    if (!prompt->message_count)
        refuse_field(request, &body, "input", "is missing or empty");
}

/* ---- The request ---- */

static void refuse_stored_state(exchange *request) {
    static const char *const names[] = {"previous_response_id", "conversation", "prompt"};
    section body = body_of(request);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        yyjson_val *value = field_of(request, names[i]);
        if (value && !yyjson_equals_str(value, ""))
            refuse_field(request, &body, names[i], "is not supported; " SEND_THE_HISTORY);
    }
}

/* The other things that can be included belong to hosted tools and images. */
static bool includes(exchange *request, const char *wanted) {
    section body = body_of(request);
    yyjson_arr_iter each = yyjson_arr_iter_with(read_list_in(request, &body, "include", MAX_TOOLS));
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&each));)
        if (yyjson_equals_str(item, wanted))
            return true;
    return false;
}

static void read_output_settings(exchange *request, generation *run, response *reply) {
    section reasoning = read_section(request, "reasoning", NULL);
    reply->summarizes =
        field_in(request, &reasoning, "summary") || field_in(request, &reasoning, "generate_summary");
    reply->wraps = includes(request, "reasoning.encrypted_content");
    run->wishes.top_logprobs = (uint32_t)read_whole(request, "top_logprobs", 0, 0, NB_MAX_TOP_LOGPROBS);
    run->wishes.logprobs = includes(request, "message.output_text.logprobs") || run->wishes.top_logprobs;

    section text = read_section(request, "text", (const char *const[]){"format", "verbosity", NULL});
    section format = read_section_in(request, &text, "format", NULL);
    read_format(request, &format, run);
}

/* NULL after a refusal. */
static generation *read_request(exchange *request) {
    generation *run = new_generation(request, &response_writer);
    response *reply = allocate(request, 1, sizeof *reply);
    if (!run || !reply)
        return NULL;
    run->user = reply;
    reply->box.request = request;
    section body = body_of(request);
    refuse_stored_state(request);
    read_response_tools(&reply->box, &body);
    reply->box.may_replace = true;
    read_input(request, &reply->box, run->prompts);
    choose_response_tools(&reply->box, run);
    read_thinking(request, run);
    read_output_settings(request, run, reply);
    read_sampling(request, &run->options);
    run->options.max_tokens = read_max_tokens(request, 0, 1);
    run->stream = read_flag(request, "stream", false);
    return is_refused(request) ? NULL : run;
}

void responses_route(exchange *request) {
    generation *run = read_request(request);
    if (run)
        run_generation(request, run);
}

void response_tokens_route(exchange *request) {
    generation *run = read_request(request);
    if (!run)
        return;
    size_t count = count_prompt_tokens(request, run);
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_obj_add_str(request->reply, root, "object", "response.input_tokens");
    yyjson_mut_obj_add_uint(request->reply, root, "input_tokens", count);
}
