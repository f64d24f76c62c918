#include "completion.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DEFAULT_TEXT_TOKENS = 16, MOST_COPIES = 128, MOST_STOP_BYTES = 1 << 20, MOST_ECHO_BYTES = 32 << 20 };

static void free_completion(void *state) {
    completion *made = state;
    end_job(&made->work);
    for (choice *at = made->choices; at < made->choices + made->count; at++) {
        nb_free(at->own_prompt);
        free(at->text.data);
        free(at->reasoning.data);
        json_decref(at->logprobs);
    }
    free(made);
}

/* Each choice has its own copy of them. */
static void limit_stops(exchange *request, const nb_generate_options *options, size_t choices) {
    size_t bytes = 0;
    for (size_t i = 0; i < options->stop_count; i++)
        bytes += strlen(options->stop[i]);
    if (bytes * choices > MOST_STOP_BYTES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "stop",
               "%zu bytes of stop strings for each of %zu choices pass the limit of %d MiB", bytes, choices,
               MOST_STOP_BYTES >> 20);
}

/* Reads what the two routes share. NULL after any refusal. */
static completion *create_completion(exchange *request, bool chat, size_t prompts,
                                     const nb_generate_options *options) {
    size_t copies = (size_t)read_whole(request, "n", 1, 1, MOST_COPIES), count = prompts * copies;
    if (count > MOST_CHOICES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "n", "%zu choices are wanted; the limit is %d", count,
               MOST_CHOICES);
    bool stream = read_flag(request, request->body, "stream", false);
    bool usage = read_flag(request, field_of(request->body, "stream_options"), "include_usage", false);
    limit_stops(request, options, count);
    if (request->refusal)
        return NULL;
    completion *made = calloc(1, sizeof *made + count * sizeof *made->choices);
    if (!made || !queue_job(request, &made->work, count, stream)) {
        free(made);
        return NULL;
    }
    made->chat = chat;
    made->stream = stream;
    made->stream_usage = usage;
    made->copies = copies;
    made->count = count;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    made->created = now.tv_sec;
    snprintf(made->id, sizeof made->id, "%scmpl-%08" PRIx32 "%08" PRIx32 "%x", chat ? "chat" : "",
             (uint32_t)now.tv_sec, (uint32_t)now.tv_nsec, (unsigned)request->socket);
    request->state = made;
    request->release = free_completion;
    return made;
}

static void check_prompt(exchange *request, size_t index, nb_status status) {
    const completion *made = request->state;
    if (status != NB_OK && made->count > made->copies)
        refuse_item(request, status, "prompt", index, nb_error_message());
    passed(request, status);
}

static void add_choices(exchange *request, size_t index, const nb_prompt *prompt, nb_generate_options options,
                        nb_request wishes) {
    completion *made = request->state;
    for (size_t i = index * made->copies; !request->refusal && i < (index + 1) * made->copies; i++) {
        choice *at = &made->choices[i];
        at->answer = (listener){&made->work, i};
        at->place.rest = at->prompt = made->choices[index * made->copies].prompt;
        if (client_has_left(&made->work)) /* many long prompts take a while to tokenize */
            refuse_for(request, NB_ERROR_CANCELLED, NULL, "the client has left");
        else
            check_prompt(request, index, add_answer(&at->answer, prompt, &options, wishes));
        options.seed++;
    }
}

static void reply(exchange *request) {
    completion *made = request->state;
    if (!made)
        return;
    if (request->refusal)
        made->work.abandoned = true;
    else if (made->stream)
        request->next_events = reply_in_events;
    else
        reply_whole(request);
}

void chat_route(exchange *request) {
    refuse_missing_features(request);
    nb_prompt prompt = {.size = sizeof prompt};
    read_chat(request, &prompt);
    int64_t most = read_whole(request, "max_tokens", 0, 1, UINT32_MAX);
    most = read_whole(request, "max_completion_tokens", most, 1, UINT32_MAX);
    nb_generate_options options = read_sampling(request, (uint32_t)most);
    nb_request wishes = {.size = sizeof wishes,
                         .logprobs = read_flag(request, request->body, "logprobs", false),
                         .top_logprobs =
                             (uint32_t)read_whole(request, "top_logprobs", 0, 0, NB_MAX_TOP_LOGPROBS)};
    if (wishes.top_logprobs && !wishes.logprobs)
        refuse(request, MHD_HTTP_BAD_REQUEST, "top_logprobs", "top_logprobs needs logprobs to be true");
    completion *made = create_completion(request, true, 1, &options);
    if (made) {
        made->logprobs = wishes.logprobs;
        add_choices(request, 0, &prompt, options, wishes);
    }
    free((void *)prompt.messages);
    free((void *)options.stop);
    reply(request);
}

/* Free the prompt's ids. */
static nb_prompt read_prompt(exchange *request, size_t index, const json_t *given) {
    if (!json_is_array(given))
        return (nb_prompt){.size = sizeof(nb_prompt), .text = read_text_item(request, "prompt", index)};
    size_t count = json_array_size(given);
    uint32_t vocabulary = nb_model_get_info(request->engine->model)->vocabulary;
    int32_t *ids = calloc(count + 1, sizeof *ids);
    for (size_t i = 0; ids && i < count; i++) {
        const json_t *id = json_array_get(given, i);
        if (!json_is_integer(id) || (uint64_t)json_integer_value(id) >= vocabulary)
            refuse(request, MHD_HTTP_BAD_REQUEST, "prompt",
                   "a token in prompt must be a whole number from 0 to %u", vocabulary - 1);
        ids[i] = (int32_t)json_integer_value(id);
    }
    if (!ids)
        refuse_for_memory(request);
    return (nb_prompt){.size = sizeof(nb_prompt), .ids = ids, .id_count = count};
}

static void add_prompt(exchange *request, size_t index, const json_t *given, nb_generate_options options,
                       nb_request wishes) {
    completion *made = request->state;
    choice *first = &made->choices[index * made->copies];
    nb_prompt prompt = read_prompt(request, index, given);
    first->prompt = prompt.text;
    if (prompt.ids && (made->echo || made->logprobs)) {
        passed(request, nb_detokenize(request->engine->tokenizer, prompt.ids, prompt.id_count,
                                      &first->own_prompt, &first->prompt.length));
        first->prompt.data = first->own_prompt;
    }
    made->echo_bytes += made->echo ? first->prompt.length * made->copies : 0;
    if (made->echo_bytes > MOST_ECHO_BYTES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "echo",
               "the prompts to echo, times n, pass the limit of %d MiB", MOST_ECHO_BYTES >> 20);
    add_choices(request, index, &prompt, options, wishes);
    free((void *)prompt.ids);
}

void completions_route(exchange *request) {
    refuse_missing_features(request);
    const json_t *given = field_of(request->body, "prompt");
    bool several = json_is_array(given) && !json_is_number(json_array_get(given, 0));
    size_t prompts = several ? read_length(request, given, "prompt", MOST_CHOICES) : 1;
    int64_t most = read_whole(request, "max_tokens", DEFAULT_TEXT_TOKENS, 0, UINT32_MAX);
    int64_t top = read_whole(request, "logprobs", -1, 0, NB_MAX_TOP_LOGPROBS);
    bool echo = read_flag(request, request->body, "echo", false);
    nb_generate_options options = read_sampling(request, most ? (uint32_t)most : 1);
    nb_request wishes = {.size = sizeof wishes,
                         .logprobs = top >= 0,
                         .prompt_logprobs = top >= 0 && echo,
                         .top_logprobs = top >= 0 ? (uint32_t)top : 0};
    completion *made = create_completion(request, false, prompts, &options);
    if (made) {
        made->logprobs = wishes.logprobs;
        made->echo = echo;
        made->prompt_only = most == 0;
        for (size_t i = 0; !request->refusal && i < prompts; i++)
            add_prompt(request, i, several ? json_array_get(given, i) : given, options, wishes);
    }
    free((void *)options.stop);
    reply(request);
}
