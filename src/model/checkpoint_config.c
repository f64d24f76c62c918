/* The settings of config.json, read as transformers reads them. */
#include "model/checkpoint.h"

#include "base/error.h"

#include <float.h>
#include <math.h>

static const json_t *setting(const json_t *config, const char *name) {
    const json_t *value = json_object_get(config, name);
    return json_is_null(value) ? NULL : value;
}

static nb_status refuse(const char *name, const char *wanted) {
    return NB_FAIL(NB_ERROR_FORMAT, "%s in config.json is not %s", name, wanted);
}

nb_status nb_config_count(const json_t *config, const char *name, uint32_t *value) {
    const json_t *found = setting(config, name);
    double number = found ? json_number_value(found) : *value;
    if (!(number >= 1 && number <= INT32_MAX) || number != floor(number))
        return refuse(name, "a whole number from 1 to 2^31 - 1");
    *value = (uint32_t)number;
    return NB_OK;
}

nb_status nb_config_real(const json_t *config, const char *name, double *value) {
    const json_t *found = setting(config, name);
    double number = found ? json_number_value(found) : *value;
    if (!(number >= FLT_MIN && number <= FLT_MAX))
        return refuse(name, "a positive number");
    *value = number;
    return NB_OK;
}

nb_status nb_config_flag(const json_t *config, const char *name, bool *value) {
    const json_t *found = setting(config, name);
    if (found && !json_is_boolean(found))
        return refuse(name, "true or false");
    if (found)
        *value = json_is_true(found);
    return NB_OK;
}

nb_status nb_config_text(const json_t *config, const char *name, const char **value) {
    const json_t *found = setting(config, name);
    if (found && !json_is_string(found))
        return refuse(name, "a string");
    if (found)
        *value = json_string_value(found);
    return NB_OK;
}

static const char *full_key(nb_checkpoint *checkpoint, const char *key) {
    return nb_arena_format(&checkpoint->stored.metadata.arena, "%s.%s", checkpoint->architecture, key);
}

static nb_status add_real(nb_checkpoint *checkpoint, const char *key, double value) {
    key = full_key(checkpoint, key);
    return key ? nb_metadata_add_f32(&checkpoint->store->metadata, key, (float)value) : NB_ERROR_MEMORY;
}

nb_status nb_checkpoint_count(nb_checkpoint *checkpoint, const char *name, const char *key, uint32_t *value) {
    NB_TRY(nb_config_count(checkpoint->config, name, value));
    key = full_key(checkpoint, key);
    return key ? nb_metadata_add_u32(&checkpoint->store->metadata, key, *value) : NB_ERROR_MEMORY;
}

nb_status nb_checkpoint_real(nb_checkpoint *checkpoint, const char *name, const char *key, double *value) {
    NB_TRY(nb_config_real(checkpoint->config, name, value));
    return add_real(checkpoint, key, *value);
}

static nb_status add_linear_scaling(nb_checkpoint *checkpoint, const json_t *rope) {
    double factor = 0;
    NB_TRY(nb_config_real(rope, "factor", &factor));
    const char *key = full_key(checkpoint, "rope.scaling.type");
    NB_TRY(key ? nb_metadata_add_text(&checkpoint->store->metadata, key, nb_text_of("linear"))
               : NB_ERROR_MEMORY);
    return add_real(checkpoint, "rope.scaling.factor", factor);
}

/* Llama 3 divides the frequency of a pair that turns fewer than `low` times in the original context by
 * `factor`, keeps that of one which turns more than `high` times, and blends the two in between. */
static nb_status add_llama3_scaling(nb_checkpoint *checkpoint, const json_t *rope, double base,
                                    uint32_t head_size, uint32_t context) {
    double factor = 0;
    double low = 0;
    double high = 0;
    NB_TRY(nb_config_real(rope, "factor", &factor));
    NB_TRY(nb_config_real(rope, "low_freq_factor", &low));
    NB_TRY(nb_config_real(rope, "high_freq_factor", &high));
    NB_TRY(nb_config_count(rope, "original_max_position_embeddings", &context));
    NB_TRY(nb_config_count(checkpoint->config, "original_max_position_embeddings", &context));
    uint32_t pairs = head_size / 2;
    float *divisors = nb_arena_array(&checkpoint->store->metadata.arena, pairs, sizeof *divisors);
    if (!divisors)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < pairs; i++) {
        double turns = context * pow(base, -(double)i / pairs) / (2 * M_PI);
        double kept = turns <= low ? 0 : (turns - low) / (NB_MAX(high, turns) - low);
        divisors[i] = (float)(1 / (kept + (1 - kept) / factor));
    }
    nb_tensor tensor = {.name = "rope_freqs.weight",
                        .rank = 1,
                        .shape = {pairs},
                        .data = (const uint8_t *)divisors,
                        .bytes = pairs * sizeof *divisors};
    NB_TRY(nb_tensor_set_rows(&tensor, NB_F32, tensor.bytes));
    return nb_store_add(checkpoint->store, tensor);
}

nb_status nb_checkpoint_rope(nb_checkpoint *checkpoint, uint32_t head_size, uint32_t context) {
    const json_t *config = checkpoint->config;
    const json_t *rope = setting(config, "rope_scaling");
    if (!rope || (json_is_object(rope) && !json_object_size(rope)))
        rope = setting(config, "rope_parameters");
    if (rope && !json_is_object(rope))
        return refuse("rope_scaling or rope_parameters", "an object");
    double base = 10000;
    double share = 1;
    const json_t *places[] = {config, rope};
    for (size_t i = 0; i < NB_COUNT(places); i++) {
        NB_TRY(nb_config_real(places[i], "rope_theta", &base));
        NB_TRY(nb_config_real(places[i], "partial_rotary_factor", &share));
    }
    if (share != 1)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "a partial_rotary_factor other than 1 is not supported");
    if (setting(rope, "full_attention"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "rope_parameters for each kind of layer are not supported");
    NB_TRY(add_real(checkpoint, "rope.freq_base", base));

    const char *type = "default";
    NB_TRY(nb_config_text(rope, "type", &type));
    NB_TRY(nb_config_text(rope, "rope_type", &type));
    if (strcmp(type, "linear") == 0)
        return add_linear_scaling(checkpoint, rope);
    if (strcmp(type, "llama3") == 0)
        return add_llama3_scaling(checkpoint, rope, base, head_size, context);
    if (strcmp(type, "default") != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "rope type \"%s\" is not supported, only default, linear and llama3", type);
    return NB_OK;
}
