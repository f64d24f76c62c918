/* Gives a chat template the variables that transformers does. */
#include "base/error.h"
#include "base/numbers.h"
#include "text/jinja/jinja.h"
#include "text/parts.h"
#include "text/reasoning.h"
#include "text/unicode.h"

enum { MAX_CHAT_MIB = 32, MAX_MESSAGES = 100000 };

/* Templates build control tokens from roles, as in '<|' + role + '|>'. Only the usual roles may take
 * part in one: the role "end" must not end a turn. */
static bool is_users_text(const char *key, nb_text text) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", "ipython"};
    if (strcmp(key, "role") != 0)
        return strcmp(key, "content") == 0;
    for (size_t i = 0; i < NB_COUNT(roles); i++)
        if (nb_text_is(text, roles[i]))
            return false;
    return true;
}

static nb_status check_messages(const nb_message *messages, size_t count) {
    NB_REQUIRE(messages && count, "there are no messages");
    if (count > MAX_MESSAGES)
        return NB_FAIL(NB_ERROR_LIMIT, "there are more than %d messages", MAX_MESSAGES);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        nb_text content = messages[i].content;
        NB_REQUIRE(messages[i].role && (content.data || !content.length),
                   "message %zu has no role or no content", i);
        bytes = nb_size_add(bytes + strlen(messages[i].role), content.length);
        if (bytes > MAX_CHAT_MIB << 20)
            return NB_FAIL(NB_ERROR_LIMIT, "the messages have more than %d MiB", MAX_CHAT_MIB);
        if (nb_utf8_check(nb_text_of(messages[i].role)) != NB_OK || nb_utf8_check(content) != NB_OK) {
            nb_prefix_error("message %zu", i);
            return NB_ERROR_ARGUMENT;
        }
    }
    return NB_OK;
}

static nb_status fill_variables(const nb_tokenizer *tokenizer, const nb_message *messages, size_t count,
                                json_t *variables) {
    json_t *list = json_object_get(variables, "messages");
    for (size_t i = 0; i < count; i++) {
        nb_text content = messages[i].content;
        json_t *message = json_pack("{s:s, s:s%}", "role", messages[i].role, "content",
                                    content.data ? content.data : "", content.length);
        if (json_array_append_new(list, message) != 0)
            return NB_FAIL_MEMORY();
    }
    const struct {
        const char *name;
        int32_t id;
    } tokens[] = {{"bos_token", tokenizer->bos},
                  {"eos_token", tokenizer->eos},
                  {"unk_token", tokenizer->unknown},
                  {"pad_token", tokenizer->padding}};
    for (size_t i = 0; i < NB_COUNT(tokens); i++) {
        if (tokens[i].id < 0)
            continue;
        nb_text text = nb_vocabulary_text(&tokenizer->vocabulary, tokens[i].id);
        if (nb_utf8_check(text) == NB_OK &&
            json_object_set_new(variables, tokens[i].name, json_stringn(text.data, text.length)) != 0)
            return NB_FAIL_MEMORY();
    }
    return NB_OK;
}

/* Harmony has no switch, only levels of effort. */
static nb_status set_thinking(const nb_tokenizer *tokenizer, nb_thinking thinking, json_t *variables) {
    if (thinking == NB_THINKING_DEFAULT)
        return NB_OK;
    bool on = thinking == NB_THINKING_ON;
    int failed = json_object_set_new(variables, "enable_thinking", json_boolean(on));
    if (!on && nb_reply_format_of(tokenizer) == NB_REPLY_HARMONY)
        failed |= json_object_set_new(variables, "reasoning_effort", json_string("low"));
    return failed ? NB_FAIL_MEMORY() : NB_OK;
}

nb_status nb_render_chat(const nb_tokenizer *tokenizer, const nb_message *messages, size_t count,
                         nb_thinking thinking, nb_marked_text *marked) {
    NB_REQUIRE((unsigned)thinking <= NB_THINKING_OFF, "thinking has the unknown value %d", (int)thinking);
    NB_TRY(check_messages(messages, count));
    if (!tokenizer->chat_template.length)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "the model has no chat template; give the prompt as raw text (--raw)");
    json_t *variables =
        json_pack("{s:[], s:b, s:n, s:n}", "messages", "add_generation_prompt", true, "tools", "documents");
    nb_status status = variables ? fill_variables(tokenizer, messages, count, variables) : NB_FAIL_MEMORY();
    if (status == NB_OK)
        status = set_thinking(tokenizer, thinking, variables);
    if (status == NB_OK)
        status = nb_jinja_render(tokenizer->chat_template, variables, is_users_text, marked);
    if (status != NB_OK)
        nb_prefix_error("the chat template failed");
    json_decref(variables);
    /* Some templates open the reasoning whatever they are told. */
    return status == NB_OK && thinking == NB_THINKING_OFF ? nb_close_reasoning(tokenizer, marked) : status;
}
