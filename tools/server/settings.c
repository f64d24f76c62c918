/* The fields that say what to generate: messages, sampling, and the features that Nibble lacks. */
#include "exchange.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

enum { MOST_MESSAGES = 1 << 16, MOST_STOPS = 256, LONGEST_STOP = 1024, DEFAULT_TOP_K = 40 };

/* Each would change the answer, unless it has one of these values. */
static const struct {
    const char *name, *harmless;
} missing_features[] = {
    {"tools", "[[]]"},
    {"functions", "[[]]"},
    {"tool_choice", "[\"none\", \"auto\"]"},
    {"function_call", "[\"none\", \"auto\"]"},
    {"response_format", "[{\"type\": \"text\"}]"},
    {"logit_bias", "[{}, []]"},
    {"frequency_penalty", "[0]"},
    {"presence_penalty", "[0]"},
    {"best_of", "[1]"},
    {"suffix", "[\"\"]"},
    {"audio", "[]"},
    {"modalities", "[[\"text\"]]"},
    {"web_search_options", "[]"},
    {"verbosity", "[\"medium\"]"},
    {"moderation", "[]"},
    /* Those of other servers. */
    {"grammar", "[\"\"]"},
    {"json_schema", "[]"},
    {"guided_json", "[]"},
    {"guided_regex", "[]"},
    {"guided_choice", "[]"},
    {"guided_grammar", "[]"},
    {"structured_outputs", "[]"},
    {"stop_token_ids", "[[]]"},
    {"allowed_token_ids", "[]"},
    {"bad_words", "[[]]"},
    {"include_stop_str_in_output", "[false]"},
    {"truncate_prompt_tokens", "[]"},
    {"n_predict", "[-1]"},
    {"min_tokens", "[0]"},
    {"use_beam_search", "[false]"},
    {"repetition_penalty", "[1]"},
    {"typical_p", "[1]"},
    {"mirostat", "[0]"},
    {"dry_multiplier", "[0]"},
    {"xtc_probability", "[0]"},
    {"chat_template", "[]"},
    {"add_generation_prompt", "[true]"},
    {"continue_final_message", "[false]"},
};

static bool is_empty(const json_t *list) {
    return !list || (json_is_array(list) && !json_array_size(list));
}

static bool is_among(const json_t *value, const char *list) {
    json_t *items = json_loads(list, 0, NULL);
    bool found = false;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        found |= json_is_number(item) && json_is_number(value)
                     ? json_number_value(item) == json_number_value(value)
                     : json_equal(item, value);
    }
    json_decref(items);
    return found;
}

void refuse_missing_features(exchange *request) {
    for (size_t i = 0; i < sizeof missing_features / sizeof *missing_features; i++) {
        const char *name = missing_features[i].name, *harmless = missing_features[i].harmless;
        const json_t *value = field_of(request->body, name);
        int shown = (int)strlen(harmless) - 2; /* less the brackets */
        if (value && !is_among(value, harmless))
            refuse(request, MHD_HTTP_BAD_REQUEST, name, "%s is not supported%s%.*s", name,
                   shown ? ", except as " : "", shown, harmless + 1);
    }
}

/* Joins a list of parts, and leaves the result in the message, which then owns it. */
static nb_text read_content(exchange *request, json_t *message, size_t index) {
    const json_t *parts = field_of(message, "content");
    if (!json_is_array(parts))
        return read_inner_text(request, parts, "messages", "messages[%zu].content", index);
    char *joined = NULL;
    size_t length = 0;
    FILE *to = open_memstream(&joined, &length);
    bool whole = to != NULL;
    for (size_t i = 0; whole && i < json_array_size(parts); i++) {
        const json_t *value = field_of(json_array_get(parts, i), "text");
        if (!value)
            refuse(request, MHD_HTTP_BAD_REQUEST, "messages",
                   "messages[%zu].content[%zu] has no text; only text parts are supported", index, i);
        nb_text text =
            read_inner_text(request, value, "messages", "messages[%zu].content[%zu].text", index, i);
        whole = (i == 0 || fputc('\n', to) != EOF) && fwrite(text.data, 1, text.length, to) == text.length;
    }
    whole = to && fclose(to) == 0 && whole;
    if (!whole || json_object_set_new(message, "content", json_stringn(joined, length)) != 0)
        refuse_for_memory(request);
    free(joined);
    return read_inner_text(request, field_of(message, "content"), "messages", "messages[%zu].content", index);
}

static nb_message read_message(exchange *request, json_t *message, size_t index) {
    if (!json_is_object(message))
        refuse(request, MHD_HTTP_BAD_REQUEST, "messages",
               "messages[%zu] must be an object with a role and content", index);
    const char *role =
        read_inner_text(request, field_of(message, "role"), "messages", "messages[%zu].role", index).data;
    if (strcmp(role, "developer") == 0) /* OpenAI's newer word, which few templates know */
        role = "system";
    if (strcmp(role, "system") != 0 && strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0)
        refuse(request, MHD_HTTP_BAD_REQUEST, "messages",
               "messages[%zu].role must be system, developer, user or assistant; tools are not supported",
               index);
    if (!is_empty(field_of(message, "tool_calls")) || field_of(message, "function_call"))
        refuse(request, MHD_HTTP_BAD_REQUEST, "messages",
               "messages[%zu] calls a tool; tools are not supported", index);
    return (nb_message){role, read_content(request, message, index)};
}

static nb_thinking read_thinking(exchange *request) {
    const json_t *variables = field_of(request->body, "chat_template_kwargs");
    bool given = field_of(variables, "enable_thinking") != NULL;
    if (variables && (!json_is_object(variables) || json_object_size(variables) > given))
        refuse(request, MHD_HTTP_BAD_REQUEST, "chat_template_kwargs",
               "chat_template_kwargs must be an object with no more than enable_thinking");
    const char *effort =
        field_of(request->body, "reasoning_effort") ? read_text(request, "reasoning_effort").data : NULL;
    if (effort && strcmp(effort, "none") != 0 && strcmp(effort, "medium") != 0)
        refuse(request, MHD_HTTP_BAD_REQUEST, "reasoning_effort",
               "reasoning_effort must be none or medium, which turn thinking off and on; it has no other "
               "levels");
    if (!given && !effort)
        return NB_THINKING_DEFAULT;
    bool thinks = read_flag(request, variables, "enable_thinking", effort && strcmp(effort, "none") != 0);
    return thinks ? NB_THINKING_ON : NB_THINKING_OFF;
}

void read_chat(exchange *request, nb_prompt *prompt) {
    const json_t *list = field_of(request->body, "messages");
    size_t count = read_length(request, list, "messages", MOST_MESSAGES);
    nb_message *messages = calloc(count + 1, sizeof *messages);
    for (size_t i = 0; messages && i < count; i++)
        messages[i] = read_message(request, json_array_get(list, i), i);
    if (!messages)
        refuse_for_memory(request);
    prompt->messages = messages;
    prompt->message_count = count;
    prompt->thinking = read_thinking(request);
}

static void read_stops(exchange *request, nb_generate_options *options) {
    const json_t *given = field_of(request->body, "stop");
    size_t count = is_empty(given)        ? 0
                   : json_is_array(given) ? read_length(request, given, "stop", MOST_STOPS)
                                          : 1;
    const char **stops = calloc(count + 1, sizeof *stops);
    for (size_t i = 0; stops && i < count; i++) {
        nb_text stop = read_text_item(request, "stop", i);
        if (strlen(stop.data) != stop.length)
            refuse(request, MHD_HTTP_BAD_REQUEST, "stop", "a stop string may not hold a NUL");
        if (stop.length > LONGEST_STOP)
            refuse(request, MHD_HTTP_BAD_REQUEST, "stop", "a stop string has %zu bytes; the limit is %d",
                   stop.length, LONGEST_STOP);
        if (stop.length)
            stops[options->stop_count++] = stop.data;
    }
    if (!stops)
        refuse_for_memory(request);
    options->stop = stops;
}

nb_generate_options read_sampling(exchange *request, uint32_t max_tokens) {
    int64_t seed = read_whole(request, "seed", -1, INT64_MIN, INT64_MAX);
    if (seed == -1 && getrandom(&seed, sizeof seed, 0) != sizeof seed)
        refuse(request, MHD_HTTP_INTERNAL_SERVER_ERROR, NULL, "the system gave no random seed");
    int64_t top_k = read_whole(request, "top_k", DEFAULT_TOP_K, -1, UINT32_MAX);
    nb_generate_options options = {.size = sizeof options,
                                   .max_tokens = max_tokens,
                                   .temperature = (float)read_real(request, "temperature", 1, 0, 100),
                                   .top_k = top_k < 0 ? 0 : (uint32_t)top_k,
                                   .top_p = (float)read_real(request, "top_p", 1, 0, 1),
                                   .min_p = (float)read_real(request, "min_p", 0, 0, 1),
                                   .repeat_penalty = (float)read_real(request, "repeat_penalty", 1, 0, 100),
                                   .ignore_eos = read_flag(request, request->body, "ignore_eos", false),
                                   .seed = (uint64_t)seed};
    if (options.top_p < FLT_MIN) /* to the engine, 0 is no limit */
        options.temperature = 0;
    read_stops(request, &options);
    return options;
}
