/* Events gather in their choices, which are then sent: once at the end, or in a stream after each event. */
#include "completion.h"

#include <stdlib.h>
#include <string.h>

static void add_text(exchange *request, struct unsent_text *unsent, nb_text text) {
    if (!text.length)
        return;
    if (unsent->length + text.length > unsent->capacity) {
        size_t capacity = 2 * unsent->length + text.length;
        char *data = realloc(unsent->data, capacity);
        if (!data) {
            refuse_for_memory(request);
            return;
        }
        unsent->data = data;
        unsent->capacity = capacity;
    }
    memcpy(unsent->data + unsent->length, text.data, text.length);
    unsent->length += text.length;
}

static void count_usage(completion *made, const event *heard) {
    if (heard->choice % made->copies == 0) {
        made->prompt_tokens += heard->piece.prompt_tokens;
        made->cached_tokens += heard->cached_tokens;
    }
    made->completion_tokens += made->prompt_only ? 0 : heard->piece.generated_tokens;
}

static void keep_scored(choice *at, event *heard) {
    heard->next = NULL;
    if (at->scored)
        at->last_scored->next = heard;
    else
        at->scored = heard;
    at->last_scored = heard;
}

/* Takes over the event. */
static void gather(exchange *request, event *heard) {
    completion *made = request->state;
    choice *at = &made->choices[heard->choice];
    if (made->echo && !at->begun)
        add_text(request, &at->text, at->prompt);
    at->begun = true;
    if (heard->piece.finish)
        count_usage(made, heard);
    bool is_left_out = made->prompt_only && !heard->in_prompt;
    at->finish = is_left_out ? NB_FINISH_MAX_TOKENS : heard->piece.finish;
    if (!is_left_out) {
        add_text(request, &at->text, heard->piece.text);
        add_text(request, &at->reasoning, heard->piece.reasoning);
    }
    if (made->logprobs && !is_left_out)
        keep_scored(at, heard);
    else
        free(heard);
}

/* ---- JSON ---- */

/* The reply borrows the text, so it must be written before more is gathered. */
static void take_text(yyjson_mut_doc *json, yyjson_mut_val *object, const char *key,
                      struct unsent_text *unsent) {
    yyjson_mut_obj_add_strn(json, object, key, unsent->length ? unsent->data : "", unsent->length);
    unsent->length = 0;
}

static void take_message(yyjson_mut_doc *json, yyjson_mut_val *message, choice *at, bool with_role) {
    if (with_role)
        yyjson_mut_obj_add_str(json, message, "role", "assistant");
    take_text(json, message, "content", &at->text);
    if (at->reasoning.length)
        take_text(json, message, "reasoning_content", &at->reasoning);
}

static yyjson_mut_val *take_logprobs(exchange *request, choice *at) {
    const completion *made = request->state;
    if (!made->logprobs)
        return yyjson_mut_null(request->reply);
    yyjson_mut_val *logprobs =
        made->chat ? chat_logprobs(request, at->scored) : text_logprobs(request, at->scored, &at->place);
    free_events(at->scored);
    at->scored = NULL;
    return logprobs;
}

static yyjson_mut_val *finish_reason(yyjson_mut_doc *json, nb_finish finish) {
    if (finish == NB_FINISH_NONE)
        return yyjson_mut_null(json);
    bool is_cut = finish == NB_FINISH_MAX_TOKENS || finish == NB_FINISH_CONTEXT;
    return yyjson_mut_str(json, is_cut ? "length" : "stop");
}

static void take_choice(exchange *request, yyjson_mut_val *list, size_t index, bool first) {
    completion *made = request->state;
    yyjson_mut_doc *json = request->reply;
    choice *at = &made->choices[index];
    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, list);
    yyjson_mut_obj_add_uint(json, entry, "index", index);
    if (made->chat)
        take_message(json, yyjson_mut_obj_add_obj(json, entry, made->stream ? "delta" : "message"), at,
                     first);
    else
        take_text(json, entry, "text", &at->text);
    yyjson_mut_obj_add_val(json, entry, "logprobs", take_logprobs(request, at));
    yyjson_mut_obj_add_val(json, entry, "finish_reason", finish_reason(json, at->finish));
}

/* Returns the reply's list of choices. */
static yyjson_mut_val *begin_completion(exchange *request) {
    const completion *made = request->state;
    const char *kind = !made->chat    ? "text_completion"
                       : made->stream ? "chat.completion.chunk"
                                      : "chat.completion";
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_obj_add_str(json, root, "id", made->id);
    yyjson_mut_obj_add_str(json, root, "object", kind);
    yyjson_mut_obj_add_sint(json, root, "created", made->created);
    yyjson_mut_obj_add_str(json, root, "model", request->model_name);
    return yyjson_mut_obj_add_arr(json, root, "choices");
}

static void add_usage(yyjson_mut_doc *json, const completion *made) {
    yyjson_mut_val *usage = yyjson_mut_obj_add_obj(json, yyjson_mut_doc_get_root(json), "usage");
    yyjson_mut_obj_add_uint(json, usage, "prompt_tokens", made->prompt_tokens);
    yyjson_mut_obj_add_uint(json, usage, "completion_tokens", made->completion_tokens);
    yyjson_mut_obj_add_uint(json, usage, "total_tokens", made->prompt_tokens + made->completion_tokens);
    yyjson_mut_val *details = yyjson_mut_obj_add_obj(json, usage, "prompt_tokens_details");
    yyjson_mut_obj_add_uint(json, details, "cached_tokens", made->cached_tokens);
}

/* ---- Sending ---- */

void reply_whole(exchange *request) {
    completion *made = request->state;
    event *events;
    await_job(&made->work, -1, &events);
    if (made->work.status != NB_OK)
        refuse_for(request, made->work.status, NULL, made->work.message);
    while (events && !is_refused(request)) {
        event *heard = events;
        events = heard->next;
        gather(request, heard);
    }
    free_events(events);
    if (is_refused(request))
        return;
    yyjson_mut_val *choices = begin_completion(request);
    for (size_t i = 0; i < made->count; i++)
        take_choice(request, choices, i, true);
    add_usage(request->reply, made);
}

static void send_reply(exchange *request, FILE *to) {
    char *text = finish_reply(request, NULL);
    if (text)
        fprintf(to, "data: %s\n\n", text);
    free(text);
}

/* Takes over the event. Those of a prompt wait for the answer's first. */
static void send_event(exchange *request, FILE *to, event *heard) {
    const completion *made = request->state;
    size_t index = heard->choice;
    const choice *at = &made->choices[index];
    bool first = !at->begun, in_prompt = heard->in_prompt;
    gather(request, heard);
    bool has_news = first || at->text.length || at->reasoning.length || made->logprobs || at->finish;
    if (in_prompt || !has_news)
        return;
    take_choice(request, begin_completion(request), index, first);
    send_reply(request, to);
}

bool reply_in_events(exchange *request, FILE *to) {
    completion *made = request->state;
    event *events;
    bool over = await_job(&made->work, -1, &events);
    while (events && !is_refused(request)) {
        event *heard = events;
        events = heard->next;
        send_event(request, to, heard);
    }
    free_events(events);
    if (over && made->work.status != NB_OK)
        refuse_for(request, made->work.status, NULL, made->work.message);
    if (over && made->stream_usage && !is_refused(request)) {
        begin_completion(request);
        add_usage(request->reply, made);
        send_reply(request, to);
    }
    if (is_refused(request)) { /* too late for a status */
        char memory[REFUSAL_JSON_BYTES];
        fprintf(to, "data: %s\n\n", write_refusal(&request->refused, memory).data);
        return false;
    }
    if (over)
        fputs("data: [DONE]\n\n", to);
    return !over;
}
