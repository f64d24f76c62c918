#include "text/chat/turns.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/parts.h"
#include "text/reasoning.h"
#include "text/unicode.h"

enum {
    MAX_CHAT_MIB = 32,
    MAX_MESSAGES = 100000,
    MAX_TOOLS = 4096,
    MAX_CALLS = 1024, /* in a message */
    MAX_VARIABLES = 256,
    MAX_JSON_DEPTH = 64,
    MAX_JSON_VALUES = 500000, /* in all of a chat */
};

typedef struct reader {
    nb_chat *chat;
    size_t values; /* of JSON, so far */
    bool uses_tools;
} reader;

nb_status nb_chat_join(const nb_chat *chat, const nb_text *pieces, size_t count, nb_text *joined) {
    size_t length = 0;
    for (size_t i = 0; i < count; i++)
        length += pieces[i].length;
    char *bytes = nb_arena_array(&chat->memory->arena, length + 1, 1);
    if (!bytes)
        return NB_ERROR_MEMORY;
    for (size_t i = 0, at = 0; i < count; at += pieces[i++].length)
        if (pieces[i].length)
            memcpy(bytes + at, pieces[i].data, pieces[i].length);
    *joined = (nb_text){bytes, length};
    return NB_OK;
}

bool nb_content_is_blank(nb_text content) {
    for (size_t at = 0; at < content.length;) {
        uint32_t code = ' ';
        at += nb_is_switch(content.data[at]) ? 1 : nb_utf8_read(content, at, &code);
        if (!nb_is_white_space(code))
            return false;
    }
    return true;
}

static nb_status check_text(reader *in, nb_text text) {
    NB_REQUIRE(text.data || !text.length, "a text is NULL but has a length");
    if (text.length > (MAX_CHAT_MIB << 20) - in->chat->bytes)
        return NB_FAIL(NB_ERROR_LIMIT, "the messages have more than %d MiB", MAX_CHAT_MIB);
    in->chat->bytes += text.length;
    return nb_utf8_check(text) == NB_OK ? NB_OK : NB_ERROR_ARGUMENT;
}

/* `*object` is NULL for an empty text. */
static nb_status read_object(reader *in, const char *name, nb_text text, yyjson_read_flag flags,
                             yyjson_mut_val **object) {
    *object = NULL;
    NB_TRY(check_text(in, text));
    if (!text.length)
        return NB_OK;
    yyjson_doc *document;
    nb_json_fault fault;
    nb_json_bounds bounds = {MAX_JSON_DEPTH, MAX_JSON_VALUES - NB_MIN(in->values, MAX_JSON_VALUES)};
    nb_status status = nb_json_read_text(text, flags, bounds, &document, &fault);
    NB_REQUIRE(status != NB_ERROR_FORMAT, "%s are not valid JSON: line %zu: %s", name, fault.line,
               fault.cause);
    if (status == NB_ERROR_LIMIT)
        return NB_FAIL(status, "%s nest more than %d deep, or the chat's JSON has more than %d values", name,
                       MAX_JSON_DEPTH, MAX_JSON_VALUES);
    if (status == NB_OK) {
        in->values += yyjson_doc_get_val_count(document);
        *object = yyjson_val_mut_copy(in->chat->memory->json, yyjson_doc_get_root(document));
        yyjson_doc_free(document);
    }
    if (!*object)
        return NB_FAIL_MEMORY();
    NB_REQUIRE(yyjson_mut_is_obj(*object), "%s are not a JSON object", name);
    return NB_OK;
}

/* ---- Messages ---- */

static nb_status read_call(reader *in, nb_tool_call given, nb_past_call *call) {
    NB_TRY(check_text(in, given.id));
    NB_TRY(check_text(in, given.name));
    NB_REQUIRE(given.name.length, "it has no name");
    *call = (nb_past_call){.id = given.id, .name = given.name};
    NB_TRY(read_object(in, "its arguments", given.arguments, YYJSON_READ_NUMBER_AS_RAW, &call->arguments));
    if (!call->arguments)
        call->arguments = yyjson_mut_obj(in->chat->memory->json);
    return call->arguments ? NB_OK : NB_FAIL_MEMORY();
}

static nb_status read_calls(reader *in, const nb_message *message, nb_turn *turn) {
    NB_REQUIRE(message->tool_calls, "tool_calls is NULL but has a count");
    NB_REQUIRE(nb_turn_is(turn, "assistant"), "only an assistant's message can have tool calls");
    in->values += message->tool_call_count;
    if (message->tool_call_count > MAX_CALLS || in->values > MAX_JSON_VALUES)
        return NB_FAIL(NB_ERROR_LIMIT,
                       "it has more than %d calls, or the chat's JSON has more than %d values", MAX_CALLS,
                       MAX_JSON_VALUES);
    turn->calls = nb_arena_array(&in->chat->memory->arena, message->tool_call_count, sizeof *turn->calls);
    if (!turn->calls)
        return NB_ERROR_MEMORY;
    for (; turn->call_count < message->tool_call_count; turn->call_count++) {
        nb_status status =
            read_call(in, message->tool_calls[turn->call_count], &turn->calls[turn->call_count]);
        if (status != NB_OK) {
            nb_prefix_error("call %zu", turn->call_count);
            return status;
        }
    }
    return NB_OK;
}

static nb_status read_message(reader *in, const nb_message *message, nb_turn *turn) {
    const nb_text texts[] = {nb_text_of(message->role), message->content, message->reasoning,
                             message->tool_call_id};
    for (size_t i = 0; i < NB_COUNT(texts); i++)
        NB_TRY(check_text(in, texts[i]));
    *turn =
        (nb_turn){.role = message->role, .reasoning = message->reasoning, .call_id = message->tool_call_id};
    bool is_result = nb_turn_is_result(turn);
    NB_REQUIRE(is_result || !turn->call_id.length,
               "only a message of the role 'tool' can have a tool_call_id");
    NB_REQUIRE(nb_turn_is(turn, "assistant") || !turn->reasoning.length,
               "only an assistant's message can have reasoning");
    /* Gemma 4 ends its reasoning with a line break, which its template adds again. */
    bool ends_line = turn->reasoning.length && turn->reasoning.data[turn->reasoning.length - 1] == '\n';
    turn->reasoning.length -= ends_line && nb_reply_format_of(in->chat->tokenizer) == NB_REPLY_GEMMA;
    in->uses_tools |= message->tool_call_count || turn->call_id.length;
    const nb_text content[] = {nb_text_of(is_result ? NB_AS_DATA : NB_AS_MESSAGE), message->content};
    if (message->content.length)
        NB_TRY(nb_chat_join(in->chat, content, NB_COUNT(content), &turn->content));
    return message->tool_call_count ? read_calls(in, message, turn) : NB_OK;
}

static nb_status read_messages(reader *in, const nb_message *messages, size_t count) {
    NB_REQUIRE(messages && count, "there are no messages");
    if (count > MAX_MESSAGES)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d messages", MAX_MESSAGES);
    nb_turn *turns = in->chat->turns = nb_arena_array(&in->chat->memory->arena, count, sizeof *turns);
    if (!turns)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < count; i++) {
        NB_REQUIRE(messages[i].role && (messages[i].content.data || !messages[i].content.length),
                   "message %zu has no role or no content", i);
        nb_status status = read_message(in, &messages[i], &turns[i]);
        if (status != NB_OK) {
            nb_prefix_error("message %zu", i);
            return status;
        }
        turns[i].origin = i;
    }
    in->chat->count = count;
    return NB_OK;
}

/* ---- Tools ---- */

/* A part that the caller left out stays out, unless the template would stumble over its absence. */
static nb_status read_tool(reader *in, nb_tool tool) {
    const nb_chat *chat = in->chat;
    yyjson_mut_doc *json = chat->memory->json;
    bool needs_parameters = nb_template_mentions(chat, ".parameters.properties") &&
                            !nb_template_mentions(chat, ".parameters is defined");
    if (needs_parameters && !tool.parameters.length)
        tool.parameters = nb_text_of("{\"type\": \"object\", \"properties\": {}}");
    yyjson_mut_val *parameters;
    NB_TRY(check_text(in, tool.name));
    NB_REQUIRE(tool.name.length, "it has no name");
    NB_TRY(check_text(in, tool.description));
    NB_TRY(read_object(in, "its parameters", tool.parameters, YYJSON_READ_BIGNUM_AS_RAW, &parameters));

    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, chat->tools);
    bool filled = yyjson_mut_obj_add_str(json, entry, "type", "function");
    yyjson_mut_val *function = yyjson_mut_obj_add_obj(json, entry, "function");
    filled &= nb_add_text(json, function, "name", tool.name);
    if (tool.description.length)
        filled &= nb_add_text(json, function, "description", tool.description);
    if (parameters)
        filled &= yyjson_mut_obj_add_val(json, function, "parameters", parameters);
    return filled ? NB_OK : NB_FAIL_MEMORY();
}

static nb_status read_tools(reader *in, const nb_tool *tools, size_t count) {
    NB_REQUIRE(tools, "tools is NULL but has a count");
    if (count > MAX_TOOLS)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d tools", MAX_TOOLS);
    in->chat->tools = yyjson_mut_arr(in->chat->memory->json);
    for (size_t i = 0; i < count; i++) {
        nb_status status = read_tool(in, tools[i]);
        if (status != NB_OK) {
            nb_prefix_error("tool %zu", i);
            return status;
        }
    }
    return NB_OK;
}

/* ---- Settings ---- */

static bool is_reserved(const nb_tokenizer *tokenizer, nb_text name) {
    for (size_t i = 0; i < tokenizer->template_token_count; i++)
        if (nb_text_is(name, tokenizer->template_tokens[i].variable))
            return true;
    return nb_text_is_word_of(name, " messages tools custom_tools available_tools xml_tools python_tools "
                                    "add_generation_prompt continue_final_message chat_template bos_token "
                                    "eos_token raise_exception strftime_now namespace range dict ");
}

static nb_status check_variable(const nb_chat *chat, nb_text name, yyjson_mut_val *value) {
    NB_REQUIRE(!is_reserved(chat->tokenizer, name), "the template's arguments cannot set '%.*s'",
               NB_QUOTED(name));
    if (chat->thinking != NB_THINKING_DEFAULT && nb_text_is_word_of(name, " enable_thinking thinking "))
        NB_REQUIRE(
            yyjson_mut_is_bool(value) && yyjson_mut_is_true(value) == (chat->thinking == NB_THINKING_ON),
            "the template's argument '%.*s' contradicts thinking; give only one of them", NB_QUOTED(name));
    if (chat->reasoning_effort && nb_text_is(name, "reasoning_effort"))
        NB_REQUIRE(yyjson_mut_equals_str(value, chat->reasoning_effort),
                   "reasoning_effort is also among the template's arguments; give only one of them");
    return NB_OK;
}

static nb_status read_variables(reader *in, nb_text text) {
    yyjson_mut_val **variables = &in->chat->variables;
    NB_TRY(read_object(in, "the template's arguments", text, YYJSON_READ_BIGNUM_AS_RAW, variables));
    if (yyjson_mut_obj_size(*variables) > MAX_VARIABLES)
        return NB_FAIL(NB_ERROR_LIMIT, "the template has more than %d arguments", MAX_VARIABLES);
    yyjson_mut_obj_iter keys = yyjson_mut_obj_iter_with(*variables);
    for (yyjson_mut_val *key; (key = yyjson_mut_obj_iter_next(&keys));) {
        nb_text name = {yyjson_mut_get_str(key), yyjson_mut_get_len(key)};
        yyjson_mut_val *value = yyjson_mut_obj_iter_get_val(key);
        NB_REQUIRE(yyjson_mut_obj_getn(*variables, name.data, name.length) == value,
                   "the template's arguments have '%.*s' twice", NB_QUOTED(name));
        NB_TRY(check_variable(in->chat, name, value));
    }
    return NB_OK;
}

static nb_status read_settings(const nb_prompt *prompt, nb_chat *chat) {
    const char *effort = prompt->reasoning_effort;
    NB_REQUIRE((unsigned)prompt->thinking <= NB_THINKING_OFF, "thinking has the unknown value %d",
               (int)prompt->thinking);
    NB_REQUIRE(!effort || nb_text_is_word_of(nb_text_of(effort), " minimal low medium high "),
               "reasoning_effort must be minimal, low, medium or high");
    chat->thinking = prompt->thinking;
    chat->reasoning_effort = effort;
    chat->continues = prompt->continue_last;
    chat->source = prompt->tool_count ? chat->tokenizer->tool_template : chat->tokenizer->chat_template;
    return NB_OK;
}

nb_status nb_chat_read(const nb_prompt *prompt, nb_chat *chat) {
    reader in = {.chat = chat, .uses_tools = prompt->tool_count > 0};
    chat->memory->json = yyjson_mut_doc_new(NULL);
    if (!chat->memory->json)
        return NB_FAIL_MEMORY();
    NB_TRY(read_settings(prompt, chat));
    NB_TRY(read_messages(&in, prompt->messages, prompt->message_count));
    const nb_turn *last = &chat->turns[chat->count - 1];
    NB_REQUIRE(!chat->continues || (nb_turn_is(last, "assistant") && !last->call_count),
               "only an assistant's message without tool calls can be continued, and the last is not one");
    if (prompt->tool_count)
        NB_TRY(read_tools(&in, prompt->tools, prompt->tool_count));
    chat->format = in.uses_tools ? nb_call_format_of(chat->tokenizer) : NULL;
    return read_variables(&in, prompt->template_arguments);
}

void nb_chat_memory_free(nb_chat_memory *memory) {
    nb_arena_free(&memory->arena);
    yyjson_mut_doc_free(memory->json);
}
