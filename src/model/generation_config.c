#include "model/generation_config.h"

#include "base/error.h"
#include "base/numbers.h"

#include <float.h>
#include <math.h>

typedef struct reader {
    const nb_metadata *metadata;
    uint32_t vocabulary;
    nb_arena *arena;
    nb_buffer biases; /* of nb_sequence_bias */
} reader;

static nb_status read_number(const reader *in, const char *key, float min, float max, double *result) {
    if (!nb_metadata_find(in->metadata, key))
        return NB_OK;
    float value = 0;
    NB_TRY(nb_metadata_get_f32(in->metadata, key, &value));
    if (value < min || value > max)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is out of range", key);
    *result = value;
    return NB_OK;
}

static nb_status read_sampling(const reader *in, nb_generation_config *config) {
    NB_TRY(read_number(in, NB_KEY_TEMPERATURE, 0, FLT_MAX, &config->temperature));
    NB_TRY(read_number(in, NB_KEY_TOP_K, -1, 0x1p31F, &config->top_k));
    NB_TRY(read_number(in, NB_KEY_TOP_P, 0, 1, &config->top_p));
    NB_TRY(read_number(in, NB_KEY_MIN_P, 0, 1, &config->min_p));
    NB_TRY(read_number(in, NB_KEY_PENALTY, 0, FLT_MAX, &config->repeat_penalty));
    NB_TRY(read_number(in, NB_KEY_PENALTY_WINDOW, -1, 0x1p31F, &config->penalty_window));
    if (config->top_k < 0) /* no limit */
        config->top_k = 0;
    config->top_p = nb_given_top_p((float)config->top_p);
    if (config->penalty_window < 0) /* the whole context */
        config->penalty_window = UINT32_MAX;
    /* A filter is published for sampling. Gemma 3 publishes two, and leaves the temperature at 1 unsaid. */
    bool filters = config->top_k > 0 || config->top_p < 1 || config->min_p > 0;
    if (filters && isnan(config->temperature))
        config->temperature = 1;
    return NB_OK;
}

/* An absent key gives an empty list. */
static nb_status read_list(const reader *in, const char *key, bool of_strings, nb_value *list) {
    const nb_value *found = nb_metadata_find(in->metadata, key);
    if (found && (!found->is_array || (found->type == NB_VALUE_STRING) != of_strings))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a list of %s", key, of_strings ? "strings" : "numbers");
    if (found && found->count > NB_MAX_STRINGS)
        return NB_FAIL(NB_ERROR_LIMIT, "%s has more than %d items", key, NB_MAX_STRINGS);
    *list = found ? *found : (nb_value){0};
    return NB_OK;
}

/* An id outside the vocabulary becomes -1. */
static nb_status read_tokens(const reader *in, const char *key, int32_t **tokens, size_t *count) {
    nb_value list;
    NB_TRY(read_list(in, key, false, &list));
    *count = list.count;
    *tokens = nb_arena_array(in->arena, list.count, sizeof **tokens);
    for (size_t i = 0; *tokens && i < list.count; i++) {
        double id = nb_value_number(&list, i);
        (*tokens)[i] = nb_is_u32(id) && id < in->vocabulary ? (int32_t)id : -1;
    }
    return *tokens ? NB_OK : NB_ERROR_MEMORY;
}

/* A token that the model lacks needs no rule. */
static nb_status add_bias(reader *in, nb_sequence_bias rule) {
    return rule.tokens[rule.length - 1] < 0 ? NB_OK : nb_buffer_append(&in->biases, &rule, sizeof rule);
}

static nb_status read_suppressed(reader *in, const char *key, bool first_only) {
    int32_t *tokens;
    size_t count;
    NB_TRY(read_tokens(in, key, &tokens, &count));
    for (size_t i = 0; i < count; i++)
        NB_TRY(add_bias(in, (nb_sequence_bias){&tokens[i], 1, NB_BANNED, first_only}));
    return NB_OK;
}

static nb_status read_sequences(reader *in) {
    int32_t *tokens;
    size_t left;
    nb_value lengths, biases;
    NB_TRY(read_tokens(in, NB_KEY_BIAS_TOKENS, &tokens, &left));
    NB_TRY(read_list(in, NB_KEY_BIAS_LENGTHS, false, &lengths));
    NB_TRY(read_list(in, NB_KEY_BIASES, false, &biases));
    for (size_t i = 0; i < lengths.count; i++) {
        double length = nb_value_number(&lengths, i);
        double bias = i < biases.count ? nb_value_number(&biases, i) : NAN;
        if (!(length >= 1 && length <= (double)left && fabs(bias) <= FLT_MAX))
            return NB_FAIL(NB_ERROR_FORMAT, NB_KEY_BIAS_LENGTHS " does not match the tokens and the biases");
        NB_TRY(add_bias(in, (nb_sequence_bias){tokens, (uint32_t)length, (float)bias, false}));
        tokens += (size_t)length;
        left -= (size_t)length;
    }
    return NB_OK;
}

static nb_status read_biases(reader *in, nb_generation_config *config) {
    NB_TRY(read_sequences(in));
    NB_TRY(read_suppressed(in, NB_KEY_SUPPRESSED, false));
    NB_TRY(read_suppressed(in, NB_KEY_BEGIN_SUPPRESSED, true));
    config->biases = (const void *)nb_arena_string(in->arena, in->biases.data, in->biases.length);
    config->bias_count = in->biases.length / sizeof *config->biases;
    return config->biases ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status read_stops(const reader *in, nb_generation_config *config) {
    nb_value list;
    NB_TRY(read_list(in, NB_KEY_STOP_STRINGS, true, &list));
    const char **stops = nb_arena_array(in->arena, list.count, sizeof *stops);
    if (!stops)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < list.count; i++) {
        nb_text stop = ((const nb_text *)list.items)[i];
        if (!stop.length || memchr(stop.data, 0, stop.length))
            return NB_FAIL(NB_ERROR_FORMAT, "one of the model's stop_strings is empty or holds a NUL");
        stops[i] = nb_arena_string(in->arena, stop.data, stop.length);
        if (!stops[i])
            return NB_ERROR_MEMORY;
    }
    config->stops = stops;
    config->stop_count = list.count;
    return NB_OK;
}

static nb_status read_refusals(const reader *in, nb_generation_config *config) {
    double xtc = 0, mirostat = 0;
    NB_TRY(read_number(in, "general.sampling.xtc_probability", 0, 1, &xtc));
    NB_TRY(read_number(in, "general.sampling.mirostat", 0, FLT_MAX, &mirostat));
    if (xtc > 0)
        config->sampling_refusal = "general.sampling.xtc_probability is not supported";
    if (mirostat > 0)
        config->sampling_refusal = "general.sampling.mirostat is not supported";
    if (nb_metadata_find(in->metadata, "general.sampling.sequence"))
        config->sampling_refusal = "general.sampling.sequence is not supported";
    NB_TRY(
        nb_metadata_copy_text(in->metadata, NB_KEY_SAMPLING_REFUSAL, in->arena, &config->sampling_refusal));
    return nb_metadata_copy_text(in->metadata, NB_KEY_GENERATION_REFUSAL, in->arena, &config->refusal);
}

static nb_status read_all(reader *in, nb_generation_config *config) {
    NB_TRY(read_sampling(in, config));
    NB_TRY(nb_metadata_get_u32(in->metadata, NB_KEY_MIN_NEW_TOKENS, &config->min_new_tokens));
    NB_TRY(nb_metadata_get_u32(in->metadata, NB_KEY_MAX_NEW_TOKENS, &config->max_new_tokens));
    NB_TRY(nb_metadata_get_u32(in->metadata, NB_KEY_MIN_LENGTH, &config->min_length));
    NB_TRY(nb_metadata_get_u32(in->metadata, NB_KEY_MAX_LENGTH, &config->max_length));
    NB_TRY(nb_metadata_get_u32(in->metadata, NB_KEY_NO_REPEAT, &config->no_repeat_ngram_size));
    NB_TRY(read_biases(in, config));
    NB_TRY(read_stops(in, config));
    return read_refusals(in, config);
}

nb_status nb_generation_config_read(const nb_metadata *metadata, uint32_t vocabulary, nb_arena *arena,
                                    nb_generation_config *config) {
    *config = (nb_generation_config){.temperature = NAN,
                                     .top_k = NAN,
                                     .top_p = NAN,
                                     .min_p = NAN,
                                     .repeat_penalty = NAN,
                                     .penalty_window = NAN};
    reader in = {metadata, vocabulary, arena, {0}};
    nb_status status = read_all(&in, config);
    nb_buffer_free(&in.biases);
    if (status == NB_OK || status == NB_ERROR_MEMORY)
        return status;
    config->refusal = nb_arena_format(arena, "%s", nb_error_message());
    return config->refusal ? NB_OK : NB_ERROR_MEMORY;
}

void nb_generation_config_apply(const nb_generation_config *config, nb_generate_options *options) {
    if (!isnan(config->temperature))
        options->temperature = (float)config->temperature;
    if (!isnan(config->top_k))
        options->top_k = (uint32_t)config->top_k;
    if (!isnan(config->top_p))
        options->top_p = (float)config->top_p;
    if (!isnan(config->min_p))
        options->min_p = (float)config->min_p;
    if (!isnan(config->repeat_penalty))
        options->repeat_penalty = (float)config->repeat_penalty;
    if (!options->max_tokens)
        options->max_tokens = config->max_new_tokens;
}

nb_status nb_generation_config_check(const nb_generation_config *config, const nb_generate_options *options) {
    if (config->refusal)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s; to generate, take that out of a copy of the model",
                       config->refusal);
    if (config->sampling_refusal && options->temperature > 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s; use temperature 0, or take that out of a copy of the model",
                       config->sampling_refusal);
    return NB_OK;
}

float nb_given_top_p(float top_p) {
    return top_p >= 0 && top_p < FLT_MIN ? FLT_MIN : top_p;
}
