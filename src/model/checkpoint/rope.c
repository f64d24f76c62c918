/* A checkpoint's rotation settings, as GGUF's keys and its rope_freqs tensor of divisors. */
#include "model/checkpoint/checkpoint.h"

#include "backend/ops.h"

#include <float.h>
#include <math.h>

static nb_status add_divisors(nb_checkpoint *checkpoint, uint32_t head_size, float **divisors) {
    if (head_size > NB_MAX_HEAD_SIZE)
        return NB_FAIL(NB_ERROR_LIMIT, "head_dim is %u, past the limit of %d", head_size, NB_MAX_HEAD_SIZE);
    return nb_checkpoint_add_vector(checkpoint, NB_NO_LAYER, "rope_freqs.weight", head_size / 2, divisors);
}

nb_status nb_checkpoint_add_partial_rope(nb_checkpoint *checkpoint, double share, uint32_t head_size) {
    if (share > 1)
        return NB_FAIL(NB_ERROR_FORMAT, "partial_rotary_factor in config.json is above 1");
    float *divisors;
    NB_TRY(add_divisors(checkpoint, head_size, &divisors));
    uint32_t turning = (uint32_t)(share * head_size / 2);
    for (uint32_t i = 0; i < head_size / 2; i++)
        divisors[i] = i < turning ? 1 : 1e30F;
    return NB_OK;
}

nb_status nb_checkpoint_original_context(const nb_checkpoint *checkpoint, yyjson_val *rope,
                                         uint32_t *context) {
    *context = checkpoint->decoder.context;
    NB_TRY(nb_config_count(rope, "original_max_position_embeddings", context));
    if (checkpoint->decoder.original_context)
        *context = checkpoint->decoder.original_context;
    return nb_config_count(checkpoint->config, "original_max_position_embeddings", context);
}

static nb_status add_scaling(nb_checkpoint *checkpoint, yyjson_val *rope, const char *type, double *factor) {
    NB_TRY(nb_config_real(rope, "factor", factor));
    NB_TRY(nb_checkpoint_add_text(checkpoint, "rope.scaling.type", type));
    return nb_checkpoint_add_real(checkpoint, "rope.scaling.factor", *factor);
}

/* Llama 3 divides the frequency of a pair that turns fewer than `low` times in the original context by
 * `factor`, keeps that of one which turns more than `high` times, and blends the two in between. */
static nb_status add_llama3_scaling(nb_checkpoint *checkpoint, yyjson_val *rope, double base,
                                    uint32_t head_size) {
    double factor = 0;
    double low = 0;
    double high = 0;
    uint32_t context;
    float *divisors;
    NB_TRY(nb_config_real(rope, "factor", &factor));
    NB_TRY(nb_config_real(rope, "low_freq_factor", &low));
    NB_TRY(nb_config_real(rope, "high_freq_factor", &high));
    NB_TRY(nb_checkpoint_original_context(checkpoint, rope, &context));
    NB_TRY(add_divisors(checkpoint, head_size, &divisors));
    uint32_t pairs = head_size / 2;
    for (uint32_t i = 0; i < pairs; i++) {
        double turns = context * pow(base, -(double)i / pairs) / (2 * M_PI);
        double kept = turns <= low ? 0 : (turns - low) / (NB_MAX(high, turns) - low);
        divisors[i] = (float)(1 / (kept + (1 - kept) / factor));
    }
    return NB_OK;
}

static double yarn_magnitude(double factor, double slope) {
    return factor <= 1 ? 1 : 0.1 * slope * log(factor) + 1;
}

/* attn_factor, which R1-0528-Qwen3 publishes, changes nothing in transformers or in llama.cpp. */
static nb_status add_yarn_scaling(nb_checkpoint *checkpoint, yyjson_val *rope) {
    uint32_t context;
    NB_TRY(nb_checkpoint_original_context(checkpoint, rope, &context));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "rope.scaling.original_context_length", context));
    double factor = (double)checkpoint->decoder.context / context;
    double fast = 32;
    double slow = 1;
    NB_TRY(add_scaling(checkpoint, rope, "yarn", &factor));
    NB_TRY(nb_config_real(rope, "beta_fast", &fast));
    NB_TRY(nb_config_real(rope, "beta_slow", &slow));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "rope.scaling.yarn_beta_fast", fast));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "rope.scaling.yarn_beta_slow", slow));
    bool truncate = true;
    NB_TRY(nb_config_flag(rope, "truncate", &truncate));
    NB_TRY(nb_checkpoint_add_flag(checkpoint, "rope.scaling.yarn_truncate", truncate));

    double slope = yyjson_get_num(nb_config_find(rope, "mscale"));
    double common_slope = yyjson_get_num(nb_config_find(rope, "mscale_all_dim"));
    double magnitude = slope != 0 && common_slope != 0
                           ? yarn_magnitude(factor, slope) / yarn_magnitude(factor, common_slope)
                           : yarn_magnitude(factor, 1);
    NB_TRY(nb_config_real(rope, "attention_factor", &magnitude));
    return nb_checkpoint_add_real(checkpoint, "rope.scaling.yarn_attention_factor", magnitude);
}

static nb_status add_longrope_factors(nb_checkpoint *checkpoint, yyjson_val *rope, const char *length,
                                      uint32_t pairs) {
    nb_name name = nb_name_of("%s_factor", length);
    yyjson_val *factors = nb_config_find(rope, name.text);
    if (!pairs || yyjson_arr_size(factors) != pairs)
        return NB_FAIL(NB_ERROR_FORMAT, "rope type \"longrope\" needs a list of %u numbers as %s", pairs,
                       name.text);
    float *divisors;
    NB_TRY(nb_checkpoint_add_vector(checkpoint, NB_NO_LAYER,
                                    nb_name_of("rope_factors_%s.weight", length).text, pairs, &divisors));
    size_t pair, count;
    yyjson_val *item;
    yyjson_arr_foreach (factors, pair, count, item) {
        double factor = yyjson_get_num(item);
        if (!(factor >= FLT_MIN && factor <= FLT_MAX))
            return NB_FAIL(NB_ERROR_FORMAT, "%s in config.json is not a list of positive numbers", name.text);
        divisors[pair] = (float)factor;
    }
    return NB_OK;
}

static nb_status add_longrope(nb_checkpoint *checkpoint, yyjson_val *rope, uint32_t rotated_size) {
    NB_TRY(add_longrope_factors(checkpoint, rope, "long", rotated_size / 2));
    NB_TRY(add_longrope_factors(checkpoint, rope, "short", rotated_size / 2));
    uint32_t context;
    NB_TRY(nb_checkpoint_original_context(checkpoint, rope, &context));
    double factor = (double)checkpoint->decoder.context / context;
    NB_TRY(nb_config_real(rope, "factor", &factor));
    double magnitude = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(context));
    NB_TRY(nb_config_real(rope, "attention_factor", &magnitude));
    NB_TRY(nb_checkpoint_add_text(checkpoint, "rope.scaling.type", "longrope"));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "rope.scaling.original_context_length", context));
    return nb_checkpoint_add_real(checkpoint, "rope.scaling.attn_factor", magnitude);
}

/* The type that this family means by the name. */
static nb_status read_type(const nb_checkpoint *checkpoint, yyjson_val *rope, const char **type) {
    const nb_checkpoint_family *family = checkpoint->family;
    NB_TRY(nb_config_rope_type(rope, type));
    if (family->flat_text && strcmp(*type, "mrope") == 0) /* Qwen2-VL: for text, its three axes are one */
        *type = "default";
    if (!family->longrope_only || strcmp(*type, "default") == 0)
        return NB_OK;
    if (strcmp(*type, "longrope") != 0 && strcmp(*type, "su") != 0 && strcmp(*type, "yarn") != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "rope type \"%s\" is not supported for this model, only default and longrope", *type);
    *type = "longrope";
    return NB_OK;
}

static nb_status add_rotated_size(nb_checkpoint *checkpoint, double share, uint32_t *size) {
    if (share == 1)
        return NB_OK;
    if (!checkpoint->family->partial_rotation)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "a partial_rotary_factor other than 1 is supported only with rope type proportional");
    *size = share < 1 ? (uint32_t)(share * *size) : 0;
    if (!*size || *size % 2)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "partial_rotary_factor must leave an even part of a head to turn");
    return nb_checkpoint_add_count(checkpoint, "rope.dimension_count", *size);
}

nb_status nb_config_rope_type(yyjson_val *rope, const char **type) {
    *type = "default";
    NB_TRY(nb_config_text(rope, "type", type));
    return nb_config_text(rope, "rope_type", type);
}

nb_status nb_checkpoint_add_rope(nb_checkpoint *checkpoint, yyjson_val *rope, double base,
                                 uint32_t head_size) {
    const char *type;
    double share = checkpoint->decoder.rotated_share > 0 ? checkpoint->decoder.rotated_share : 1;
    NB_TRY(read_type(checkpoint, rope, &type));
    NB_TRY(nb_config_real(rope, "rope_theta", &base));
    NB_TRY(nb_config_real(checkpoint->config, "partial_rotary_factor", &share));
    NB_TRY(nb_config_real(rope, "partial_rotary_factor", &share));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "rope.freq_base", base));
    NB_TRY(
        nb_checkpoint_add_text(checkpoint, "rope.scaling.type", "none")); /* or a family's usual one holds */
    if (strcmp(type, "proportional") == 0) {
        NB_TRY(nb_checkpoint_add_partial_rope(checkpoint, share, head_size));
        return nb_config_find(rope, "factor") ? add_scaling(checkpoint, rope, "linear", &(double){0}) : NB_OK;
    }
    uint32_t rotated_size = head_size;
    NB_TRY(add_rotated_size(checkpoint, share, &rotated_size));
    if (strcmp(type, "longrope") == 0)
        return add_longrope(checkpoint, rope, rotated_size);
    if (strcmp(type, "linear") == 0)
        return add_scaling(checkpoint, rope, type, &(double){0});
    if (strcmp(type, "llama3") == 0)
        return add_llama3_scaling(checkpoint, rope, base, rotated_size);
    if (strcmp(type, "yarn") == 0)
        return add_yarn_scaling(checkpoint, rope);
    if (strcmp(type, "default") != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "rope type \"%s\" is not supported, only default, linear, llama3, yarn, longrope and "
                       "proportional",
                       type);
    return NB_OK;
}

nb_status nb_config_rope(yyjson_val *config, yyjson_val **rope) {
    NB_TRY(nb_config_object(config, "rope_scaling", rope));
    return yyjson_obj_size(*rope) ? NB_OK : nb_config_object(config, "rope_parameters", rope);
}

nb_status nb_checkpoint_rope(nb_checkpoint *checkpoint, yyjson_val *fallback) {
    yyjson_val *rope;
    NB_TRY(nb_config_rope(checkpoint->config, &rope));
    if (nb_config_find(rope, "full_attention") || nb_config_find(rope, "sliding_attention"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "rope_parameters for each kind of layer are not supported for this model");
    double base = checkpoint->decoder.rope_base;
    NB_TRY(nb_config_real(checkpoint->config, "rope_theta", &base));
    return nb_checkpoint_add_rope(checkpoint, rope ? rope : fallback, base, checkpoint->decoder.head_size);
}
