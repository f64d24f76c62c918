/* The fields that say how to generate, and whose cached tokens may be reused. */
#include "fields.h"

#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 1024, NO_MAX_TOKENS = -1, MAX_BIAS = 100, MAX_PENALTY = 2 };

static void fill_at_random(exchange *request, void *bytes, size_t count) {
    if (getrandom(bytes, count, 0) != (ssize_t)count)
        refuse(request, MHD_HTTP_INTERNAL_SERVER_ERROR, NULL, "the system gave no random numbers");
}

uint32_t read_max_tokens(exchange *request, uint32_t otherwise, uint32_t min) {
    static const char *const names[] = {"max_tokens",     "max_completion_tokens",
                                        "max_new_tokens", "max_output_tokens",
                                        "n_predict",      "num_predict"};
    uint32_t lowest = UINT32_MAX;
    bool given = false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        yyjson_val *value = field_of(request, names[i]);
        given |= value != NULL;
        if (!value || yyjson_get_num(value) == NO_MAX_TOKENS || yyjson_get_num(value) > UINT32_MAX)
            continue;
        uint32_t limit = (uint32_t)read_whole(request, names[i], min, min, UINT32_MAX);
        if (limit < lowest)
            lowest = limit;
    }
    if (given)
        return lowest;
    uint32_t published = request->engine->sampling.max_tokens;
    return published ? published : otherwise;
}

static void read_stops(exchange *request, nb_generate_options *options) {
    const char *name = request->route == MESSAGES ? "stop_sequences" : "stop";
    yyjson_val *given = field_of(request, name);
    bool is_list = yyjson_is_arr(given);
    if (!given || (is_list && !yyjson_arr_size(given)))
        return;
    size_t count = is_list ? read_length(request, given, name, MAX_STOPS) : 1;
    const char **stops = allocate(request, count, sizeof *stops);
    yyjson_arr_iter each = yyjson_arr_iter_with(given);
    for (size_t i = 0; stops && i < count; i++) {
        nb_text stop = is_list ? read_text_item(request, name, i, yyjson_arr_iter_next(&each))
                               : read_text(request, name);
        if (strlen(stop.data) != stop.length)
            refuse(request, MHD_HTTP_BAD_REQUEST, name, "a stop string may not hold a NUL");
        if (stop.length > MAX_STOP_BYTES)
            refuse(request, MHD_HTTP_BAD_REQUEST, name, "a stop string has %zu bytes; the limit is %d",
                   stop.length, MAX_STOP_BYTES);
        if (stop.length)
            stops[options->stop_count++] = stop.data;
    }
    options->stop = stops;
}

/* The id may be a number, or the digits of one. A bias of false, which is llama-server's, bans the token. */
static nb_logit_bias read_bias(exchange *request, yyjson_val *token, yyjson_val *bias) {
    uint32_t vocabulary = nb_model_get_info(request->engine->model)->vocabulary;
    nb_text digits = nb_json_string(token);
    uint64_t id = yyjson_is_uint(token) ? yyjson_get_uint(token) : UINT64_MAX;
    if (digits.length && strspn(digits.data, "0123456789") == digits.length)
        id = strtoull(digits.data, NULL, 10);
    if (id >= vocabulary)
        refuse(request, MHD_HTTP_BAD_REQUEST, "logit_bias",
               "a token in logit_bias must be an id from 0 to %u; /tokenize gives the ids of a text",
               vocabulary - 1);
    bool bans = yyjson_is_false(bias);
    if (!bans && !(yyjson_is_num(bias) && fabs(yyjson_get_num(bias)) <= MAX_BIAS))
        refuse(request, MHD_HTTP_BAD_REQUEST, "logit_bias",
               "a bias in logit_bias must be a number from -%d to %d, or false", MAX_BIAS, MAX_BIAS);
    if (is_refused(request))
        return (nb_logit_bias){0};
    return (nb_logit_bias){(int32_t)id, bans ? -INFINITY : (float)yyjson_get_num(bias)};
}

/* OpenAI's object, or llama-server's list of pairs. */
static void read_biases(exchange *request, nb_generate_options *options) {
    yyjson_val *given = field_of(request, "logit_bias");
    if (given && !yyjson_is_ctn(given))
        refuse(request, MHD_HTTP_BAD_REQUEST, "logit_bias", "logit_bias must be an object of ids and biases");
    size_t count = yyjson_is_ctn(given) ? yyjson_get_len(given) : 0;
    nb_logit_bias *biases = count ? allocate(request, count, sizeof *biases) : NULL;
    if (!biases)
        return;
    yyjson_obj_iter keys = yyjson_obj_iter_with(given);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        biases[options->logit_bias_count++] = read_bias(request, key, yyjson_obj_iter_get_val(key));
    yyjson_arr_iter pairs = yyjson_arr_iter_with(given);
    for (yyjson_val *pair; (pair = yyjson_arr_iter_next(&pairs));) {
        if (yyjson_arr_size(pair) != 2)
            refuse(request, MHD_HTTP_BAD_REQUEST, "logit_bias", "an item of logit_bias must be [id, bias]");
        biases[options->logit_bias_count++] =
            read_bias(request, yyjson_arr_get(pair, 0), yyjson_arr_get(pair, 1));
    }
    options->logit_biases = biases;
}

static uint64_t read_seed(exchange *request) {
    int64_t seed = read_whole(request, "seed", -1, INT64_MIN, INT64_MAX);
    if (seed == -1)
        fill_at_random(request, &seed, sizeof seed);
    return (uint64_t)seed;
}

static float read_temperature(exchange *request, float published) {
    bool samples = read_flag(request, "do_sample", published > 0);
    float temperature =
        (float)read_real(request, "temperature", samples && published == 0 ? 1 : published, 0, 100);
    bool is_greedy = !samples && field_of(request, "do_sample");
    return is_greedy ? 0 : temperature;
}

/* transformers' repetition_penalty falls on the whole context, so only its 1 can be honoured: no penalty. */
static float read_penalty(exchange *request, float published) {
    bool is_turned_off = field_of(request, "repetition_penalty") != NULL;
    return (float)read_real(request, "repeat_penalty", is_turned_off ? 1 : published, 0, 100);
}

void read_sampling(exchange *request, nb_generate_options *options) {
    options->seed = read_seed(request);
    options->temperature = read_temperature(request, options->temperature);
    int64_t top_k = read_whole(request, "top_k", options->top_k, -1, UINT32_MAX);
    options->top_k = top_k < 0 ? 0 : (uint32_t)top_k;
    options->top_p = nb_given_top_p((float)read_real(request, "top_p", options->top_p, 0, 1));
    options->min_p = (float)read_real(request, "min_p", options->min_p, 0, 1);
    options->repeat_penalty = read_penalty(request, options->repeat_penalty);
    options->presence_penalty =
        (float)read_real(request, "presence_penalty", options->presence_penalty, -MAX_PENALTY, MAX_PENALTY);
    options->frequency_penalty =
        (float)read_real(request, "frequency_penalty", options->frequency_penalty, -MAX_PENALTY, MAX_PENALTY);
    options->ignore_eos = read_flag(request, "ignore_eos", false);
    read_biases(request, options);
    read_stops(request, options);
}

void read_scope_part(exchange *request, const section *in, const char *name, digest *part) {
    if (field_in(request, in, name) && !take_digest(read_text_in(request, in, name), part))
        refuse_for_memory(request);
}

void read_cache_scope(exchange *request) {
    cache_scope *scope = &request->scope;
    section body = body_of(request);
    read_scope_part(request, &body, "user", &scope->user);
    read_scope_part(request, &body, "safety_identifier", &scope->safety_identifier);
    read_scope_part(request, &body, "cache_salt", &scope->cache_salt);
    read_scope_part(request, &body, "prompt_cache_key", &scope->prompt_cache_key);
    if (!read_flag(request, "cache_prompt", true))
        fill_at_random(request, &scope->cache_salt, sizeof scope->cache_salt);
}
