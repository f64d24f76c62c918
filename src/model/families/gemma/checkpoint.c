/* Checkpoints of Gemma 1 to 3: the text model, alone or inside a multimodal one. */
#include "model/families/gemma/checkpoint.h"

#include <math.h>

nb_status nb_gemma_read_layer_types(nb_checkpoint *checkpoint, uint32_t period, bool **sliding) {
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof **sliding, (void **)sliding));
    for (uint32_t layer = 0; layer < checkpoint->decoder.layers; layer++)
        (*sliding)[layer] = (layer + 1) % period;
    return nb_checkpoint_layer_types(checkpoint, *sliding);
}

nb_status nb_gemma_add_soft_cap(nb_checkpoint *checkpoint) {
    static const char name[] = "final_logit_softcapping";
    if (!nb_config_find(checkpoint->config, name))
        return NB_OK;
    double cap = 0;
    NB_TRY(nb_config_real(checkpoint->config, name, &cap));
    return nb_checkpoint_add_real(checkpoint, name, cap);
}

nb_status nb_gemma_add_sliding_rope(nb_checkpoint *checkpoint, double base, yyjson_val **global) {
    yyjson_val *both, *rope;
    NB_TRY(nb_config_object(checkpoint->config, "rope_parameters", &both));
    NB_TRY(nb_config_object(both, "full_attention", global));
    NB_TRY(nb_config_object(both, "sliding_attention", &rope));
    if (yyjson_obj_size(both) && !*global && !rope)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "rope_parameters must be given for each kind of layer");
    const char *type;
    double share = 1;
    NB_TRY(nb_config_rope_type(rope, &type));
    NB_TRY(nb_config_real(rope, "partial_rotary_factor", &share));
    if (strcmp(type, "default") != 0 || share != 1)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "rope_parameters of sliding_attention must have rope type \"default\", not \"%s\", and "
            "no partial_rotary_factor",
            type);
    NB_TRY(nb_config_real(rope, "rope_theta", &base));
    return nb_checkpoint_add_real(checkpoint, "rope.freq_base_swa", base);
}

nb_status nb_gemma_check_rope_type(yyjson_val *rope, const char *other, bool *is_default) {
    const char *type;
    NB_TRY(nb_config_rope_type(rope, &type));
    *is_default = strcmp(type, "default") == 0;
    if (*is_default || strcmp(type, other) == 0)
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED,
                   "rope type \"%s\" is not supported for this model, only default and %s", type, other);
}

nb_status nb_gemma_take_layer(nb_checkpoint *checkpoint, int layer, nb_attention_parts attention) {
    attention.bias = attention.output_bias = checkpoint->decoder.attention_bias;
    NB_TRY(nb_checkpoint_take_attention(checkpoint, layer, attention));
    NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", "post_attention_norm"));
    NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "pre_feedforward_layernorm", "ffn_norm"));
    NB_TRY(nb_checkpoint_take_mlp(checkpoint, layer, "mlp", "", false));
    return nb_checkpoint_take_weight(checkpoint, layer, "post_feedforward_layernorm", "post_ffw_norm");
}

static nb_status add_attention_scale(nb_checkpoint *checkpoint) {
    double scalar = 256;
    NB_TRY(nb_config_real(checkpoint->config, "query_pre_attn_scalar", &scalar));
    return nb_checkpoint_add_real(checkpoint, "attention.scale", 1 / sqrt(scalar));
}

/* ---- Gemma and Gemma 2 ---- */

static nb_status add_gemma(nb_checkpoint *checkpoint) {
    NB_TRY(nb_config_refuse(checkpoint->config, "use_bidirectional_attention"));
    return nb_checkpoint_rope(checkpoint, NULL);
}

static nb_status convert_gemma(nb_checkpoint *checkpoint) {
    bool bias = checkpoint->decoder.attention_bias;
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(nb_checkpoint_take_attention(checkpoint, layer,
                                            (nb_attention_parts){.bias = bias, .output_bias = bias}));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", "ffn_norm"));
        NB_TRY(nb_checkpoint_take_mlp(checkpoint, layer, "mlp", "", false));
    }
    return NB_OK;
}

/* A cap that is absent has its default. One that is null is no cap, which a file states as 0. */
static nb_status add_gemma2_cap(nb_checkpoint *checkpoint, const char *name, double cap) {
    NB_TRY(nb_config_real(checkpoint->config, name, &cap));
    return nb_checkpoint_add_real(checkpoint, name,
                                  yyjson_is_null(nb_json_get(checkpoint->config, name)) ? 0 : cap);
}

static nb_status add_gemma2(nb_checkpoint *checkpoint) {
    NB_TRY(add_gemma2_cap(checkpoint, "attn_logit_softcapping", 50));
    NB_TRY(add_gemma2_cap(checkpoint, "final_logit_softcapping", 30));
    NB_TRY(add_attention_scale(checkpoint));
    bool *sliding;
    NB_TRY(nb_gemma_read_layer_types(checkpoint, 2, &sliding));
    NB_TRY(nb_checkpoint_add_windows(checkpoint, sliding, 4096));
    return add_gemma(checkpoint);
}

static nb_status convert_gemma2(nb_checkpoint *checkpoint) {
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++)
        NB_TRY(nb_gemma_take_layer(checkpoint, layer, (nb_attention_parts){0}));
    return NB_OK;
}

/* ---- Gemma 3 ---- */

static nb_status add_gemma3_rope(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config, *rope, *scaling;
    double base = checkpoint->decoder.rope_base, sliding_base = 1e4;
    NB_TRY(nb_config_real(config, "rope_local_base_freq", &sliding_base));
    NB_TRY(nb_gemma_add_sliding_rope(checkpoint, sliding_base, &rope));
    NB_TRY(nb_config_real(config, "rope_theta", &base));
    NB_TRY(nb_config_real(rope, "rope_theta", &base));
    NB_TRY(nb_config_object(config, "rope_scaling", &scaling));
    if (yyjson_obj_size(scaling)) {
        if (!nb_config_find(scaling, "rope_type"))
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "rope_scaling in config.json has no rope_type");
        rope = scaling;
    }
    NB_TRY(nb_gemma_check_rope_type(rope, "linear", &(bool){false}));
    return nb_checkpoint_add_rope(checkpoint, rope, base, checkpoint->decoder.head_size);
}

static nb_status add_gemma3(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config;
    NB_TRY(nb_config_refuse(config, "use_bidirectional_attention"));
    /* transformers takes these two settings and does not apply them, so their meaning is in doubt. */
    NB_TRY(nb_config_refuse(config, "attn_logit_softcapping"));
    NB_TRY(checkpoint->multimodal ? nb_config_refuse(config, "final_logit_softcapping")
                                  : nb_gemma_add_soft_cap(checkpoint));
    NB_TRY(add_attention_scale(checkpoint));
    uint32_t period = 6;
    bool *sliding;
    NB_TRY(nb_config_count(config, "sliding_window_pattern", &period));
    NB_TRY(nb_gemma_read_layer_types(checkpoint, period, &sliding));
    NB_TRY(nb_checkpoint_add_windows(checkpoint, sliding, 4096));
    return add_gemma3_rope(checkpoint);
}

static nb_status convert_gemma3(nb_checkpoint *checkpoint) {
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++)
        NB_TRY(nb_gemma_take_layer(checkpoint, layer, (nb_attention_parts){.head_norms = true}));
    return NB_OK;
}

const nb_checkpoint_family nb_gemma_checkpoint = {
    .model_type = "gemma",
    .model_class = "GemmaForCausalLM",
    .architecture = "gemma",
    .gelu = true,
    .norms_from_zero = true,
    .defaults = {.layers = 28,
                 .context = 8192,
                 .width = 3072,
                 .mlp_width = 24576,
                 .vocabulary = 256000,
                 .heads = 16,
                 .kv_heads = 16,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e4,
                 .tied = true},
    .add_settings = add_gemma,
    .convert = convert_gemma,
};

const nb_checkpoint_family nb_gemma2_checkpoint = {
    .model_type = "gemma2",
    .model_class = "Gemma2ForCausalLM",
    .architecture = "gemma2",
    .gelu = true,
    .activation_key = "hidden_activation",
    .norms_from_zero = true,
    .defaults = {.layers = 26,
                 .context = 8192,
                 .width = 2304,
                 .mlp_width = 9216,
                 .vocabulary = 256000,
                 .heads = 8,
                 .kv_heads = 4,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e4,
                 .tied = true},
    .add_settings = add_gemma2,
    .convert = convert_gemma2,
};

const nb_checkpoint_family nb_gemma3_checkpoint = {
    .model_type = "gemma3_text",
    .model_class = "Gemma3ForCausalLM",
    .multimodal_type = "gemma3",
    .multimodal_class = "Gemma3ForConditionalGeneration",
    .architecture = "gemma3",
    .gelu = true,
    .activation_key = "hidden_activation",
    .norms_from_zero = true,
    .defaults = {.layers = 26,
                 .context = 131072,
                 .width = 2304,
                 .mlp_width = 9216,
                 .vocabulary = 262208,
                 .heads = 8,
                 .kv_heads = 4,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e6,
                 .tied = true},
    .add_settings = add_gemma3,
    .convert = convert_gemma3,
};
