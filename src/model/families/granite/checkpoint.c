/* Checkpoints of Granite, dense and mixture-of-experts, and of the Granite 4.0 models that have only
 * attention. */
#include "model/checkpoint/checkpoint.h"

#include "format/computed.h"

static nb_status add_granite(nb_checkpoint *checkpoint) {
    static const char *const names[][2] = {
        {"embedding_multiplier", "embedding_scale"},
        {"attention_multiplier", "attention.scale"},
        {"residual_multiplier", "residual_scale"},
        {"logits_scaling", "logit_scale"},
    };
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        double multiplier = 1;
        NB_TRY(nb_config_real(checkpoint->config, names[i][0], &multiplier));
        NB_TRY(nb_checkpoint_add_real(checkpoint, names[i][1], multiplier));
    }
    return nb_llama_checkpoint.add_settings(checkpoint);
}

static nb_status add_granite_moe(nb_checkpoint *checkpoint) {
    checkpoint->plan.experts = 8;
    NB_TRY(nb_checkpoint_expert_counts(checkpoint, &checkpoint->plan.experts, 2));
    return add_granite(checkpoint);
}

/* ---- Granite 4.0 ---- */

static nb_status check_all_attention(const nb_checkpoint *checkpoint) {
    yyjson_val *types = nb_config_find(checkpoint->config, "layer_types");
    bool all_attend = yyjson_arr_size(types) == checkpoint->decoder.layers;
    size_t layer, count;
    yyjson_val *type;
    yyjson_arr_foreach (types, layer, count, type) {
        all_attend &= yyjson_equals_str(type, "attention") || yyjson_equals_str(type, "full_attention");
    }
    if (all_attend)
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "granitemoehybrid is supported only if layer_types is attention for "
                                         "each layer, and not with mamba layers");
}

static nb_status add_granite4(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config;
    NB_TRY(check_all_attention(checkpoint));
    uint32_t experts = 8;
    NB_TRY(nb_config_amount(config, "num_local_experts", &experts));
    if (experts)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "granitemoehybrid is supported only if num_local_experts is 0");
    if (!yyjson_equals_str(nb_json_get(config, "position_embedding_type"), "rope"))
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "granitemoehybrid is supported only if position_embedding_type is rope");
    checkpoint->decoder.mlp_width = 1024;
    NB_TRY(nb_checkpoint_count(checkpoint, "shared_intermediate_size", "feed_forward_length",
                               &checkpoint->decoder.mlp_width));
    return add_granite(checkpoint);
}

/* llama.cpp wants the gate and the up apart. */
static nb_status take_fused_mlp(nb_checkpoint *checkpoint, int layer) {
    static const char *const halves[] = {"ffn_gate.weight", "ffn_up.weight"};
    uint32_t rows = checkpoint->decoder.mlp_width;
    const nb_tensor *fused;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, "shared_mlp.input_linear.weight", false, &fused));
    if (fused->rank != 2 || fused->shape[1] != 2 * (uint64_t)rows)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is not a matrix with twice %u rows", fused->name, rows);
    nb_arena *arena = &checkpoint->store->metadata.arena;
    uint32_t *numbers = nb_arena_array(arena, fused->shape[1], sizeof *numbers);
    if (!numbers)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < fused->shape[1]; i++)
        numbers[i] = i;
    for (size_t i = 0; i < NB_COUNT(halves); i++) {
        nb_tensor half = *fused;
        NB_TRY(nb_tensor_select_rows(&half, numbers + i * rows, rows, arena));
        NB_TRY(nb_checkpoint_add(checkpoint, layer, halves[i], half));
    }
    return nb_checkpoint_take_weight(checkpoint, layer, "shared_mlp.output_linear", "ffn_down");
}

static nb_status convert_granite4(nb_checkpoint *checkpoint) {
    bool bias = checkpoint->decoder.attention_bias;
    nb_attention_parts attention = {.bias = bias, .output_bias = bias, .adjacent_pairs = true};
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(nb_checkpoint_take_attention(checkpoint, layer, attention));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", "ffn_norm"));
        NB_TRY(take_fused_mlp(checkpoint, layer));
    }
    return NB_OK;
}

#define DEFAULTS                                                                                             \
    {                                                                                                        \
        .layers = 32, .context = 2048, .width = 4096, .mlp_width = 11008, .vocabulary = 32000, .heads = 32,  \
        .epsilon = 1e-6, .rope_base = 1e4                                                                    \
    }

const nb_checkpoint_family nb_granite_checkpoint = {
    .model_type = "granite",
    .model_class = "GraniteForCausalLM",
    .architecture = "granite",
    .defaults = DEFAULTS,
    .add_settings = add_granite,
    .convert = nb_checkpoint_take_llama,
};

const nb_checkpoint_family nb_granite_moe_checkpoint = {
    .model_type = "granitemoe",
    .model_class = "GraniteMoeForCausalLM",
    .architecture = "granitemoe",
    .defaults = DEFAULTS,
    .add_settings = add_granite_moe,
    .convert = nb_checkpoint_take_llama,
};

const nb_checkpoint_family nb_granite4_checkpoint = {
    .model_type = "granitemoehybrid",
    .model_class = "GraniteMoeHybridForCausalLM",
    .architecture = "granite",
    .defaults = DEFAULTS,
    .add_settings = add_granite4,
    .convert = convert_granite4,
};
