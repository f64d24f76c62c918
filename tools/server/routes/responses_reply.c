/* Each part of the answer is an item of the response. A stream gives the response with no items, then each
 * item as it is added, grows and is done, and then the whole response. */
#include "logprobs.h"
#include "responses.h"

typedef enum item_kind { MESSAGE, REASONING, SUMMARY, FUNCTION_CALL, CUSTOM_CALL } item_kind;

/* A message and reasoning have their text in a list of one piece. A call has it in a field. */
static const struct item_words {
    const char *type, *id_prefix;
    const char *text_field;
    const char *piece_type, *piece_list, *piece_index;
    const char *piece_added, *delta, *text_done, *piece_done; /* events */
} words[] = {
    [MESSAGE] = {"message", "msg", "text", "output_text", "content", "content_index",
                 "response.content_part.added", "response.output_text.delta", "response.output_text.done",
                 "response.content_part.done"},
    [REASONING] = {"reasoning", "rs", "text", "reasoning_text", "content", "content_index",
                   "response.content_part.added", "response.reasoning_text.delta",
                   "response.reasoning_text.done", "response.content_part.done"},
    [SUMMARY] = {"reasoning", "rs", "text", "summary_text", "summary", "summary_index",
                 "response.reasoning_summary_part.added", "response.reasoning_summary_text.delta",
                 "response.reasoning_summary_text.done", "response.reasoning_summary_part.done"},
    [FUNCTION_CALL] = {"function_call", "fc", "arguments", .delta = "response.function_call_arguments.delta",
                       .text_done = "response.function_call_arguments.done"},
    [CUSTOM_CALL] = {"custom_tool_call", "ctc", "input", .delta = "response.custom_tool_call_input.delta",
                     .text_done = "response.custom_tool_call_input.done"},
};

/* A part of the answer, as an item. */
typedef struct item {
    exchange *request;
    const generation *run;
    size_t index;
    const answer_part *part;
    const listed_tool *tool; /* of a call */
    item_kind kind;
} item;

static item item_at(exchange *request, const generation *run, size_t index) {
    const response *reply = run->user;
    item at = {request, run, index, &run->answers->parts[index], .kind = MESSAGE};
    if (at.part->kind == REASONING_PART)
        at.kind = reply->summarizes ? SUMMARY : REASONING;
    if (at.part->kind == CALL_PART) {
        at.tool = find_tool(&reply->box, at.part->name);
        at.kind = at.tool && at.tool->is_custom ? CUSTOM_CALL : FUNCTION_CALL;
    }
    return at;
}

/* ---- Items ---- */

static void add_item_id(const item *at, yyjson_mut_val *object, const char *key) {
    char id[64];
    snprintf(id, sizeof id, "%s_%s_%zu", words[at->kind].id_prefix, at->run->id, at->index);
    yyjson_mut_obj_add_strcpy(at->request->reply, object, key, id);
}

/* A custom call that was cut short has no input. */
static void add_item_text(const item *at, yyjson_mut_val *object, const char *key) {
    yyjson_mut_doc *json = at->request->reply;
    if (at->kind != CUSTOM_CALL) {
        add_text(json, object, key, text_so_far(&at->part->text));
        return;
    }
    yyjson_doc *arguments = read_arguments(at->request, at->part);
    nb_text input = nb_json_string(nb_json_get(yyjson_doc_get_root(arguments), CUSTOM_INPUT));
    yyjson_mut_obj_add_strncpy(json, object, key, input.data, input.length);
    yyjson_doc_free(arguments);
}

/* Calls may divide the text, and then the first message has all the log-probabilities. */
static void add_logprobs(const item *at, yyjson_mut_val *object, const event *from) {
    bool is_first = true;
    for (size_t i = 0; from && i < at->index; i++)
        is_first &= at->run->answers->parts[i].kind != TEXT_PART;
    yyjson_mut_val *logprobs = chat_logprobs(at->request, is_first ? from : NULL);
    yyjson_mut_obj_add_val(at->request->reply, object, "logprobs",
                           yyjson_mut_obj_remove_key(logprobs, "content"));
}

static void describe_piece(const item *at, yyjson_mut_val *piece) {
    yyjson_mut_doc *json = at->request->reply;
    yyjson_mut_obj_add_str(json, piece, "type", words[at->kind].piece_type);
    add_item_text(at, piece, "text");
    if (at->kind == MESSAGE) {
        yyjson_mut_obj_add_arr(json, piece, "annotations");
        add_logprobs(at, piece, at->part->text.length ? at->run->answers->scored : NULL);
    }
}

static void describe_call(const item *at, yyjson_mut_val *object) {
    yyjson_mut_doc *json = at->request->reply;
    add_text(json, object, "call_id", at->part->call_id);
    add_text(json, object, "name", at->tool ? at->tool->own_name : at->part->name);
    if (at->tool && at->tool->namespace_name.length)
        add_text(json, object, "namespace", at->tool->namespace_name);
    add_item_text(at, object, words[at->kind].text_field);
}

static void describe_item(const item *at, bool is_done, yyjson_mut_val *object) {
    yyjson_mut_doc *json = at->request->reply;
    const answer *of = at->run->answers;
    bool is_cut = was_cut(of) && at->part == last_part(of);
    add_item_id(at, object, "id");
    yyjson_mut_obj_add_str(json, object, "type", words[at->kind].type);
    yyjson_mut_obj_add_str(json, object, "status",
                           !is_done ? "in_progress"
                           : is_cut ? "incomplete"
                                    : "completed");
    if (at->part->kind == CALL_PART) {
        describe_call(at, object);
        return;
    }
    if (at->kind == MESSAGE)
        yyjson_mut_obj_add_str(json, object, "role", "assistant");
    if (at->kind == REASONING)
        yyjson_mut_obj_add_arr(json, object, "summary");
    yyjson_mut_val *pieces = yyjson_mut_obj_add_arr(json, object, words[at->kind].piece_list);
    if (is_done)
        describe_piece(at, yyjson_mut_arr_add_obj(json, pieces));
    if (is_done && at->kind != MESSAGE && ((const response *)at->run->user)->wraps)
        add_text(json, object, "encrypted_content",
                 wrap_reasoning(at->request, text_so_far(&at->part->text)));
}

/* ---- The response ---- */

/* `otherwise` is JSON. */
static void repeat_field(exchange *request, yyjson_mut_val *object, const char *name, const char *otherwise) {
    yyjson_val *given = field_of(request, name);
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_obj_add_val(json, object, name,
                           given ? yyjson_val_mut_copy(json, given) : yyjson_mut_raw(json, otherwise));
}

/* The list of tools lacks those that the model was not given. */
static void repeat_request(exchange *request, const generation *run, yyjson_mut_val *object) {
    static const char *const fields[][2] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"reasoning", "null"},
        {"tool_choice", "\"auto\""},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"parallel_tool_calls", "true"},
    };
    yyjson_mut_doc *json = request->reply;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        repeat_field(request, object, fields[i][0], fields[i][1]);
    yyjson_mut_val *tools = yyjson_mut_obj_add_arr(json, object, "tools");
    yyjson_arr_iter each = yyjson_arr_iter_with(field_of(request, "tools"));
    for (yyjson_val *tool; (tool = yyjson_arr_iter_next(&each));)
        if (is_clients_tool(nb_json_get(tool, "type")))
            yyjson_mut_arr_append(tools, yyjson_val_mut_copy(json, tool));
    yyjson_mut_obj_add_float(json, object, "temperature", run->options.temperature);
    yyjson_mut_obj_add_float(json, object, "top_p", run->options.top_p);
    yyjson_mut_obj_add_false(json, object, "store");
    yyjson_mut_obj_add_null(json, object, "previous_response_id");
    yyjson_mut_obj_add_str(json, object, "truncation", "disabled");
}

static yyjson_mut_val *usage_of(yyjson_mut_doc *json, const token_counts *counts) {
    yyjson_mut_val *usage = yyjson_mut_obj(json);
    yyjson_mut_obj_add_uint(json, usage, "input_tokens", counts->prompt);
    yyjson_mut_val *input = yyjson_mut_obj_add_obj(json, usage, "input_tokens_details");
    yyjson_mut_obj_add_uint(json, input, "cached_tokens", counts->cached);
    yyjson_mut_obj_add_uint(json, input, "cache_write_tokens", 0);
    yyjson_mut_obj_add_uint(json, usage, "output_tokens", counts->generated);
    yyjson_mut_val *output = yyjson_mut_obj_add_obj(json, usage, "output_tokens_details");
    yyjson_mut_obj_add_uint(json, output, "reasoning_tokens", counts->reasoning);
    yyjson_mut_obj_add_uint(json, usage, "total_tokens", counts->prompt + counts->generated);
    return usage;
}

static yyjson_mut_val *error_of(yyjson_mut_doc *json, const refusal *cause) {
    if (!cause)
        return yyjson_mut_null(json);
    yyjson_mut_val *error = yyjson_mut_obj(json);
    bool is_servers = cause->status >= MHD_HTTP_INTERNAL_SERVER_ERROR;
    yyjson_mut_obj_add_str(json, error, "code", is_servers ? "server_error" : "invalid_prompt");
    yyjson_mut_obj_add_str(json, error, "message", cause->message);
    return error;
}

/* It has its items and its usage once it is over, unless it has failed with `cause`. */
static void describe_response(exchange *request, const generation *run, const refusal *cause,
                              yyjson_mut_val *object) {
    yyjson_mut_doc *json = request->reply;
    const answer *of = run->answers;
    bool is_over = of->finish && !cause, is_cut = is_over && was_cut(of);
    const char *status = cause ? "failed" : !is_over ? "in_progress" : is_cut ? "incomplete" : "completed";
    char id[64];
    snprintf(id, sizeof id, "resp_%s", run->id);
    yyjson_mut_obj_add_strcpy(json, object, "id", id);
    yyjson_mut_obj_add_str(json, object, "object", "response");
    yyjson_mut_obj_add_sint(json, object, "created_at", run->created);
    yyjson_mut_obj_add_str(json, object, "model", request->model_name);
    yyjson_mut_obj_add_str(json, object, "status", status);
    yyjson_mut_obj_add_val(json, object, "error", error_of(json, cause));
    yyjson_mut_obj_add_val(json, object, "incomplete_details",
                           yyjson_mut_raw(json, is_cut ? "{\"reason\":\"max_output_tokens\"}" : "null"));
    yyjson_mut_val *output = yyjson_mut_obj_add_arr(json, object, "output");
    for (size_t i = 0; is_over && i < of->part_count; i++) {
        item at = item_at(request, run, i);
        describe_item(&at, true, yyjson_mut_arr_add_obj(json, output));
    }
    yyjson_mut_obj_add_val(json, object, "usage",
                           is_over ? usage_of(json, &run->usage) : yyjson_mut_null(json));
    repeat_request(request, run, object);
}

static void write_whole(exchange *request, generation *run) {
    describe_response(request, run, NULL, begin_reply(request));
}

/* ---- Streams ---- */

static yyjson_mut_val *begin_event(exchange *request, const generation *run, const char *type) {
    response *reply = run->user;
    yyjson_mut_val *root = begin_typed_event(request, type);
    yyjson_mut_obj_add_uint(request->reply, root, "sequence_number", reply->events_sent++);
    return root;
}

static void send_response(exchange *request, const generation *run, const char *type, const refusal *cause) {
    yyjson_mut_val *root = begin_event(request, run, type);
    describe_response(request, run, cause, yyjson_mut_obj_add_obj(request->reply, root, "response"));
    send_typed_event(request);
}

static void send_created_once(exchange *request, const generation *run) {
    if (!((const response *)run->user)->events_sent)
        send_response(request, run, "response.created", NULL);
}

/* Also the keep-alive, as Codex gives up on a stream that has only comments. */
static void send_progress(exchange *request, generation *run) {
    send_created_once(request, run);
    send_response(request, run, "response.in_progress", NULL);
}

static void send_item(const item *at, bool is_done) {
    exchange *request = at->request;
    yyjson_mut_val *root =
        begin_event(request, at->run, is_done ? "response.output_item.done" : "response.output_item.added");
    yyjson_mut_obj_add_uint(request->reply, root, "output_index", at->index);
    describe_item(at, is_done, yyjson_mut_obj_add_obj(request->reply, root, "item"));
    send_typed_event(request);
}

static yyjson_mut_val *begin_item_event(const item *at, const char *type) {
    yyjson_mut_val *root = begin_event(at->request, at->run, type);
    add_item_id(at, root, "item_id");
    yyjson_mut_obj_add_uint(at->request->reply, root, "output_index", at->index);
    if (words[at->kind].piece_index)
        yyjson_mut_obj_add_uint(at->request->reply, root, words[at->kind].piece_index, 0);
    return root;
}

/* `type` is NULL for an item that has no pieces. */
static void send_piece(const item *at, const char *type) {
    if (!type)
        return;
    yyjson_mut_val *root = begin_item_event(at, type);
    describe_piece(at, yyjson_mut_obj_add_obj(at->request->reply, root, "part"));
    send_typed_event(at->request);
}

static void send_added(exchange *request, generation *run, const answer *of) {
    item at = item_at(request, run, of->part_count - 1);
    send_item(&at, false);
    send_piece(&at, words[at.kind].piece_added);
}

/* A custom call's input comes at once, when the JSON around it is whole. */
static void send_delta(exchange *request, generation *run, const answer *of, nb_text added) {
    response *reply = run->user;
    item at = item_at(request, run, of->part_count - 1);
    if (at.kind == CUSTOM_CALL)
        return;
    yyjson_mut_val *root = begin_item_event(&at, words[at.kind].delta);
    add_text(request->reply, root, "delta", added);
    if (at.kind == MESSAGE) {
        add_logprobs(&at, root, reply->last_scored ? reply->last_scored->next : of->scored);
        reply->last_scored = of->last_scored;
    }
    send_typed_event(request);
}

static void send_done(exchange *request, generation *run, const answer *of) {
    item at = item_at(request, run, of->part_count - 1);
    if (at.kind == CUSTOM_CALL) {
        add_item_text(&at, begin_item_event(&at, words[at.kind].delta), "delta");
        send_typed_event(request);
    }
    yyjson_mut_val *root = begin_item_event(&at, words[at.kind].text_done);
    add_item_text(&at, root, words[at.kind].text_field);
    if (at.kind == MESSAGE)
        add_logprobs(&at, root, of->scored);
    if (at.kind == FUNCTION_CALL && at.tool) /* which earlier releases of OpenAI's client require */
        add_text(request->reply, root, "name", at.tool->own_name);
    send_typed_event(request);
    send_piece(&at, words[at.kind].piece_done);
    send_item(&at, true);
}

static void send_end(exchange *request, generation *run) {
    send_response(request, run, was_cut(run->answers) ? "response.incomplete" : "response.completed", NULL);
}

/* OpenAI's clients raise an exception for an event with an `error`. Codex reads the failed response. */
static void send_failure(exchange *request, generation *run, const refusal *cause) {
    send_created_once(request, run);
    yyjson_mut_val *root = begin_event(request, run, "error");
    yyjson_mut_obj_add_val(request->reply, root, "code", string_or_null(request->reply, cause->code));
    yyjson_mut_obj_add_str(request->reply, root, "message", cause->message);
    yyjson_mut_obj_add_null(request->reply, root, "param");
    openai_errors.describe(request->reply, root, cause);
    send_typed_event(request);
    send_response(request, run, "response.failed", cause);
}

const reply_writer response_writer = {.whole = write_whole,
                                      .begin = send_progress,
                                      .open_part = send_added,
                                      .extend_part = send_delta,
                                      .close_part = send_done,
                                      .end = send_end,
                                      .fail = send_failure,
                                      .ping = send_progress};
