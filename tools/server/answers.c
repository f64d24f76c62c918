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

static json_t *take_text(struct unsent_text *unsent) {
    json_t *text = json_stringn(unsent->length ? unsent->data : "", unsent->length);
    unsent->length = 0;
    return text;
}

static void count_usage(completion *made, const event *heard) {
    if (heard->choice % made->copies == 0) {
        made->prompt_tokens += (json_int_t)heard->piece.prompt_tokens;
        made->cached_tokens += (json_int_t)heard->cached_tokens;
    }
    made->completion_tokens += made->prompt_only ? 0 : (json_int_t)heard->piece.generated_tokens;
}

static void gather(exchange *request, const event *heard) {
    completion *made = request->state;
    choice *at = &made->choices[heard->choice];
    if (made->echo && !at->begun)
        add_text(request, &at->text, at->prompt);
    at->begun = true;
    if (made->logprobs && !at->logprobs)
        at->logprobs = empty_logprobs(made->chat);
    if (heard->piece.finish)
        count_usage(made, heard);
    if (made->prompt_only && !heard->in_prompt) {
        at->finish = NB_FINISH_MAX_TOKENS;
        return;
    }
    at->finish = heard->piece.finish;
    add_text(request, &at->text, heard->piece.text);
    add_text(request, &at->reasoning, heard->piece.reasoning);
    if (!made->logprobs)
        return;
    const nb_tokenizer *tokenizer = request->engine->tokenizer;
    at->logprobs = made->chat ? add_chat_logprob(at->logprobs, tokenizer, heard)
                              : add_text_logprob(at->logprobs, tokenizer, heard, &at->place);
    if (!at->logprobs)
        refuse_for_memory(request);
}

static json_t *take_message(choice *at, bool with_role) {
    json_t *message =
        json_pack("{s:s*, s:o}", "role", with_role ? "assistant" : NULL, "content", take_text(&at->text));
    return at->reasoning.length ? with_member(message, "reasoning_content", take_text(&at->reasoning))
                                : message;
}

static json_t *take_choice(completion *made, size_t index, bool first) {
    static const char *const reasons[] = {[NB_FINISH_END_OF_TURN] = "stop",
                                          [NB_FINISH_STOP] = "stop",
                                          [NB_FINISH_MAX_TOKENS] = "length",
                                          [NB_FINISH_CONTEXT] = "length"};
    choice *at = &made->choices[index];
    const char *key = !made->chat ? "text" : made->stream ? "delta" : "message";
    json_t *taken = json_pack("{s:i, s:o, s:o?, s:s?}", "index", (int)index, key,
                              made->chat ? take_message(at, first) : take_text(&at->text), "logprobs",
                              at->logprobs, "finish_reason", reasons[at->finish]);
    at->logprobs = NULL;
    return taken;
}

static json_t *envelope(const exchange *request, json_t *choices, bool with_usage) {
    const completion *made = request->state;
    const char *kind = !made->chat    ? "text_completion"
                       : made->stream ? "chat.completion.chunk"
                                      : "chat.completion";
    json_t *reply = json_pack("{s:s, s:s, s:I, s:s, s:o}", "id", made->id, "object", kind, "created",
                              made->created, "model", request->model_name, "choices", choices);
    if (!with_usage)
        return reply;
    return with_member(reply, "usage",
                       json_pack("{s:I, s:I, s:I, s:{s:I}}", "prompt_tokens", made->prompt_tokens,
                                 "completion_tokens", made->completion_tokens, "total_tokens",
                                 made->prompt_tokens + made->completion_tokens, "prompt_tokens_details",
                                 "cached_tokens", made->cached_tokens));
}

void reply_whole(exchange *request) {
    completion *made = request->state;
    event *events;
    await_job(&made->work, &events);
    if (made->work.status != NB_OK)
        refuse_for(request, made->work.status, NULL, made->work.message);
    for (const event *heard = events; heard && !request->refusal; heard = heard->next)
        gather(request, heard);
    free_events(events);
    if (request->refusal)
        return;
    json_t *choices = json_array();
    for (size_t i = 0; i < made->count; i++)
        choices = append(choices, take_choice(made, i, true));
    request->reply = envelope(request, choices, true);
}

static void send_event(exchange *request, FILE *to, json_t *data) {
    fputs("data: ", to);
    if (!write_json(to, data))
        refuse_for_memory(request);
    fputs("\n\n", to);
}

bool reply_in_events(exchange *request, FILE *to) {
    completion *made = request->state;
    event *events;
    bool over = await_job(&made->work, &events);
    for (const event *heard = events; heard && !request->refusal; heard = heard->next) {
        const choice *at = &made->choices[heard->choice];
        bool first = !at->begun;
        gather(request, heard);
        if (!heard->in_prompt &&
            (first || at->text.length || at->reasoning.length || at->logprobs || at->finish))
            send_event(request, to,
                       envelope(request, json_pack("[o]", take_choice(made, heard->choice, first)), false));
    }
    free_events(events);
    if (over && made->work.status != NB_OK)
        refuse_for(request, made->work.status, NULL, made->work.message);
    if (request->refusal) { /* too late for a status */
        send_event(request, to, json_incref(request->reply));
        return false;
    }
    if (over && made->stream_usage)
        send_event(request, to, envelope(request, json_array(), true));
    if (over)
        fputs("data: [DONE]\n\n", to);
    return !over;
}
