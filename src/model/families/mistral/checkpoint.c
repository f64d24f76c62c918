/* Checkpoints of Mistral, Nemo, Ministral and Mixtral: Llama's tensors, with a window. Mistral Small 3.1 and
 * Ministral 3 are the text parts of models that see. */
#include "model/checkpoint/checkpoint.h"

/* transformers runs a Mistral that has layer_types as a Ministral, unless it is a text part. */
static nb_status add_mistral(nb_checkpoint *checkpoint) {
    NB_TRY(nb_checkpoint_rope(checkpoint, NULL));
    bool by_layer = !checkpoint->multimodal || checkpoint->family == &nb_ministral_checkpoint;
    return nb_checkpoint_add_common_window(checkpoint, 4096, by_layer);
}

static nb_status add_mixtral(nb_checkpoint *checkpoint) {
    checkpoint->plan.experts = 8;
    NB_TRY(nb_checkpoint_expert_counts(checkpoint, &checkpoint->plan.experts, 2));
    NB_TRY(nb_checkpoint_rope(checkpoint, NULL));
    return nb_checkpoint_add_common_window(checkpoint, 0, false);
}

static nb_status add_ministral3(nb_checkpoint *checkpoint) {
    static const char growth_name[] = "llama_4_scaling_beta";
    yyjson_val *rope;
    NB_TRY(nb_config_rope(checkpoint->config, &rope));
    yyjson_val *growth = nb_config_find(rope, growth_name);
    if (!yyjson_is_num(growth))
        return NB_FAIL(NB_ERROR_FORMAT, "rope_parameters in config.json has no number as %s", growth_name);
    NB_TRY(nb_checkpoint_rope(checkpoint, NULL));
    uint32_t context;
    NB_TRY(nb_checkpoint_original_context(checkpoint, rope, &context));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "rope.scaling.original_context_length", context));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "attention.temperature_scale", yyjson_get_num(growth)));
    /* llama.cpp works YaRN's magnitude out from this. */
    double common_slope = yyjson_get_num(nb_config_find(rope, "mscale_all_dim"));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "rope.scaling.yarn_log_multiplier", common_slope));
    return nb_checkpoint_add_common_window(checkpoint, 0, false);
}

#define SIZES_OF_7B .width = 4096, .mlp_width = 14336, .heads = 32, .kv_heads = 8
#define AS_TEXT_PART                                                                                         \
    .multimodal_type = "mistral3", .multimodal_class = "Mistral3ForConditionalGeneration",                   \
    .multimodal_tied = true

const nb_checkpoint_family nb_mistral_checkpoint = {
    .model_type = "mistral",
    .model_class = "MistralForCausalLM",
    .other_class = "MistralModel",
    AS_TEXT_PART,
    .architecture = "llama",
    .defaults = {SIZES_OF_7B, .layers = 32, .context = 131072, .vocabulary = 32000, .epsilon = 1e-6,
                 .rope_base = 1e4},
    .add_settings = add_mistral,
    .convert = nb_checkpoint_take_llama,
};

const nb_checkpoint_family nb_ministral_checkpoint = {
    .model_type = "ministral",
    .model_class = "MinistralForCausalLM",
    .other_class = "MistralForCausalLM",
    AS_TEXT_PART,
    .architecture = "llama",
    .defaults = {SIZES_OF_7B, .layers = 32, .context = 131072, .vocabulary = 32000, .epsilon = 1e-6,
                 .rope_base = 1e4},
    .add_settings = add_mistral,
    .convert = nb_checkpoint_take_llama,
};

const nb_checkpoint_family nb_ministral3_checkpoint = {
    .model_type = "ministral3",
    .model_class = "Ministral3ForCausalLM",
    AS_TEXT_PART,
    .architecture = "mistral3",
    .defaults = {SIZES_OF_7B, .layers = 34, .context = 262144, .vocabulary = 131072, .head_size = 128,
                 .epsilon = 1e-5, .rope_base = 1e4},
    .add_settings = add_ministral3,
    .convert = nb_checkpoint_take_llama,
};

const nb_checkpoint_family nb_mixtral_checkpoint = {
    .model_type = "mixtral",
    .model_class = "MixtralForCausalLM",
    .architecture = "llama",
    .defaults = {SIZES_OF_7B, .layers = 32, .context = 131072, .vocabulary = 32000, .epsilon = 1e-5,
                 .rope_base = 1e6},
    .add_settings = add_mixtral,
    .convert = nb_checkpoint_take_llama,
};
