#include "text/chat/tools.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/chat/hidden_schemas.h"
#include "text/chat/preambles.h"
#include "text/chat/results.h"
#include "text/unicode.h"

/* Templates for what follows the system message's own text. */

/* Small models copy the last tag that they saw, so the generic format has no tag for results. */
static const char generic_tools[] =
    "You have access to the following tools:\n"
    "<tools>{{ value | tojson }}</tools>\n\n"
    "To make one or more function/tool calls, the output MUST strictly adhere to the following format:\n"
    "<tool_call>[{\"name\": \"tool_name\", \"arguments\": {\"argument\": \"value\"}}]</tool_call>\n"
    "If no function call is needed, answer in plain text.";

static const char phi_tools[] = "<|tool|>{{ value | map(attribute='function') | list | tojson }}<|/tool|>";

/* A turn's content, as it is built. */
typedef struct writer {
    nb_chat *chat;
    nb_buffer content;
} writer;

static nb_status put(writer *out, const char *mark, nb_text text) {
    NB_TRY(nb_buffer_append(&out->content, mark, strlen(mark)));
    return nb_buffer_append(&out->content, text.data, text.length);
}

static nb_status put_own(writer *out, const char *text) {
    return put(out, NB_AS_TEMPLATE, nb_text_of(text));
}

/* Starts with a turn's content, and with `gap` if there is any. */
static nb_status put_content(writer *out, const nb_turn *turn, const char *gap) {
    NB_TRY(put(out, "", turn->content));
    return put_own(out, turn->content.length ? gap : "");
}

/* Runs a small template on `value`, so that JSON is spelled as in the models' own. */
static nb_status put_rendered(writer *out, const char *source, yyjson_mut_val *value) {
    yyjson_mut_doc *json = out->chat->memory->json;
    nb_jinja_input input = {.variables = yyjson_mut_obj(json)};
    if (!yyjson_mut_obj_add_val(json, input.variables, "value", value))
        return NB_FAIL_MEMORY();
    nb_marked_text text = {0};
    nb_status status = nb_jinja_render(nb_text_of(source), input, &text);
    const char *marks = text.is_literal.data;
    for (size_t start = 0, end = 0; status == NB_OK && start < text.text.length; start = end) {
        while (end < text.text.length && marks[end] == marks[start])
            end++;
        status = put(out, marks[start] ? NB_AS_DATA : NB_AS_TEMPLATE,
                     nb_text_part(nb_buffer_text(&text.text), start, end));
    }
    nb_marked_text_free(&text);
    return status;
}

static nb_status finish(writer *out, nb_turn *turn) {
    nb_text content = nb_buffer_text(&out->content);
    out->content.length = 0;
    return nb_chat_join(out->chat, &content, 1, &turn->content);
}

/* ---- Calls ---- */

static nb_status put_pattern(writer *out, const char *pattern, const nb_past_call *call) {
    for (;; pattern++) {
        size_t length = strcspn(pattern, NB_CALL_NAME NB_CALL_ID);
        NB_TRY(put(out, NB_AS_TEMPLATE, (nb_text){pattern, length}));
        pattern += length;
        if (!*pattern)
            return NB_OK;
        NB_TRY(put(out, NB_AS_DATA, *pattern == NB_CALL_NAME[0] ? call->name : call->id));
    }
}

/* SmolLM3's template knows no field for reasoning either, and keeps a block that the content has. */
static nb_status put_reasoning(writer *out, const nb_turn *turn) {
    bool keeps_block =
        out->chat->format->kind == NB_CALLS_HERMES && nb_template_mentions(out->chat, "</think>");
    if (!keeps_block || !turn->reasoning.length)
        return NB_OK;
    NB_TRY(put_own(out, "<think>\n"));
    NB_TRY(put(out, NB_AS_DATA, nb_trim_end(turn->reasoning)));
    return put_own(out, "\n</think>\n");
}

static nb_status write_calls(writer *out, nb_turn *turn) {
    const nb_call_format *format = out->chat->format;
    /* R1's template would drop all that stands before this tag, as past reasoning. */
    bool hides_tag = format->kind == NB_CALLS_GENERIC && nb_template_mentions(out->chat, "</think>");
    const char *arguments =
        hides_tag ? "{{ value | tojson | replace('</think>', '<\\\\/think>') }}" : "{{ value | tojson }}";
    NB_TRY(put_reasoning(out, turn));
    NB_TRY(put_content(out, turn, format->gap));
    for (size_t i = 0; i < turn->call_count; i++) {
        NB_TRY(put_own(out, i ? format->separator : format->open));
        NB_TRY(put_pattern(out, format->head, &turn->calls[i]));
        NB_TRY(put_rendered(out, arguments, turn->calls[i].arguments));
        NB_TRY(put_pattern(out, format->tail, &turn->calls[i]));
    }
    NB_TRY(put_own(out, format->close));
    turn->call_count = 0;
    return finish(out, turn);
}

static bool needs_written_calls(const nb_chat *chat) {
    switch (chat->format->kind) {
    case NB_CALLS_GENERIC: return true;
    case NB_CALLS_QWEN_XML:
    case NB_CALLS_GEMMA4:
    case NB_CALLS_HARMONY: return false; /* content cannot hold these */
    default: return !nb_template_mentions(chat, "tool_calls");
    }
}

/* ---- Results and descriptions ---- */

static nb_status put_result(writer *out, const nb_turn *result) {
    NB_TRY(put_own(out, result->name.length ? "Result of " : "Result"));
    NB_TRY(put(out, NB_AS_DATA, result->name));
    NB_TRY(put_own(out, ": "));
    NB_TRY(put(out, "", result->content));
    return put_own(out, "\n");
}

/* The results that follow each other become one message of the user. Without its last sentence, SmolLM2
 * makes the same call again. */
static nb_status write_results(writer *out) {
    nb_chat *chat = out->chat;
    size_t count = 0;
    for (const nb_turn *next = chat->turns, *end = next + chat->count; next < end;) {
        if (!nb_turn_is_result(next)) {
            chat->turns[count++] = *next++;
            continue;
        }
        nb_turn turn = {.role = "user", .origin = next->origin};
        while (next < end && nb_turn_is_result(next))
            NB_TRY(put_result(out, next++));
        NB_TRY(put_own(
            out, "\nIf that is all you need, tell me the answer in a sentence. If not, call the next tool."));
        NB_TRY(finish(out, &turn));
        chat->turns[count++] = turn;
    }
    chat->count = count;
    return NB_OK;
}

static nb_status start_with_instruction(nb_chat *chat, const char *usual) {
    if (nb_turn_is_instruction(&chat->turns[0]))
        return NB_OK;
    nb_turn *turns = nb_arena_array(&chat->memory->arena, chat->count + 1, sizeof *turns);
    if (!turns)
        return NB_ERROR_MEMORY;
    turns[0] = (nb_turn){.role = "system", .content = nb_text_of(usual)};
    memcpy(turns + 1, chat->turns, chat->count++ * sizeof *turns);
    chat->turns = turns;
    return NB_OK;
}

static nb_status describe_tools(writer *out) {
    nb_chat *chat = out->chat;
    bool is_phi = chat->format->kind == NB_CALLS_PHI;
    NB_TRY(start_with_instruction(chat, is_phi ? NB_AS_TEMPLATE "You are a helpful assistant with some tools."
                                               : ""));
    NB_TRY(put_content(out, &chat->turns[0], is_phi ? "" : "\n\n"));
    NB_TRY(put_rendered(out, is_phi ? phi_tools : generic_tools, chat->tools));
    chat->tools = NULL;
    return finish(out, &chat->turns[0]);
}

/* ---- Faults of published templates ---- */

static const struct mend {
    const char *fault, *remedy;
} mends[] = {
    /* Mistral's do not count calls as the assistant's turn, and so refuse a user after a result. */
    {"raise_exception(\"After the optional system", "'' and (\"After the optional system"},
    {"raise_exception('After the optional system", "'' and ('After the optional system"},
    /* Gemma 4's first leaves out a parameter that has a keyword's name, such as "description". */
    {"if key not in standard_keys", "if value is mapping or key not in standard_keys"},
    /* Hermes's recurses without end on a type that it does not know, such as "null". */
    {"elif json_spec.type is iterable", "elif json_spec.type is iterable and json_spec.type is not string"},
};

static nb_status mend_template(nb_chat *chat) {
    for (size_t i = 0; i < NB_COUNT(mends); i++) {
        nb_text source = chat->source;
        const char *fault = strstr(source.data, mends[i].fault);
        if (!fault)
            continue;
        size_t start = (size_t)(fault - source.data), end = start + strlen(mends[i].fault);
        const nb_text pieces[] = {nb_text_part(source, 0, start), nb_text_of(mends[i].remedy),
                                  nb_text_part(source, end, source.length)};
        NB_TRY(nb_chat_join(chat, pieces, NB_COUNT(pieces), &chat->source));
    }
    return NB_OK;
}

static nb_status fit(writer *out) {
    nb_chat *chat = out->chat;
    nb_call_kind kind = chat->format->kind;
    bool is_mistral =
        kind == NB_CALLS_MISTRAL || kind == NB_CALLS_MISTRAL_IDS || kind == NB_CALLS_MISTRAL_LIST;
    NB_TRY(mend_template(chat));
    if (kind != NB_CALLS_GENERIC)
        NB_TRY(nb_show_hidden_schemas(chat));
    NB_TRY(nb_pair_results(chat, is_mistral));
    if (!chat->format->separator)
        NB_TRY(nb_separate_calls(chat));
    bool writes_calls = needs_written_calls(chat);
    for (size_t i = 0; writes_calls && i < chat->count; i++)
        if (chat->turns[i].call_count)
            NB_TRY(write_calls(out, &chat->turns[i]));
    nb_detach_usual_preambles(chat);
    if (kind == NB_CALLS_GENERIC)
        NB_TRY(write_results(out));
    return chat->tools && (kind == NB_CALLS_GENERIC || kind == NB_CALLS_PHI) ? describe_tools(out) : NB_OK;
}

nb_status nb_fit_tools(nb_chat *chat) {
    writer out = {.chat = chat};
    nb_status status = fit(&out);
    nb_buffer_free(&out.content);
    return status;
}
