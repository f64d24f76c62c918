#include "text/template.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/jinja/jinja.h"
#include "text/parts.h"
#include "text/reasoning.h"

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

/* These return false when memory runs out. The document borrows its strings. */

static bool add_messages(yyjson_mut_doc *json, yyjson_mut_val *variables, nb_chat chat) {
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(json, variables, "messages");
    for (size_t i = 0; i < chat.count; i++) {
        nb_text content = chat.messages[i].content;
        yyjson_mut_val *message = yyjson_mut_arr_add_obj(json, list);
        if (!yyjson_mut_obj_add_str(json, message, "role", chat.messages[i].role) ||
            !yyjson_mut_obj_add_strn(json, message, "content", content.data ? content.data : "",
                                     content.length))
            return false;
    }
    return true;
}

static bool add_tokens(yyjson_mut_doc *json, yyjson_mut_val *variables, const nb_tokenizer *tokenizer) {
    for (size_t i = 0; i < tokenizer->template_token_count; i++) {
        nb_template_token token = tokenizer->template_tokens[i];
        if (!yyjson_mut_obj_add_strn(json, variables, token.variable, token.text.data, token.text.length))
            return false;
    }
    return true;
}

/* DeepSeek and Granite call the switch `thinking`. Harmony has none, only levels of effort. */
static bool add_thinking(yyjson_mut_doc *json, yyjson_mut_val *variables, const nb_tokenizer *tokenizer,
                         nb_thinking thinking) {
    if (thinking == NB_THINKING_DEFAULT)
        return true;
    bool on = thinking == NB_THINKING_ON;
    const char *name =
        strstr(tokenizer->chat_template.data, "enable_thinking") ? "enable_thinking" : "thinking";
    bool lowers_effort = !on && nb_reply_format_of(tokenizer) == NB_REPLY_HARMONY;
    return yyjson_mut_obj_add_bool(json, variables, name, on) &&
           (!lowers_effort || yyjson_mut_obj_add_str(json, variables, "reasoning_effort", "low"));
}

nb_status nb_run_template(const nb_tokenizer *tokenizer, nb_chat chat, nb_marked_text *marked) {
    yyjson_mut_doc *json = yyjson_mut_doc_new(NULL);
    yyjson_mut_val *variables = yyjson_mut_obj(json);
    bool filled = add_messages(json, variables, chat) &&
                  yyjson_mut_obj_add_true(json, variables, "add_generation_prompt") &&
                  yyjson_mut_obj_add_null(json, variables, "tools") &&
                  yyjson_mut_obj_add_null(json, variables, "documents") &&
                  add_thinking(json, variables, tokenizer, chat.thinking) &&
                  add_tokens(json, variables, tokenizer);
    nb_marked_text_cut(marked, 0);
    nb_jinja_input input = {variables, is_users_text, chat.spare_bytes};
    nb_status status = filled ? nb_jinja_render(tokenizer->chat_template, input, marked) : NB_FAIL_MEMORY();
    yyjson_mut_doc_free(json);
    if (status != NB_OK)
        nb_prefix_error("the chat template failed");
    return status;
}
