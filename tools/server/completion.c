#include "completion.h"
#include "fields.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DEFAULT_TEXT_TOKENS = 16, MAX_COPIES = 128, MAX_STOP_COPY_BYTES = 1 << 20, MAX_ECHO_BYTES = 32 << 20 };

static void free_completion(void *state) {
    completion *made = state;
    end_job(&made->work);
    for (choice *at = made->choices; at < made->choices + made->count; at++) {
        nb_free(at->own_prompt);
        free(at->text.data);
        free(at->reasoning.data);
        free_events(at->scored);
    }
    free(made);
}

/* Each choice has its own copy of them. */
static void limit_stops(exchange *request, const nb_generate_options *options, size_t choices) {
    size_t bytes = 0;
    for (size_t i = 0; i < options->stop_count; i++)
        bytes += strlen(options->stop[i]);
    if (bytes * choices > MAX_STOP_COPY_BYTES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "stop",
               "%zu bytes of stop strings for each of %zu choices pass the limit of %d MiB", bytes, choices,
               MAX_STOP_COPY_BYTES >> 20);
}

/* Returns whether a stream should end with the usage. */
static bool read_stream_options(exchange *request) {
    static const char *const known[] = {"include_usage", "include_obfuscation", "continuous_usage_stats",
                                        NULL};
    section options = read_section(request, "stream_options", known);
    if (read_flag_in(request, &options, "continuous_usage_stats", false))
        refuse_field(request, &options, "continuous_usage_stats", "is not supported, except as false");
    return read_flag_in(request, &options, "include_usage", false);
}

/* Reads what the two routes share. NULL after any refusal. */
static completion *create_completion(exchange *request, bool chat, size_t prompts,
                                     const nb_generate_options *options) {
    size_t copies = (size_t)read_whole(request, "n", 1, 1, MAX_COPIES), count = prompts * copies;
    if (count > MAX_CHOICES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "n", "%zu choices are wanted; the limit is %d", count,
               MAX_CHOICES);
    bool stream = read_flag(request, "stream", false);
    bool usage = read_stream_options(request);
    limit_stops(request, options, count);
    refuse_fields_of_other_routes(request);
    if (is_refused(request))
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
    for (size_t i = index * made->copies; !is_refused(request) && i < (index + 1) * made->copies; i++) {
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
    if (is_refused(request))
        made->work.abandoned = true;
    else if (made->stream)
        request->next_events = reply_in_events;
    else
        reply_whole(request);
}

void chat_route(exchange *request) {
    nb_prompt prompt = {.size = sizeof prompt};
    read_chat(request, &prompt);
    nb_generate_options options = read_sampling(request, read_max_tokens(request, 0, 1));
    nb_request wishes = {.size = sizeof wishes,
                         .logprobs = read_flag(request, "logprobs", false),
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

static void check_ids(exchange *request, yyjson_val *list) {
    uint32_t vocabulary = nb_model_get_info(request->engine->model)->vocabulary;
    yyjson_arr_iter each = yyjson_arr_iter_with(list);
    for (yyjson_val *id; (id = yyjson_arr_iter_next(&each));)
        if (!yyjson_is_int(id) || yyjson_get_uint(id) >= vocabulary)
            refuse(request, MHD_HTTP_BAD_REQUEST, "prompt",
                   "a token in prompt must be a whole number from 0 to %u", vocabulary - 1);
}

/* Returns how many prompts there are. */
static size_t check_prompts(exchange *request, yyjson_val *given, bool several) {
    if (!several && yyjson_is_arr(given))
        check_ids(request, given);
    else if (!several)
        read_text(request, "prompt");
    size_t count = several ? read_length(request, given, "prompt", MAX_CHOICES) : 1;
    yyjson_arr_iter each = yyjson_arr_iter_with(given);
    for (size_t i = 0; several && i < count; i++) {
        yyjson_val *prompt = yyjson_arr_iter_next(&each);
        if (yyjson_is_arr(prompt))
            check_ids(request, prompt);
        else
            read_text_item(request, "prompt", i, prompt);
    }
    return count;
}

/* `given` has been checked. Free the prompt's ids. */
static nb_prompt read_prompt(exchange *request, yyjson_val *given) {
    if (!yyjson_is_arr(given))
        return (nb_prompt){.size = sizeof(nb_prompt), .text = nb_json_string(given)};
    size_t count = yyjson_arr_size(given);
    int32_t *ids = calloc(count + 1, sizeof *ids);
    yyjson_arr_iter each = yyjson_arr_iter_with(given);
    for (size_t i = 0; ids && i < count; i++)
        ids[i] = yyjson_get_int(yyjson_arr_iter_next(&each));
    if (!ids)
        refuse_for_memory(request);
    return (nb_prompt){.size = sizeof(nb_prompt), .ids = ids, .id_count = count};
}

static void add_prompt(exchange *request, size_t index, yyjson_val *given, nb_generate_options options,
                       nb_request wishes) {
    completion *made = request->state;
    choice *first = &made->choices[index * made->copies];
    nb_prompt prompt = read_prompt(request, given);
    first->prompt = without_bom(prompt.text); /* as the library reads it */
    if (prompt.ids && (made->echo || made->logprobs)) {
        passed(request, nb_detokenize(request->engine->tokenizer, prompt.ids, prompt.id_count,
                                      &first->own_prompt, &first->prompt.length));
        first->prompt.data = first->own_prompt;
    }
    made->echo_bytes += made->echo ? first->prompt.length * made->copies : 0;
    if (made->echo_bytes > MAX_ECHO_BYTES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "echo",
               "the prompts to echo, times n, pass the limit of %d MiB", MAX_ECHO_BYTES >> 20);
    add_choices(request, index, &prompt, options, wishes);
    free((void *)prompt.ids);
}

void completions_route(exchange *request) {
    yyjson_val *given = field_of(request, "prompt");
    bool several = yyjson_is_arr(given) && !yyjson_is_num(yyjson_arr_get_first(given));
    size_t prompts = check_prompts(request, given, several);
    uint32_t max_tokens = read_max_tokens(request, DEFAULT_TEXT_TOKENS, 0);
    bool prompt_only = max_tokens == 0;
    bool wants_none = yyjson_is_false(field_of(request, "logprobs"));
    int64_t top = wants_none ? -1 : read_whole(request, "logprobs", -1, 0, NB_MAX_TOP_LOGPROBS);
    bool echo = read_flag(request, "echo", false);
    nb_generate_options options = read_sampling(request, prompt_only ? 1 : max_tokens);
    nb_request wishes = {.size = sizeof wishes,
                         .logprobs = top >= 0,
                         .prompt_logprobs = top >= 0 && echo,
                         .top_logprobs = top >= 0 ? (uint32_t)top : 0};
    completion *made = create_completion(request, false, prompts, &options);
    if (made) {
        made->logprobs = wishes.logprobs;
        made->echo = echo;
        made->prompt_only = prompt_only;
        yyjson_arr_iter each = yyjson_arr_iter_with(given);
        for (size_t i = 0; !is_refused(request) && i < prompts; i++)
            add_prompt(request, i, several ? yyjson_arr_iter_next(&each) : given, options, wishes);
    }
    free((void *)options.stop);
    reply(request);
}
