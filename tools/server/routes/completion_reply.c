/* A choice is what an answer has gained since it was last sent: all of it, or in a stream one token's worth.
 */
#include "completion.h"

#include "common/common.h"

/* The text of a part that the choice has not sent. */
static nb_text unsent_text(const answer *of, const choice *at, size_t part) {
    nb_text text = text_so_far(&of->parts[part].text);
    size_t sent = part == at->part ? at->part_bytes : 0;
    return (nb_text){text.data + sent, text.length - sent};
}

static bool is_new_part(const choice *at, size_t part) {
    return part >= at->parts;
}

static bool has_unsent_parts(const answer *of, const choice *at) {
    return of->part_count > at->parts || (of->part_count && unsent_text(of, at, at->part).length);
}

static void mark_sent(const answer *of, choice *at) {
    at->begun = true;
    at->parts = of->part_count;
    at->part = of->part_count ? of->part_count - 1 : 0;
    at->part_bytes = of->part_count ? last_part(of)->text.length : 0;
}

/* A string of the reply: `start`, and then the unsent text of all parts of one kind. */
static yyjson_mut_val *join_unsent(exchange *request, const answer *of, const choice *at, part_kind kind,
                                   nb_text start) {
    growing_text joined = {0};
    append_text(request, &joined, start);
    for (size_t i = at->part; i < of->part_count; i++)
        if (of->parts[i].kind == kind)
            append_text(request, &joined, unsent_text(of, at, i));
    yyjson_mut_val *string = yyjson_mut_strncpy(request->reply, text_so_far(&joined).data, joined.length);
    deallocate(request, joined.data);
    return string;
}

/* ---- A chat's message ---- */

static void describe_function(yyjson_mut_doc *json, yyjson_mut_val *function, const answer *of,
                              const choice *at, size_t part) {
    if (is_new_part(at, part))
        add_text(json, function, "name", of->parts[part].name);
    add_text(json, function, "arguments", unsent_text(of, at, part));
}

static void add_call(yyjson_mut_doc *json, yyjson_mut_val *calls, const generation *run, const answer *of,
                     choice *at, size_t part) {
    yyjson_mut_val *call = yyjson_mut_arr_add_obj(json, calls);
    at->calls += is_new_part(at, part);
    if (run->stream)
        yyjson_mut_obj_add_uint(json, call, "index", at->calls - 1);
    if (is_new_part(at, part)) {
        add_text(json, call, "id", of->parts[part].call_id);
        yyjson_mut_obj_add_str(json, call, "type", "function");
    }
    describe_function(json, yyjson_mut_obj_add_obj(json, call, "function"), of, at, part);
}

/* NULL if there are none to send. */
static yyjson_mut_val *take_calls(yyjson_mut_doc *json, const generation *run, const answer *of, choice *at) {
    const completion *made = run->user;
    yyjson_mut_val *calls = NULL;
    for (size_t i = at->part; i < of->part_count; i++) {
        if (of->parts[i].kind != CALL_PART || (!is_new_part(at, i) && !unsent_text(of, at, i).length))
            continue;
        if (!calls)
            calls = made->has_functions ? yyjson_mut_obj(json) : yyjson_mut_arr(json);
        if (made->has_functions) /* then there is one call at most */
            describe_function(json, calls, of, at, i);
        else
            add_call(json, calls, run, of, at, i);
    }
    return calls;
}

static void take_message(exchange *request, const generation *run, const answer *of, choice *at,
                         yyjson_mut_val *message) {
    const completion *made = run->user;
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_val *content = join_unsent(request, of, at, TEXT_PART, text_of(""));
    yyjson_mut_val *reasoning = join_unsent(request, of, at, REASONING_PART, text_of(""));
    yyjson_mut_val *calls = take_calls(json, run, of, at);
    if (!at->begun)
        yyjson_mut_obj_add_str(json, message, "role", "assistant");
    bool has_only_calls = calls && !yyjson_mut_get_len(content);
    yyjson_mut_obj_add_val(json, message, "content", has_only_calls ? yyjson_mut_null(json) : content);
    if (yyjson_mut_get_len(reasoning))
        yyjson_mut_obj_add_val(json, message, "reasoning_content", reasoning);
    if (calls)
        yyjson_mut_obj_add_val(json, message, made->has_functions ? "function_call" : "tool_calls", calls);
}

/* ---- Choices ---- */

static yyjson_mut_val *take_logprobs(exchange *request, generation *run, answer *of, choice *at) {
    if (!run->wishes.logprobs)
        return yyjson_mut_null(request->reply);
    yyjson_mut_val *logprobs = request->route == CHAT ? chat_logprobs(request, of->scored)
                                                      : text_logprobs(request, of->scored, &at->place);
    drop_scored(request, run, of);
    return logprobs;
}

static yyjson_mut_val *finish_reason(yyjson_mut_doc *json, const completion *made, const answer *of) {
    if (of->finish == NB_FINISH_NONE)
        return yyjson_mut_null(json);
    if (of->finish == NB_FINISH_TOOL_CALLS)
        return yyjson_mut_str(json, made->has_functions ? "function_call" : "tool_calls");
    return yyjson_mut_str(json, was_cut(of) ? "length" : "stop");
}

static void take_choice(exchange *request, generation *run, size_t index, yyjson_mut_val *list) {
    const completion *made = run->user;
    yyjson_mut_doc *json = request->reply;
    answer *of = &run->answers[index];
    choice *at = &made->choices[index];
    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, list);
    yyjson_mut_obj_add_uint(json, entry, "index", index);
    nb_text echo = made->echo && !at->begun ? at->prompt : text_of("");
    if (request->route == CHAT)
        take_message(request, run, of, at,
                     yyjson_mut_obj_add_obj(json, entry, run->stream ? "delta" : "message"));
    else
        yyjson_mut_obj_add_val(json, entry, "text", join_unsent(request, of, at, TEXT_PART, echo));
    yyjson_mut_obj_add_val(json, entry, "logprobs", take_logprobs(request, run, of, at));
    yyjson_mut_obj_add_val(json, entry, "finish_reason", finish_reason(json, made, of));
    mark_sent(of, at);
}

/* ---- Replies ---- */

/* Returns the reply's list of choices. */
static yyjson_mut_val *begin_completion(exchange *request, const generation *run) {
    bool chat = request->route == CHAT;
    const char *kind = !chat ? "text_completion" : run->stream ? "chat.completion.chunk" : "chat.completion";
    char id[sizeof "chatcmpl-" + sizeof run->id];
    snprintf(id, sizeof id, "%scmpl-%s", chat ? "chat" : "", run->id);
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_obj_add_strcpy(json, root, "id", id);
    yyjson_mut_obj_add_str(json, root, "object", kind);
    yyjson_mut_obj_add_sint(json, root, "created", run->created);
    yyjson_mut_obj_add_str(json, root, "model", request->model_name);
    return yyjson_mut_obj_add_arr(json, root, "choices");
}

static void add_usage(yyjson_mut_doc *json, token_counts counts) {
    yyjson_mut_val *usage = yyjson_mut_obj_add_obj(json, yyjson_mut_doc_get_root(json), "usage");
    yyjson_mut_obj_add_uint(json, usage, "prompt_tokens", counts.prompt);
    yyjson_mut_obj_add_uint(json, usage, "completion_tokens", counts.generated);
    yyjson_mut_obj_add_uint(json, usage, "total_tokens", counts.prompt + counts.generated);
    yyjson_mut_obj_add_uint(json, yyjson_mut_obj_add_obj(json, usage, "prompt_tokens_details"),
                            "cached_tokens", counts.cached);
    yyjson_mut_obj_add_uint(json, yyjson_mut_obj_add_obj(json, usage, "completion_tokens_details"),
                            "reasoning_tokens", counts.reasoning);
}

static void write_whole(exchange *request, generation *run) {
    yyjson_mut_val *choices = begin_completion(request, run);
    for (size_t i = 0; i < run->answer_count && !is_refused(request); i++)
        take_choice(request, run, i, choices);
    add_usage(request->reply, run->usage);
}

static void send_token(exchange *request, generation *run, answer *of) {
    const completion *made = run->user;
    size_t index = (size_t)(of - run->answers);
    const choice *at = &made->choices[index];
    if (at->begun && !has_unsent_parts(of, at) && !of->scored && !of->finish)
        return;
    take_choice(request, run, index, begin_completion(request, run));
    send_event(request, NULL);
}

static void send_end(exchange *request, generation *run) {
    const completion *made = run->user;
    if (made->stream_usage) {
        begin_completion(request, run);
        add_usage(request->reply, run->usage);
        send_event(request, NULL);
    }
    if (!is_refused(request))
        append_text(request, &request->text, text_of("data: [DONE]\n\n"));
}

const reply_writer completion_writer = {.whole = write_whole, .token = send_token, .end = send_end};
