#include "completion.h"
#include "routes.h"

#include "server/request/fields.h"

enum { DEFAULT_TEXT_TOKENS = 16, MAX_COPIES = 128, MAX_STOP_COPY_BYTES = 1 << 20, MAX_ECHO_BYTES = 32 << 20 };

/* ---- What the two routes share ---- */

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

/* Call it once the prompts are counted. NULL after any refusal. */
static completion *read_completion(exchange *request, generation *run) {
    read_sampling(request, &run->options);
    read_constraint(request, run);
    run->copies = (size_t)read_whole(request, "n", 1, 1, MAX_COPIES);
    run->stream = read_flag(request, "stream", false);
    bool stream_usage = read_stream_options(request);
    size_t count = run->prompt_count * run->copies;
    if (count > MAX_CHOICES)
        refuse(request, MHD_HTTP_BAD_REQUEST, "n", "%zu choices are wanted; the limit is %d", count,
               MAX_CHOICES);
    limit_stops(request, &run->options, count);
    completion *made = run->user = allocate(request, 1, sizeof *made);
    if (is_refused(request))
        return NULL;
    *made = (completion){.stream_usage = stream_usage, .choices = allocate(request, count, sizeof(choice))};
    return made->choices ? made : NULL;
}

/* ---- Chats ---- */

void chat_route(exchange *request) {
    generation *run = new_generation(request, &completion_writer);
    if (!run)
        return;
    read_messages(request, run->prompts);
    read_continuation(request, run->prompts);
    read_thinking(request, run);
    read_tools(request, run);
    run->options.max_tokens = read_max_tokens(request, 0, 1);
    run->wishes.logprobs = read_flag(request, "logprobs", false);
    run->wishes.top_logprobs = (uint32_t)read_whole(request, "top_logprobs", 0, 0, NB_MAX_TOP_LOGPROBS);
    if (run->wishes.top_logprobs && !run->wishes.logprobs)
        refuse(request, MHD_HTTP_BAD_REQUEST, "top_logprobs", "top_logprobs needs logprobs to be true");
    completion *made = read_completion(request, run);
    if (!made)
        return;
    made->has_functions = has_functions(request);
    run_generation(request, run);
}

/* ---- Text ---- */

static void read_prompts(exchange *request, generation *run) {
    yyjson_val *given = field_of(request, "prompt");
    bool several = yyjson_is_arr(given) && !yyjson_is_num(yyjson_arr_get_first(given));
    run->prompt_count = several ? read_length(request, given, "prompt", MAX_CHOICES) : 1;
    run->prompts = allocate(request, run->prompt_count, sizeof *run->prompts);
    yyjson_arr_iter each = yyjson_arr_iter_with(given);
    for (size_t i = 0; run->prompts && i < run->prompt_count; i++) {
        yyjson_val *item = several ? yyjson_arr_iter_next(&each) : given;
        nb_prompt *prompt = &run->prompts[i];
        prompt->size = sizeof *prompt;
        if (yyjson_is_arr(item))
            prompt->ids = read_ids(request, "prompt", item, &prompt->id_count);
        else
            prompt->text =
                several ? read_text_item(request, "prompt", i, item) : read_text(request, "prompt");
    }
}

/* As the library reads it. */
static nb_text text_of_prompt(exchange *request, const nb_prompt *prompt) {
    return prompt->ids ? text_of_ids(request, prompt->ids, prompt->id_count, false)
                       : without_bom(prompt->text);
}

static void keep_prompt_texts(exchange *request, const generation *run, const completion *made) {
    size_t bytes = 0;
    for (size_t i = 0; i < run->prompt_count && !is_refused(request); i++) {
        nb_text text = text_of_prompt(request, &run->prompts[i]);
        for (size_t copy = 0; copy < run->copies; copy++)
            made->choices[i * run->copies + copy] = (choice){.prompt = text, .place = {.rest = text}};
        bytes += text.length * run->copies;
        if (made->echo && bytes > MAX_ECHO_BYTES)
            refuse(request, MHD_HTTP_BAD_REQUEST, "echo",
                   "the prompts to echo, times n, pass the limit of %d MiB", MAX_ECHO_BYTES >> 20);
    }
}

void completions_route(exchange *request) {
    generation *run = new_generation(request, &completion_writer);
    if (!run)
        return;
    read_prompts(request, run);
    uint32_t max_tokens = read_max_tokens(request, DEFAULT_TEXT_TOKENS, 0);
    run->prompt_only = max_tokens == 0;
    run->options.max_tokens = run->prompt_only ? 1 : max_tokens;
    bool wants_none = yyjson_is_false(field_of(request, "logprobs"));
    int64_t top = wants_none ? -1 : read_whole(request, "logprobs", -1, 0, NB_MAX_TOP_LOGPROBS);
    bool echo = read_flag(request, "echo", false);
    run->wishes.logprobs = top >= 0;
    run->wishes.prompt_logprobs = top >= 0 && echo;
    run->wishes.top_logprobs = top >= 0 ? (uint32_t)top : 0;
    completion *made = read_completion(request, run);
    if (!made)
        return;
    made->echo = echo;
    if (echo || run->wishes.logprobs)
        keep_prompt_texts(request, run, made);
    run_generation(request, run);
}
