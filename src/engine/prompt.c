#include "engine/prompt.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/session/session.h"
#include "text/unicode.h"

bool nb_is_blank(nb_text text) {
    text = nb_without_bom(text);
    for (size_t at = 0; text.data && at < text.length;) {
        uint32_t code;
        size_t bytes = nb_utf8_read(text, at, &code);
        if (!bytes || !nb_is_white_space(code))
            return false;
        at += bytes;
    }
    return true;
}

static size_t length_of_last_message(const nb_marked_text *chat) {
    size_t start = chat->text.length;
    while (start > 0 && chat->is_literal.data[start - 1] == NB_MARK_MESSAGE)
        start--;
    return chat->text.length - start;
}

static nb_status write_chat(nb_prompt chat, nb_prompt_text *text) {
    nb_buffer copy = {0};
    NB_TRY(nb_buffer_append(&copy, chat.messages, nb_size_mul(chat.message_count, sizeof *chat.messages)));
    nb_message *messages = (nb_message *)(void *)copy.data;
    for (size_t i = 0; i < chat.message_count; i++)
        messages[i].content = nb_without_bom(messages[i].content);
    chat.messages = messages;
    nb_status status = nb_render_chat(text->tokenizer, &chat, &text->marked);
    nb_buffer_free(&copy);
    text->continued = chat.continue_last ? length_of_last_message(&text->marked) : 0;
    return status;
}

nb_status nb_prompt_write(const nb_prompt *prompt, nb_prompt_text *text) {
    nb_prompt given;
    NB_TRY(nb_read_sized(&given, sizeof given, prompt, "prompt"));
    NB_REQUIRE(!!given.messages + !!given.text.data + !!given.ids == 1,
               "a prompt has exactly one of messages, text and ids");
    NB_REQUIRE(given.messages || given.thinking == NB_THINKING_DEFAULT,
               "thinking is set through the chat template, so it needs a prompt of messages");
    NB_REQUIRE(given.messages || !(given.tool_count || given.reasoning_effort ||
                                   given.template_arguments.length || given.continue_last),
               "tools, reasoning_effort, template_arguments and continue_last need a prompt of messages");
    text->form = given.messages ? NB_PROMPT_CHAT : given.ids ? NB_PROMPT_IDS : NB_PROMPT_RAW;
    if (given.messages)
        return write_chat(given, text);
    if (given.ids)
        return nb_buffer_append(&text->ids, given.ids, nb_size_mul(given.id_count, sizeof *given.ids));
    return nb_marked_text_append(&text->marked, nb_without_bom(given.text), NB_MARK_NONE);
}

/* A template's own words, or a system message, would make a prompt of nothing, and the model would answer it.
 */
static bool is_empty_chat(const nb_prompt *prompt) {
    bool is_empty = prompt->messages != NULL; /* so far, going back from the end */
    bool has_blank_question = false;
    for (size_t i = is_empty ? prompt->message_count : 0; i--;) {
        nb_message message = prompt->messages[i];
        bool is_user = strcmp(message.role, "user") == 0;
        if (has_blank_question && strcmp(message.role, "assistant") == 0)
            break;
        bool is_from_tools = message.tool_call_count || strcmp(message.role, "tool") == 0;
        if (is_from_tools || (is_user && !nb_is_blank(message.content)))
            return false;
        has_blank_question |= is_user;
        is_empty &= nb_is_blank(message.content);
    }
    return is_empty || has_blank_question;
}

nb_status nb_prompt_render(const nb_session *session, const nb_prompt *prompt, nb_prompt_text *text) {
    NB_TRY(nb_model_get_tokenizer(nb_session_model(session), &text->tokenizer));
    text->context = nb_session_settings(session)->context;
    NB_TRY(nb_prompt_write(prompt, text));
    NB_REQUIRE(!is_empty_chat(prompt), "the prompt is empty");
    return NB_OK;
}

nb_status nb_prompt_encode(nb_prompt_text *text) {
    if (text->form == NB_PROMPT_IDS)
        return NB_OK;
    text->ids.length = 0;
    return nb_encode_within(text->tokenizer, &text->marked, true, text->context, &text->ids);
}

void nb_prompt_text_free(nb_prompt_text *text) {
    nb_marked_text_free(&text->marked);
    nb_buffer_free(&text->ids);
}

nb_status nb_check_fit(const nb_session *session, size_t prompt_tokens, size_t choice_tokens) {
    uint32_t context = nb_session_settings(session)->context;
    NB_REQUIRE(prompt_tokens > 0, "the prompt is empty");
    if (prompt_tokens > context)
        return NB_FAIL(NB_ERROR_CONTEXT, "the prompt has %zu tokens, but the context is %u", prompt_tokens,
                       context);
    if (prompt_tokens + choice_tokens > context)
        return NB_FAIL(NB_ERROR_CONTEXT,
                       "the prompt and the longest choice need %zu tokens, but the context is %u",
                       prompt_tokens + choice_tokens, context);
    return NB_OK;
}
