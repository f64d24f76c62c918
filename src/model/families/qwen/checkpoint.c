/* Checkpoints of Qwen2, Qwen3 and Qwen 3.5, dense and mixture-of-experts, alone or as the text part of a
 * model that sees. */
#include "model/checkpoint/checkpoint.h"

#include "model/gguf/ollama.h"

/* Which layers slide under use_sliding_window, unless layer_types says. */
typedef enum sliding_rule { LATE_LAYERS, EVEN_EARLY_LAYERS, ALL_LAYERS } sliding_rule;

typedef struct mixture {
    uint32_t count;
    uint32_t used;
    uint32_t width;
    uint32_t shared_width;  /* 0 for no shared expert */
    bool always_normalised; /* whatever norm_topk_prob says */
} mixture;

static bool slides(sliding_rule rule, uint32_t layer, uint32_t boundary) {
    if (rule == ALL_LAYERS)
        return true;
    if (rule == LATE_LAYERS)
        return layer >= boundary;
    return layer < boundary && layer % 2 == 0;
}

/* `boundary` is the default of max_window_layers. */
static nb_status add_windows(nb_checkpoint *checkpoint, sliding_rule rule, uint32_t boundary) {
    yyjson_val *config = checkpoint->config;
    uint32_t layers = checkpoint->decoder.layers;
    bool enabled = false;
    bool *sliding;
    NB_TRY(nb_config_flag(config, "use_sliding_window", &enabled));
    enabled = enabled && !yyjson_is_null(nb_json_get(config, "sliding_window"));
    NB_TRY(nb_config_amount(config, "max_window_layers", &boundary));
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *sliding, (void **)&sliding));
    for (uint32_t i = 0; enabled && i < layers; i++)
        sliding[i] = slides(rule, i, boundary);
    NB_TRY(nb_checkpoint_layer_types(checkpoint, sliding));
    bool any_slides = memchr(sliding, true, layers);
    bool all_slide = !memchr(sliding, false, layers);
    bool contradicts = enabled ? rule == ALL_LAYERS && !all_slide : any_slides;
    if (contradicts)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "layer_types in config.json disagrees with use_sliding_window");
    return any_slides ? nb_checkpoint_add_windows(checkpoint, sliding, 4096) : NB_OK;
}

static nb_status read_mixture(nb_checkpoint *checkpoint, mixture *experts, bool *routed) {
    yyjson_val *config = checkpoint->config;
    NB_TRY(nb_checkpoint_expert_counts(checkpoint, &experts->count, experts->used));
    NB_TRY(nb_checkpoint_count(checkpoint, "moe_intermediate_size", "expert_feed_forward_length",
                               &experts->width));
    if (experts->shared_width)
        NB_TRY(nb_checkpoint_count(checkpoint, "shared_expert_intermediate_size",
                                   "expert_shared_feed_forward_length", &experts->shared_width));
    bool normalised = false;
    NB_TRY(nb_config_flag(config, "norm_topk_prob", &normalised));
    NB_TRY(
        nb_checkpoint_add_flag(checkpoint, "expert_weights_norm", normalised || experts->always_normalised));

    uint32_t layers = checkpoint->decoder.layers, step = 1;
    NB_TRY(nb_config_count(config, "decoder_sparse_step", &step));
    for (uint32_t i = 0; i < layers; i++)
        routed[i] = (i + 1) % step == 0;
    yyjson_val *dense = nb_config_find(config, "mlp_only_layers");
    if (dense && !yyjson_is_arr(dense))
        return NB_FAIL(NB_ERROR_FORMAT, "mlp_only_layers in config.json is not a list");
    size_t index, count;
    yyjson_val *layer;
    yyjson_arr_foreach (dense, index, count, layer) {
        if (yyjson_is_uint(layer) && yyjson_get_uint(layer) < layers)
            routed[yyjson_get_uint(layer)] = false;
    }
    return NB_OK;
}

static nb_status add_mixture(nb_checkpoint *checkpoint, mixture experts) {
    bool *routed;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *routed, (void **)&routed));
    NB_TRY(read_mixture(checkpoint, &experts, routed));
    checkpoint->plan = (nb_layer_plan){
        .routed = routed, .experts = experts.count, .shared_expert = experts.shared_width > 0};
    return NB_OK;
}

static nb_status add_attention(nb_checkpoint *checkpoint, sliding_rule rule) {
    NB_TRY(add_windows(checkpoint, rule, 28));
    return nb_checkpoint_rope(checkpoint, NULL);
}

static nb_status add_qwen2(nb_checkpoint *checkpoint) {
    checkpoint->decoder.attention_bias = true;
    return add_attention(checkpoint, LATE_LAYERS);
}

static nb_status add_qwen2_moe(nb_checkpoint *checkpoint) {
    checkpoint->decoder.attention_bias = true;
    NB_TRY(nb_config_flag(checkpoint->config, "qkv_bias", &checkpoint->decoder.attention_bias));
    NB_TRY(add_mixture(checkpoint, (mixture){60, 4, 1408, 5632, false}));
    return add_attention(checkpoint, EVEN_EARLY_LAYERS);
}

static nb_status add_qwen2_vl(nb_checkpoint *checkpoint) {
    checkpoint->decoder.attention_bias = true;
    NB_TRY(add_windows(checkpoint, LATE_LAYERS, 80));
    return nb_checkpoint_rope(checkpoint, NULL);
}

static nb_status add_qwen3(nb_checkpoint *checkpoint) {
    return add_attention(checkpoint, LATE_LAYERS);
}

static nb_status add_qwen3_moe(nb_checkpoint *checkpoint) {
    NB_TRY(add_mixture(checkpoint, (mixture){128, 8, 768, 0, false}));
    return add_attention(checkpoint, ALL_LAYERS);
}

/* transformers gives this family no windows. */
static nb_status add_qwen3_vl(nb_checkpoint *checkpoint) {
    NB_TRY(nb_config_refuse(checkpoint->config, "use_sliding_window"));
    return add_attention(checkpoint, ALL_LAYERS);
}

static nb_status add_qwen3_vl_moe(nb_checkpoint *checkpoint) {
    NB_TRY(add_mixture(checkpoint, (mixture){60, 4, 1408, 0, true}));
    return add_qwen3_vl(checkpoint);
}

/* The last of every `interval` layers attends. */
static bool is_recurrent(uint32_t layer, uint32_t interval) {
    return (layer + 1) % interval != 0;
}

/* Nibble goes by a layer's tensors, and these keys are for llama.cpp. */
static nb_status add_recurrent_layers(nb_checkpoint *checkpoint, const bool *recurrent) {
    uint32_t layers = checkpoint->decoder.layers;
    uint32_t interval = 1;
    while (interval <= layers && recurrent[interval - 1])
        interval++;
    for (uint32_t i = 0; i < layers; i++)
        if (recurrent[i] != is_recurrent(i, interval))
            return nb_checkpoint_add_per_layer(checkpoint, "attention.recurrent_layers", NB_VALUE_BOOL,
                                               recurrent);
    return nb_checkpoint_add_count(checkpoint, "full_attention_interval", interval);
}

static nb_status add_qwen3_5(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config;
    if (yyjson_is_false(nb_json_get(config, "attn_output_gate")))
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "attn_output_gate is false; this model is supported only with it");
    NB_TRY(nb_config_refuse(config, "use_sliding_window"));
    uint32_t interval = 4;
    bool *recurrent;
    NB_TRY(nb_config_count(config, "full_attention_interval", &interval));
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *recurrent, (void **)&recurrent));
    for (uint32_t i = 0; i < checkpoint->decoder.layers; i++)
        recurrent[i] = is_recurrent(i, interval);
    NB_TRY(nb_checkpoint_layers_of_type(checkpoint, "linear_attention", recurrent));
    checkpoint->plan.recurrent = recurrent;
    NB_TRY(add_recurrent_layers(checkpoint, recurrent));

    nb_delta_config usual = {
        .key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128, .taps = 4};
    NB_TRY(nb_checkpoint_add_delta_net(checkpoint, usual));
    NB_TRY(nb_add_qwen35_rope_sections(&checkpoint->store->metadata));
    return nb_checkpoint_rope(checkpoint, NULL);
}

static nb_status add_qwen3_5_moe(nb_checkpoint *checkpoint) {
    NB_TRY(add_mixture(checkpoint, (mixture){256, 8, 512, 512, true}));
    return add_qwen3_5(checkpoint);
}

static nb_status take_mixture(nb_checkpoint *checkpoint, int layer) {
    NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "mlp.gate", "ffn_gate_inp"));
    NB_TRY(nb_checkpoint_take_experts(checkpoint, layer, "mlp.experts"));
    if (!checkpoint->plan.shared_expert)
        return NB_OK;
    NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "mlp.shared_expert_gate", "ffn_gate_inp_shexp"));
    return nb_checkpoint_take_mlp(checkpoint, layer, "mlp.shared_expert", "_shexp", false);
}

/* `norm` is GGUF's name for the norm before the MLP. */
static nb_status take_layers(nb_checkpoint *checkpoint, nb_attention_parts attention, const char *norm) {
    const bool *recurrent = checkpoint->plan.recurrent;
    const bool *routed = checkpoint->plan.routed;
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(recurrent && recurrent[layer] ? nb_checkpoint_take_delta_net(checkpoint, layer)
                                             : nb_checkpoint_take_attention(checkpoint, layer, attention));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", norm));
        NB_TRY(routed && routed[layer] ? take_mixture(checkpoint, layer)
                                       : nb_checkpoint_take_mlp(checkpoint, layer, "mlp", "", false));
    }
    return NB_OK;
}

static nb_status convert_qwen2(nb_checkpoint *checkpoint) {
    return take_layers(checkpoint, (nb_attention_parts){.bias = checkpoint->decoder.attention_bias},
                       "ffn_norm");
}

static nb_attention_parts qwen3_attention(const nb_checkpoint *checkpoint) {
    bool bias = checkpoint->decoder.attention_bias;
    return (nb_attention_parts){.bias = bias, .output_bias = bias, .head_norms = true};
}

static nb_status convert_qwen3(nb_checkpoint *checkpoint) {
    return take_layers(checkpoint, qwen3_attention(checkpoint), "ffn_norm");
}

static nb_status convert_qwen3_5(nb_checkpoint *checkpoint) {
    return take_layers(checkpoint, qwen3_attention(checkpoint), "post_attention_norm");
}

const nb_checkpoint_family nb_qwen2_checkpoint = {
    .model_type = "qwen2",
    .model_class = "Qwen2ForCausalLM",
    .architecture = "qwen2",
    .defaults = {.layers = 32,
                 .context = 32768,
                 .width = 4096,
                 .mlp_width = 22016,
                 .vocabulary = 151936,
                 .heads = 32,
                 .kv_heads = 32,
                 .epsilon = 1e-6,
                 .rope_base = 1e4},
    .add_settings = add_qwen2,
    .convert = convert_qwen2,
};

const nb_checkpoint_family nb_qwen2_moe_checkpoint = {
    .model_type = "qwen2_moe",
    .model_class = "Qwen2MoeForCausalLM",
    .architecture = "qwen2moe",
    .defaults = {.layers = 24,
                 .context = 32768,
                 .width = 2048,
                 .mlp_width = 5632,
                 .vocabulary = 151936,
                 .heads = 16,
                 .kv_heads = 16,
                 .epsilon = 1e-6,
                 .rope_base = 1e4},
    .add_settings = add_qwen2_moe,
    .convert = convert_qwen2,
};

const nb_checkpoint_family nb_qwen3_checkpoint = {
    .model_type = "qwen3",
    .model_class = "Qwen3ForCausalLM",
    .other_class = "Qwen3Model",
    .architecture = "qwen3",
    .defaults = {.layers = 32,
                 .context = 32768,
                 .width = 4096,
                 .mlp_width = 22016,
                 .vocabulary = 151936,
                 .heads = 32,
                 .kv_heads = 32,
                 .head_size = 128,
                 .epsilon = 1e-6,
                 .rope_base = 1e4},
    .add_settings = add_qwen3,
    .convert = convert_qwen3,
};

const nb_checkpoint_family nb_qwen3_moe_checkpoint = {
    .model_type = "qwen3_moe",
    .model_class = "Qwen3MoeForCausalLM",
    .architecture = "qwen3moe",
    .defaults = {.layers = 24,
                 .context = 32768,
                 .width = 2048,
                 .mlp_width = 6144,
                 .vocabulary = 151936,
                 .heads = 32,
                 .kv_heads = 4,
                 .epsilon = 1e-6,
                 .rope_base = 1e4},
    .add_settings = add_qwen3_moe,
    .convert = convert_qwen3,
};

const nb_checkpoint_family nb_qwen3_5_checkpoint = {
    .model_type = "qwen3_5_text",
    .model_class = "Qwen3_5ForCausalLM",
    .other_class = "Qwen3_5TextModel",
    .multimodal_type = "qwen3_5",
    .multimodal_class = "Qwen3_5ForConditionalGeneration",
    .architecture = "qwen35",
    .flat_text = true,
    .partial_rotation = true,
    .norms_from_zero = true,
    .mlx_sums_norms = true,
    .has_extras = true,
    .defaults = {.layers = 32,
                 .context = 32768,
                 .width = 4096,
                 .mlp_width = 12288,
                 .vocabulary = 248320,
                 .heads = 16,
                 .kv_heads = 4,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e4,
                 .rotated_share = 0.25},
    .add_settings = add_qwen3_5,
    .convert = convert_qwen3_5,
};

const nb_checkpoint_family nb_qwen3_5_moe_checkpoint = {
    .model_type = "qwen3_5_moe_text",
    .model_class = "Qwen3_5MoeForCausalLM",
    .other_class = "Qwen3_5MoeTextModel",
    .multimodal_type = "qwen3_5_moe",
    .multimodal_class = "Qwen3_5MoeForConditionalGeneration",
    .architecture = "qwen35moe",
    .flat_text = true,
    .partial_rotation = true,
    .norms_from_zero = true,
    .mlx_sums_norms = true,
    .has_extras = true,
    .defaults = {.layers = 40,
                 .context = 32768,
                 .width = 2048,
                 .mlp_width = 512,
                 .vocabulary = 248320,
                 .heads = 16,
                 .kv_heads = 2,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e4,
                 .rotated_share = 0.25},
    .add_settings = add_qwen3_5_moe,
    .convert = convert_qwen3_5,
};

/* ---- Text parts. Without its images, each is a model of the plain architecture. ---- */

#define QWEN2_VL_DEFAULTS                                                                                    \
    {                                                                                                        \
        .layers = 80, .context = 32768, .width = 8192, .mlp_width = 29568, .vocabulary = 152064,             \
        .heads = 64, .kv_heads = 8, .epsilon = 1e-5, .rope_base = 1e6                                        \
    }

const nb_checkpoint_family nb_qwen2_vl_checkpoint = {
    .multimodal_type = "qwen2_vl",
    .multimodal_class = "Qwen2VLForConditionalGeneration",
    .model_type = "qwen2_vl_text",
    .flat_text = true,
    .architecture = "qwen2",
    .defaults = QWEN2_VL_DEFAULTS,
    .add_settings = add_qwen2_vl,
    .convert = convert_qwen2,
};

const nb_checkpoint_family nb_qwen2_5_vl_checkpoint = {
    .multimodal_type = "qwen2_5_vl",
    .multimodal_class = "Qwen2_5_VLForConditionalGeneration",
    .model_type = "qwen2_5_vl_text",
    .flat_text = true,
    .architecture = "qwen2",
    .defaults = QWEN2_VL_DEFAULTS,
    .add_settings = add_qwen2_vl,
    .convert = convert_qwen2,
};

const nb_checkpoint_family nb_qwen3_vl_checkpoint = {
    .multimodal_type = "qwen3_vl",
    .multimodal_class = "Qwen3VLForConditionalGeneration",
    .model_type = "qwen3_vl_text",
    .architecture = "qwen3",
    .defaults = {.layers = 32,
                 .context = 128000,
                 .width = 4096,
                 .mlp_width = 22016,
                 .vocabulary = 151936,
                 .heads = 32,
                 .kv_heads = 32,
                 .head_size = 128,
                 .epsilon = 1e-6,
                 .rope_base = 5e5},
    .add_settings = add_qwen3_vl,
    .convert = convert_qwen3,
};

const nb_checkpoint_family nb_qwen3_vl_moe_checkpoint = {
    .multimodal_type = "qwen3_vl_moe",
    .multimodal_class = "Qwen3VLMoeForConditionalGeneration",
    .model_type = "qwen3_vl_moe_text",
    .architecture = "qwen3moe",
    .defaults = {.layers = 24,
                 .context = 128000,
                 .width = 2048,
                 .mlp_width = 5632,
                 .vocabulary = 151936,
                 .heads = 16,
                 .kv_heads = 16,
                 .epsilon = 1e-6,
                 .rope_base = 5e5},
    .add_settings = add_qwen3_vl_moe,
    .convert = convert_qwen3,
};
