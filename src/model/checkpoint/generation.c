/* A checkpoint's generation settings, as the keys of generation_config.h. Those of transformers that are in
 * no table here change no answer: they are about caches, outputs and draft models, or count only for beams.
 */
#include "model/checkpoint/checkpoint.h"

#include "format/json.h"
#include "model/generation_config.h"

#include <float.h>
#include <math.h>

typedef struct conversion {
    const char *file;
    yyjson_val *settings;
    yyjson_val *fallback; /* a multimodal config.json's text part, or NULL */
    nb_metadata *metadata;
    nb_buffer tokens, lengths, biases; /* of the biased sequences */
} conversion;

static yyjson_val *find(const conversion *job, const char *name) {
    yyjson_val *value = nb_config_find(job->settings, name);
    return value ? value : nb_config_find(job->fallback, name);
}

static nb_status refuse(const conversion *job, const char *name, const char *wanted) {
    return NB_FAIL(NB_ERROR_FORMAT, "%s in %s is not %s", name, job->file, wanted);
}

static bool is_count(yyjson_val *value) {
    double number = yyjson_get_num(value);
    return yyjson_is_num(value) && nb_is_u32(number) && number <= INT32_MAX;
}

/* False, an empty list and the number `neutral` ask for nothing. */
static bool asks(yyjson_val *value, double neutral) {
    if (yyjson_is_num(value))
        return yyjson_get_num(value) != neutral;
    return value && !yyjson_is_false(value) && !(yyjson_is_arr(value) && !yyjson_arr_size(value));
}

static nb_status add_refusals(const conversion *job) {
    static const struct {
        const char *name;
        double neutral;
        bool sampling_only;
    } unsupported[] = {
        {"num_beams", 1, false},
        {"penalty_alpha", 0, false},
        {"dola_layers", NAN, false},
        {"guidance_scale", 1, false},
        {"constraints", NAN, false},
        {"force_words_ids", NAN, false},
        {"forced_bos_token_id", NAN, false},
        {"forced_eos_token_id", NAN, false},
        {"force_bos_token_to_be_generated", 0, false},
        {"exponential_decay_length_penalty", NAN, false},
        {"encoder_repetition_penalty", 1, false},
        {"encoder_no_repeat_ngram_size", 0, false},
        {"token_healing", 0, false},
        {"watermarking_config", NAN, false},
        {"max_time", NAN, false},
        {"typical_p", 1, true},
        {"top_h", NAN, true},
        {"epsilon_cutoff", 0, true},
        {"eta_cutoff", 0, true},
    };
    for (size_t i = 0; i < NB_COUNT(unsupported); i++) {
        if (!asks(find(job, unsupported[i].name), unsupported[i].neutral))
            continue;
        nb_name message = nb_name_of("%s in %s is not supported", unsupported[i].name, job->file);
        const char *key = unsupported[i].sampling_only ? NB_KEY_SAMPLING_REFUSAL : NB_KEY_GENERATION_REFUSAL;
        NB_TRY(nb_metadata_add_text(job->metadata, key, nb_text_of(message.text)));
    }
    return NB_OK;
}

static nb_status add_real(const conversion *job, const char *name, const char *key, double max) {
    yyjson_val *value = find(job, name);
    double number = yyjson_get_num(value);
    if (value && !(yyjson_is_num(value) && number >= 0 && number <= max))
        return refuse(job, name, max == 1 ? "a number from 0 to 1" : "a number from 0 up");
    return value ? nb_metadata_add_f32(job->metadata, key, (float)number) : NB_OK;
}

static nb_status add_count(const conversion *job, const char *name, const char *key) {
    yyjson_val *value = find(job, name);
    /* Python's ways to say no limit, such as int(1e30) and Infinity, are past any context or vocabulary. */
    double count = fmin(yyjson_get_num(value), INT32_MAX);
    if (value && !is_count(value) && !(yyjson_get_num(value) > INT32_MAX))
        return refuse(job, name, "a whole number from 0 up");
    return value ? nb_metadata_add_u32(job->metadata, key, (uint32_t)count) : NB_OK;
}

/* With do_sample, what the file leaves out is neutral. That goes for top_k too: transformers' 50 is a
 * setting of that library, which the model's makers did not publish. */
static nb_status add_neutral_sampling(nb_metadata *metadata) {
    NB_TRY(nb_metadata_add_f32(metadata, NB_KEY_TEMPERATURE, 1));
    NB_TRY(nb_metadata_add_u32(metadata, NB_KEY_TOP_K, 0));
    NB_TRY(nb_metadata_add_f32(metadata, NB_KEY_TOP_P, 1));
    return nb_metadata_add_f32(metadata, NB_KEY_MIN_P, 0);
}

static nb_status add_sampling(const conversion *job, uint32_t context) {
    yyjson_val *samples = find(job, "do_sample");
    if (samples && !yyjson_is_bool(samples))
        return refuse(job, "do_sample", "true or false");
    if (yyjson_is_true(samples))
        NB_TRY(add_neutral_sampling(job->metadata));
    NB_TRY(add_real(job, "temperature", NB_KEY_TEMPERATURE, FLT_MAX));
    if (yyjson_is_false(samples))
        NB_TRY(nb_metadata_add_f32(job->metadata, NB_KEY_TEMPERATURE, 0));
    if (yyjson_get_num(find(job, "top_k")) != -1) /* vLLM's way to say no limit */
        NB_TRY(add_count(job, "top_k", NB_KEY_TOP_K));
    NB_TRY(add_real(job, "top_p", NB_KEY_TOP_P, 1));
    NB_TRY(add_real(job, "min_p", NB_KEY_MIN_P, 1));
    NB_TRY(add_real(job, "repetition_penalty", NB_KEY_PENALTY, FLT_MAX));
    /* transformers penalises every token so far. */
    return asks(find(job, "repetition_penalty"), 1)
               ? nb_metadata_add_u32(job->metadata, NB_KEY_PENALTY_WINDOW, context)
               : NB_OK;
}

static nb_status add_lengths(const conversion *job) {
    enum { SAVED_BY_DEFAULT = 20 }; /* the max_length that transformers 4 writes into whole configurations */
    NB_TRY(add_count(job, "no_repeat_ngram_size", NB_KEY_NO_REPEAT));
    NB_TRY(add_count(job, "min_new_tokens", NB_KEY_MIN_NEW_TOKENS));
    NB_TRY(add_count(job, "max_new_tokens", NB_KEY_MAX_NEW_TOKENS));
    if (!find(job, "min_new_tokens"))
        NB_TRY(add_count(job, "min_length", NB_KEY_MIN_LENGTH));
    bool limits = !find(job, "max_new_tokens") && asks(find(job, "max_length"), SAVED_BY_DEFAULT);
    return limits ? add_count(job, "max_length", NB_KEY_MAX_LENGTH) : NB_OK;
}

/* An empty list is left out: the gguf package cannot write one back. */
static nb_status add_list(const conversion *job, const char *key, nb_value_type type,
                          const nb_buffer *items) {
    if (!items->length)
        return NB_OK;
    const char *copy = nb_arena_string(&job->metadata->arena, items->data, items->length);
    nb_value list = {key, type, true, items->length / nb_value_item_bytes(type), copy};
    return copy ? nb_metadata_add(job->metadata, list) : NB_ERROR_MEMORY;
}

static nb_status append_tokens(conversion *job, const char *name, yyjson_val *list) {
    if (!yyjson_is_arr(list))
        return refuse(job, name, "made of lists of token ids");
    size_t index, count;
    yyjson_val *item;
    yyjson_arr_foreach (list, index, count, item) {
        if (!is_count(item))
            return refuse(job, name, "made of token ids");
        int32_t id = (int32_t)yyjson_get_num(item);
        NB_TRY(nb_buffer_append(&job->tokens, &id, sizeof id));
    }
    return NB_OK;
}

static nb_status add_suppressed(conversion *job, const char *name, const char *key) {
    yyjson_val *list = find(job, name);
    if (list)
        NB_TRY(append_tokens(job, name, list));
    NB_TRY(add_list(job, key, NB_VALUE_I32, &job->tokens));
    job->tokens.length = 0;
    return NB_OK;
}

static nb_status append_sequence(conversion *job, const char *name, yyjson_val *tokens, float bias) {
    NB_TRY(append_tokens(job, name, tokens));
    uint32_t length = (uint32_t)yyjson_arr_size(tokens);
    if (!length)
        return refuse(job, name, "free of empty lists");
    NB_TRY(nb_buffer_append(&job->lengths, &length, sizeof length));
    return nb_buffer_append(&job->biases, &bias, sizeof bias);
}

/* transformers does not let bad_words_ids ban the end of a turn. */
static bool is_end_token(yyjson_val *word, yyjson_val *ends) {
    enum { MAX_END_TOKENS = 256 };
    yyjson_val *token = yyjson_arr_size(word) == 1 ? yyjson_arr_get_first(word) : NULL;
    bool found = yyjson_equals(token, ends);
    yyjson_arr_iter items = yyjson_arr_iter_with(ends);
    for (size_t i = 0; i < NB_MIN(yyjson_arr_size(ends), MAX_END_TOKENS); i++)
        found |= yyjson_equals(token, yyjson_arr_iter_next(&items));
    return found;
}

static nb_status add_sequences(conversion *job) {
    yyjson_val *biased = find(job, "sequence_bias"), *banned = find(job, "bad_words_ids");
    yyjson_val *ends = find(job, "eos_token_id"), *item;
    size_t index, count;
    if (biased && !yyjson_is_arr(biased))
        return refuse(job, "sequence_bias", "a list");
    if (banned && !yyjson_is_arr(banned))
        return refuse(job, "bad_words_ids", "a list");
    yyjson_arr_foreach (biased, index, count, item) {
        yyjson_val *bias = yyjson_arr_get(item, 1);
        if (yyjson_arr_size(item) != 2 || !yyjson_is_num(bias) || isnan(yyjson_get_num(bias)))
            return refuse(job, "sequence_bias", "made of pairs of token ids and a number");
        double finite = fmin(fmax(yyjson_get_num(bias), NB_BANNED), FLT_MAX);
        NB_TRY(append_sequence(job, "sequence_bias", yyjson_arr_get_first(item), (float)finite));
    }
    yyjson_arr_foreach (banned, index, count, item) {
        if (!is_end_token(item, ends))
            NB_TRY(append_sequence(job, "bad_words_ids", item, NB_BANNED));
    }
    NB_TRY(add_list(job, NB_KEY_BIAS_TOKENS, NB_VALUE_I32, &job->tokens));
    NB_TRY(add_list(job, NB_KEY_BIAS_LENGTHS, NB_VALUE_U32, &job->lengths));
    return add_list(job, NB_KEY_BIASES, NB_VALUE_F32, &job->biases);
}

/* One string, or a list of them. */
static nb_status add_stop_strings(const conversion *job) {
    yyjson_val *setting = find(job, "stop_strings");
    size_t count = yyjson_is_arr(setting) ? yyjson_arr_size(setting) : setting != NULL;
    if (!count)
        return NB_OK;
    nb_text *stops = nb_arena_array(&job->metadata->arena, count, sizeof *stops);
    if (!stops)
        return NB_ERROR_MEMORY;
    yyjson_arr_iter items = yyjson_arr_iter_with(setting);
    for (size_t i = 0; i < count; i++) {
        nb_text stop = nb_json_string(yyjson_is_arr(setting) ? yyjson_arr_iter_next(&items) : setting);
        if (!stop.length)
            return refuse(job, "stop_strings", "made of strings that are not empty");
        stops[i] = (nb_text){nb_arena_string(&job->metadata->arena, stop.data, stop.length), stop.length};
        if (!stops[i].data)
            return NB_ERROR_MEMORY;
    }
    return nb_metadata_add(job->metadata,
                           (nb_value){NB_KEY_STOP_STRINGS, NB_VALUE_STRING, true, count, stops});
}

static nb_status convert(conversion *job, uint32_t context) {
    NB_TRY(add_refusals(job));
    NB_TRY(add_sampling(job, context));
    NB_TRY(add_lengths(job));
    NB_TRY(add_suppressed(job, "suppress_tokens", NB_KEY_SUPPRESSED));
    NB_TRY(add_suppressed(job, "begin_suppress_tokens", NB_KEY_BEGIN_SUPPRESSED));
    NB_TRY(add_sequences(job));
    return add_stop_strings(job);
}

nb_status nb_checkpoint_add_generation(nb_checkpoint *checkpoint, const char *folder, yyjson_val *config) {
    conversion job = {.file = NB_GENERATION_CONFIG_FILE, .metadata = &checkpoint->store->metadata};
    yyjson_doc *document;
    nb_status status = nb_json_read(folder, job.file, false, &document);
    job.settings = yyjson_doc_get_root(document);
    if (!document) {
        job.file = NB_CONFIG_FILE;
        job.settings = config;
        job.fallback = checkpoint->config;
    }
    if (status == NB_OK)
        status = convert(&job, checkpoint->decoder.context);
    yyjson_doc_free(document);
    nb_buffer_free(&job.tokens);
    nb_buffer_free(&job.lengths);
    nb_buffer_free(&job.biases);
    return nb_checkpoint_defer(checkpoint, NB_KEY_GENERATION_REFUSAL, status);
}
