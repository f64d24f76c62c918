#include "text/chat/template.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/parts.h"
#include "text/reasoning.h"

/* The variables of one run. The document borrows the chat's strings. */
typedef struct filling {
    const nb_chat *chat;
    yyjson_mut_doc *json;
    nb_arena arena;
    bool has_thinking_blocks; /* Mistral's templates take reasoning as a part of the content */
} filling;

/* All these return false when memory runs out. */

static bool add_own_text(filling *job, yyjson_mut_val *object, const char *key, const char *text) {
    return yyjson_mut_obj_add_str(job->json, object, key,
                                  nb_arena_format(&job->arena, NB_AS_TEMPLATE "%s", text));
}

static bool add_copy(filling *job, yyjson_mut_val *object, const char *key, yyjson_mut_val *value) {
    return yyjson_mut_obj_add_val(job->json, object, key, yyjson_mut_val_mut_copy(job->json, value));
}

/* Templates build control tokens from roles, as in '<|' + role + '|>'. Only the usual roles may take
 * part in one: the role "end" must not end a turn. */
static bool add_role(filling *job, yyjson_mut_val *message, const char *role) {
    static const char *const usual[] = {NB_AS_TEMPLATE "system", NB_AS_TEMPLATE "developer",
                                        NB_AS_TEMPLATE "user",   NB_AS_TEMPLATE "assistant",
                                        NB_AS_TEMPLATE "tool",   NB_AS_TEMPLATE "ipython"};
    for (size_t i = 0; i < NB_COUNT(usual); i++)
        if (strcmp(role, usual[i] + 1) == 0)
            role = usual[i];
    return yyjson_mut_obj_add_str(job->json, message, "role", role);
}

static bool add_block(filling *job, yyjson_mut_val *blocks, const char *type, nb_text text) {
    yyjson_mut_val *block = yyjson_mut_arr_add_obj(job->json, blocks);
    return yyjson_mut_obj_add_str(job->json, block, "type", type) &&
           nb_add_text(job->json, block, type, text);
}

/* Each family has its own name for the reasoning, and reads no other. */
static bool add_content(filling *job, yyjson_mut_val *message, const nb_turn *turn) {
    static const char *const names[] = {"reasoning_content", "reasoning", "thinking"};
    if (turn->reasoning.length && job->has_thinking_blocks) {
        yyjson_mut_val *blocks = yyjson_mut_obj_add_arr(job->json, message, "content");
        return add_block(job, blocks, "thinking", turn->reasoning) &&
               add_block(job, blocks, "text", turn->content);
    }
    bool filled = nb_add_text(job->json, message, "content", turn->content);
    for (size_t i = 0; turn->reasoning.length && i < NB_COUNT(names); i++)
        filled &= nb_add_text(job->json, message, names[i], turn->reasoning);
    return filled;
}

static bool add_call(filling *job, yyjson_mut_val *calls, const nb_past_call *call) {
    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(job->json, calls);
    bool filled = nb_add_text(job->json, entry, "id", call->id) &&
                  yyjson_mut_obj_add_str(job->json, entry, "type", "function");
    yyjson_mut_val *function = yyjson_mut_obj_add_obj(job->json, entry, "function");
    return filled && nb_add_text(job->json, function, "name", call->name) &&
           add_copy(job, function, "arguments", call->arguments);
}

static bool add_message(filling *job, yyjson_mut_val *messages, const nb_turn *turn) {
    yyjson_mut_val *message = yyjson_mut_arr_add_obj(job->json, messages);
    bool filled = add_role(job, message, turn->role) && add_content(job, message, turn);
    if (turn->call_id.length)
        filled &= nb_add_text(job->json, message, "tool_call_id", turn->call_id);
    if (turn->name.length)
        filled &= nb_add_text(job->json, message, "name", turn->name);
    yyjson_mut_val *calls =
        turn->call_count ? yyjson_mut_obj_add_arr(job->json, message, "tool_calls") : NULL;
    for (size_t i = 0; i < turn->call_count; i++)
        filled &= add_call(job, calls, &turn->calls[i]);
    return filled;
}

static bool add_tools(filling *job, yyjson_mut_val *variables) {
    yyjson_mut_val *tools = job->chat->tools;
    if (!tools)
        return yyjson_mut_obj_add_null(job->json, variables, "tools");
    bool is_smollm3 = nb_template_mentions(job->chat, "xml_tools");
    return add_copy(job, variables, "tools", tools) &&
           (!is_smollm3 || add_copy(job, variables, "xml_tools", tools));
}

/* DeepSeek and Granite call the switch `thinking`. */
static bool add_thinking(filling *job, yyjson_mut_val *variables) {
    const char *name = nb_template_mentions(job->chat, "enable_thinking") ? "enable_thinking" : "thinking";
    return job->chat->thinking == NB_THINKING_DEFAULT ||
           yyjson_mut_obj_add_bool(job->json, variables, name, job->chat->thinking == NB_THINKING_ON);
}

/* Harmony has no switch, and no effort below "low". */
static bool add_effort(filling *job, yyjson_mut_val *variables) {
    const char *effort = job->chat->reasoning_effort;
    bool wants_least = effort ? strcmp(effort, "minimal") == 0
                              : job->chat->thinking == NB_THINKING_OFF &&
                                    !yyjson_mut_obj_get(job->chat->variables, "reasoning_effort");
    if (wants_least && nb_reply_format_of(job->chat->tokenizer) == NB_REPLY_HARMONY)
        effort = "low";
    return !effort || yyjson_mut_obj_add_str(job->json, variables, "reasoning_effort", effort);
}

static bool add_callers_variables(filling *job, yyjson_mut_val *variables) {
    bool filled = true;
    yyjson_mut_obj_iter keys = yyjson_mut_obj_iter_with(job->chat->variables);
    for (yyjson_mut_val *key; (key = yyjson_mut_obj_iter_next(&keys));)
        filled &= yyjson_mut_obj_add(variables, yyjson_mut_val_mut_copy(job->json, key),
                                     yyjson_mut_val_mut_copy(job->json, yyjson_mut_obj_iter_get_val(key)));
    return filled;
}

/* Of two variables of one name, the template sees the first. */
static bool add_variables(filling *job, yyjson_mut_val *variables) {
    const nb_chat *chat = job->chat;
    yyjson_mut_val *messages = yyjson_mut_obj_add_arr(job->json, variables, "messages");
    bool filled = true;
    for (size_t i = 0; i < chat->count; i++)
        filled &= add_message(job, messages, &chat->turns[i]);
    for (size_t i = 0; i < chat->tokenizer->template_token_count; i++) {
        nb_template_token token = chat->tokenizer->template_tokens[i];
        filled &= add_own_text(job, variables, token.variable, token.text.data);
    }
    return filled &&
           yyjson_mut_obj_add_bool(job->json, variables, "add_generation_prompt", !chat->continues) &&
           add_tools(job, variables) && add_thinking(job, variables) && add_effort(job, variables) &&
           add_callers_variables(job, variables) &&
           yyjson_mut_obj_add_null(job->json, variables, "documents");
}

nb_status nb_run_template(const nb_chat *chat, nb_marked_text *marked) {
    filling job = {.chat = chat,
                   .json = yyjson_mut_doc_new(NULL),
                   .has_thinking_blocks = nb_template_mentions(chat, "block['thinking']")};
    /* Templates take for granted that each parameter has a description, or that a default is a string. */
    nb_jinja_input input = {yyjson_mut_obj(job.json), chat->spare_bytes,
                            .adds_anything = chat->tools != NULL};
    nb_marked_text_cut(marked, 0);
    nb_status status = add_variables(&job, input.variables) ? nb_jinja_render(chat->source, input, marked)
                                                            : NB_FAIL_MEMORY();
    yyjson_mut_doc_free(job.json);
    nb_arena_free(&job.arena);
    if (status != NB_OK)
        nb_prefix_error("the chat template failed");
    return status;
}
