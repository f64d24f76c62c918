/* Each part of the answer is a block of the message. A stream gives the message with no blocks, then each
 * block's start, deltas and stop, and then how the message ended. */
#include "anthropic.h"
#include "routes.h"

/* ---- Errors ---- */

static const char *error_type(unsigned status) {
    switch (status) {
    case MHD_HTTP_UNAUTHORIZED: return "authentication_error";
    case MHD_HTTP_FORBIDDEN: return "permission_error";
    case MHD_HTTP_CONTENT_TOO_LARGE: return "request_too_large";
    case MHD_HTTP_SERVICE_UNAVAILABLE: return "overloaded_error";
    default: return status < MHD_HTTP_INTERNAL_SERVER_ERROR ? "invalid_request_error" : "api_error";
    }
}

static void describe_error(yyjson_mut_doc *json, yyjson_mut_val *root, const refusal *refused) {
    yyjson_mut_obj_add_str(json, root, "type", "error");
    yyjson_mut_val *error = yyjson_mut_obj_add_obj(json, root, "error");
    yyjson_mut_obj_add_str(json, error, "type", error_type(refused->status));
    yyjson_mut_obj_add_str(json, error, "message", refused->message);
    if (refused->code)
        yyjson_mut_obj_add_str(json, yyjson_mut_obj_add_obj(json, error, "details"), "error_code",
                               refused->code);
}

const error_shape anthropic_errors = {.describe = describe_error, .event_name = "error"};

/* ---- The message ---- */

static bool omits(const generation *run, const answer_part *part) {
    return part->kind == REASONING_PART && ((const message_style *)run->user)->omits_thinking;
}

/* The API has no way to give half an object, so a call that was cut short has an empty one. */
static yyjson_mut_val *input_of(exchange *request, const answer_part *call) {
    yyjson_doc *arguments = read_arguments(request, call);
    yyjson_mut_val *input = arguments ? yyjson_val_mut_copy(request->reply, yyjson_doc_get_root(arguments))
                                      : yyjson_mut_obj(request->reply);
    yyjson_doc_free(arguments);
    return input;
}

static void describe_block(exchange *request, const generation *run, const answer_part *part,
                           yyjson_mut_val *block) {
    static const char *const types[] = {
        [REASONING_PART] = "thinking", [TEXT_PART] = "text", [CALL_PART] = "tool_use"};
    yyjson_mut_doc *json = request->reply;
    nb_text text = text_so_far(&part->text);
    yyjson_mut_obj_add_str(json, block, "type", types[part->kind]);
    if (part->kind == CALL_PART) {
        add_text(json, block, "id", part->call_id);
        add_text(json, block, "name", part->name);
        yyjson_mut_obj_add_val(json, block, "input", input_of(request, part));
        return;
    }
    add_text(json, block, types[part->kind], omits(run, part) ? text_of("") : text);
    if (part->kind == REASONING_PART)
        add_text(json, block, "signature", text.length ? wrap_reasoning(request, text) : text);
}

static const char *stop_reason(nb_finish finish) {
    static const char *const reasons[] = {[NB_FINISH_END_OF_TURN] = "end_turn",
                                          [NB_FINISH_STOP] = "stop_sequence",
                                          [NB_FINISH_MAX_TOKENS] = "max_tokens",
                                          [NB_FINISH_CONTEXT] = "model_context_window_exceeded",
                                          [NB_FINISH_TOOL_CALLS] = "tool_use"};
    return reasons[finish];
}

static void add_stop(yyjson_mut_doc *json, yyjson_mut_val *object, const answer *of) {
    yyjson_mut_obj_add_val(json, object, "stop_reason", string_or_null(json, stop_reason(of->finish)));
    yyjson_mut_obj_add_val(json, object, "stop_sequence", string_or_null(json, of->stop.data));
}

/* Unlike OpenAI's, its input_tokens leave out the cached ones. */
static void add_usage(yyjson_mut_doc *json, yyjson_mut_val *object, const token_counts *counts) {
    yyjson_mut_val *usage = yyjson_mut_obj_add_obj(json, object, "usage");
    yyjson_mut_obj_add_uint(json, usage, "input_tokens", counts->prompt - counts->cached);
    yyjson_mut_obj_add_uint(json, usage, "cache_read_input_tokens", counts->cached);
    yyjson_mut_obj_add_uint(json, usage, "cache_creation_input_tokens", 0);
    yyjson_mut_obj_add_uint(json, usage, "output_tokens", counts->generated);
    yyjson_mut_val *details = yyjson_mut_obj_add_obj(json, usage, "output_tokens_details");
    yyjson_mut_obj_add_uint(json, details, "thinking_tokens", counts->reasoning);
}

static void describe_message(exchange *request, const generation *run, yyjson_mut_val *message) {
    yyjson_mut_doc *json = request->reply;
    const answer *of = run->answers;
    add_text(json, message, "id", JOIN(request, text_of("msg_"), text_of(run->id)));
    yyjson_mut_obj_add_str(json, message, "type", "message");
    yyjson_mut_obj_add_str(json, message, "role", "assistant");
    yyjson_mut_obj_add_str(json, message, "model", request->model_name);
    yyjson_mut_val *content = yyjson_mut_obj_add_arr(json, message, "content");
    for (size_t i = 0; i < of->part_count; i++)
        describe_block(request, run, &of->parts[i], yyjson_mut_arr_add_obj(json, content));
    add_stop(json, message, of);
    add_usage(json, message, &run->usage);
}

static void write_whole(exchange *request, generation *run) {
    describe_message(request, run, begin_reply(request));
}

/* ---- Streams ---- */

static yyjson_mut_val *begin_block_event(exchange *request, const char *type, const answer *of) {
    yyjson_mut_val *root = begin_typed_event(request, type);
    yyjson_mut_obj_add_uint(request->reply, root, "index", of->part_count - 1);
    return root;
}

static void send_start(exchange *request, generation *run) {
    yyjson_mut_val *root = begin_typed_event(request, "message_start");
    describe_message(request, run, yyjson_mut_obj_add_obj(request->reply, root, "message"));
    send_typed_event(request);
}

static void send_block_start(exchange *request, generation *run, const answer *of) {
    yyjson_mut_val *root = begin_block_event(request, "content_block_start", of);
    describe_block(request, run, last_part(of),
                   yyjson_mut_obj_add_obj(request->reply, root, "content_block"));
    send_typed_event(request);
}

static void send_delta(exchange *request, const answer *of, const char *type, const char *key, nb_text text) {
    yyjson_mut_val *root = begin_block_event(request, "content_block_delta", of);
    yyjson_mut_val *delta = yyjson_mut_obj_add_obj(request->reply, root, "delta");
    yyjson_mut_obj_add_str(request->reply, delta, "type", type);
    add_text(request->reply, delta, key, text);
    send_typed_event(request);
}

static void send_block_delta(exchange *request, generation *run, const answer *of, nb_text added) {
    const answer_part *part = last_part(of);
    if (part->kind == TEXT_PART)
        send_delta(request, of, "text_delta", "text", added);
    else if (part->kind == CALL_PART)
        send_delta(request, of, "input_json_delta", "partial_json", added);
    else if (!omits(run, part))
        send_delta(request, of, "thinking_delta", "thinking", added);
}

static void send_block_stop(exchange *request, generation *run, const answer *of) {
    (void)run;
    const answer_part *part = last_part(of);
    if (part->kind == REASONING_PART)
        send_delta(request, of, "signature_delta", "signature",
                   wrap_reasoning(request, text_so_far(&part->text)));
    begin_block_event(request, "content_block_stop", of);
    send_typed_event(request);
}

static void send_end(exchange *request, generation *run) {
    yyjson_mut_val *root = begin_typed_event(request, "message_delta");
    add_stop(request->reply, yyjson_mut_obj_add_obj(request->reply, root, "delta"), run->answers);
    add_usage(request->reply, root, &run->usage);
    send_typed_event(request);
    begin_typed_event(request, "message_stop");
    send_typed_event(request);
}

const reply_writer message_writer = {.whole = write_whole,
                                     .begin = send_start,
                                     .open_part = send_block_start,
                                     .extend_part = send_block_delta,
                                     .close_part = send_block_stop,
                                     .end = send_end};
