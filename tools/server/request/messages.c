/* The messages of chat completions. */
#include "fields.h"

/* ---- Content ---- */

static bool is_text_part(yyjson_val *type) {
    return !type || yyjson_equals_str(type, "text") || yyjson_equals_str(type, "input_text") ||
           yyjson_equals_str(type, "output_text");
}

static nb_text read_part(exchange *request, const section *in, const char *name, size_t index,
                         yyjson_val *item) {
    if (yyjson_is_str(item)) /* as LangChain allows */
        return nb_json_string(item);
    section part = read_item_in(request, in, name, index, item);
    yyjson_val *type = field_in(request, &part, "type");
    if (yyjson_equals_str(type, "refusal")) /* what one of OpenAI's models said earlier in the chat */
        return read_text_in(request, &part, "refusal");
    if (!is_text_part(type))
        refuse_field(request, &part, "type", "is '%.40s'; only text parts are supported",
                     nb_json_string(type).data);
    refuse_unsupported_content(request, &part);
    return read_text_in(request, &part, "text");
}

nb_text read_content(exchange *request, const section *in, const char *name) {
    yyjson_val *parts = field_in(request, in, name);
    if (!yyjson_is_arr(parts))
        return read_optional_text_in(request, in, name);
    growing_text joined = {0};
    yyjson_arr_iter each = yyjson_arr_iter_with(parts);
    for (size_t i = 0; i < yyjson_arr_size(parts) && !is_refused(request); i++) {
        nb_text text = read_part(request, in, name, i, yyjson_arr_iter_next(&each));
        append_text(request, &joined, text_of(i ? "\n" : ""));
        append_text(request, &joined, without_bom(text));
    }
    return text_so_far(&joined);
}

/* ---- What an assistant said ---- */

/* A client sends back even a call that a limit cut short. To refuse it would end that chat for good. */
static bool is_cut_short(exchange *request, nb_text arguments) {
    yyjson_alc allocator = json_allocator(request);
    yyjson_read_err error;
    yyjson_doc_free(yyjson_read_opts((char *)arguments.data, arguments.length, 0, &allocator, &error));
    return !arguments.length || error.code == YYJSON_READ_ERROR_UNEXPECTED_END;
}

nb_text read_call_arguments(exchange *request, const section *in, const char *name) {
    if (yyjson_is_obj(field_in(request, in, name)))
        return read_json_in(request, in, name);
    nb_text text = keep_text(request, read_optional_text_in(request, in, name));
    nb_json_mend_surrogates((char *)text.data, text.length);
    return is_cut_short(request, text) ? text_of("{}") : text;
}

static nb_tool_call read_call(exchange *request, const section *function, nb_text id) {
    nb_text name = text_of(read_name_in(request, function, "name"));
    return (nb_tool_call){
        .id = id, .name = name, .arguments = read_call_arguments(request, function, "arguments")};
}

static void read_calls(exchange *request, const section *in, nb_message *message) {
    item_walk walk = walk_items(request, in, "tool_calls", MAX_TOOLS);
    section older = read_section_in(request, in, "function_call", NULL);
    size_t listed = walk.rest.max, count = listed + (older.object != NULL);
    nb_tool_call *calls = count ? allocate(request, count, sizeof *calls) : NULL;
    if (!calls)
        return;
    while (next_item(&walk)) {
        section function = read_function_section(request, &walk.item);
        calls[walk.index] = read_call(request, &function, read_optional_text_in(request, &walk.item, "id"));
    }
    if (older.object)
        calls[listed] = read_call(request, &older, text_of(""));
    message->tool_calls = calls;
    message->tool_call_count = count;
}

/* Some clients send it under two of these names. */
static nb_text read_reasoning(exchange *request, const section *in) {
    static const char *const names[] = {"reasoning_content", "reasoning", "thinking"};
    nb_text reasoning = {0};
    for (size_t i = 0; i < sizeof names / sizeof *names && !reasoning.length; i++)
        if (yyjson_is_str(field_in(request, in, names[i])))
            reasoning = read_text_in(request, in, names[i]);
    return reasoning;
}

/* ---- Messages ---- */

static const char *read_role(exchange *request, const section *in) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", "function", NULL};
    read_text_in(request, in, "role");
    int role = read_word_in(request, in, "role", roles);
    if (role < 0)
        return "";
    return strcmp(roles[role], "function") == 0 ? "tool" : roles[role];
}

static bool has_role(const nb_message *message, const char *role) {
    return strcmp(message->role, role) == 0;
}

static nb_message read_message(exchange *request, const section *in) {
    nb_message message = {.role = read_role(request, in), .content = read_content(request, in, "content")};
    refuse_unsupported_content(request, in);
    nb_text declined = read_optional_text_in(request, in, "refusal");
    if (declined.length && (message.content.length || !has_role(&message, "assistant")))
        refuse_field(request, in, "refusal", "can only stand in the place of an assistant's content");
    if (declined.length)
        message.content = declined;
    read_calls(request, in, &message);
    message.tool_call_id = read_optional_text_in(request, in, "tool_call_id");
    if (has_role(&message, "assistant"))
        message.reasoning = read_reasoning(request, in);
    else if (message.tool_call_count)
        refuse_field(request, in, "tool_calls", "can only be an assistant's");
    else if (!has_role(&message, "tool") && !field_in(request, in, "content"))
        refuse_field(request, in, "content", "is missing");
    if (message.tool_call_id.length && !has_role(&message, "tool"))
        refuse_field(request, in, "tool_call_id", "needs the role tool");
    return message;
}

/* DeepSeek's and Mistral's name for a message that is to be continued, and Moonshot's. */
static bool is_marked_unfinished(exchange *request, const section *in, bool may_be) {
    static const char *const names[] = {"prefix", "partial"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (!read_flag_in(request, in, names[i], false))
            continue;
        if (!may_be)
            refuse_field(request, in, names[i],
                         "can only be set on the last message, if it is an assistant's");
        return true;
    }
    return false;
}

void read_messages(exchange *request, nb_prompt *prompt) {
    section body = body_of(request);
    yyjson_val *list = field_of(request, "messages");
    size_t count = read_length(request, list, "messages", MAX_MESSAGES);
    nb_message *messages = allocate(request, count, sizeof *messages);
    yyjson_arr_iter each = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < count && !is_refused(request); i++) {
        section message = read_item_in(request, &body, "messages", i, yyjson_arr_iter_next(&each));
        messages[i] = read_message(request, &message);
        bool may_go_on = i == count - 1 && has_role(&messages[i], "assistant");
        prompt->continue_last = is_marked_unfinished(request, &message, may_go_on);
    }
    prompt->messages = messages;
    prompt->message_count = count;
}

void read_continuation(exchange *request, nb_prompt *prompt) {
    if (is_refused(request))
        return;
    const nb_message *last = &prompt->messages[prompt->message_count - 1];
    bool is_answer = has_role(last, "assistant");
    bool goes_on = !read_flag(request, "add_generation_prompt", !prompt->continue_last);
    prompt->continue_last = read_flag(request, "continue_final_message", goes_on);
    bool opens_turn = read_flag(request, "add_generation_prompt", !prompt->continue_last);
    if (opens_turn == prompt->continue_last)
        refuse(request, MHD_HTTP_BAD_REQUEST, "add_generation_prompt",
               "add_generation_prompt must be the opposite of continue_final_message");
    const char *field =
        field_of(request, "continue_final_message") ? "continue_final_message" : "add_generation_prompt";
    if (prompt->continue_last && !is_answer)
        refuse(request, MHD_HTTP_BAD_REQUEST, field,
               "%s asks to continue the last message, which is not an assistant's", field);
}
