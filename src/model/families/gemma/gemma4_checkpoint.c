/* Checkpoints of Gemma 4: the text model, alone or inside a multimodal one. */
#include "model/families/gemma/checkpoint.h"

#include <stdlib.h>

typedef struct heads {
    uint32_t size;
    uint32_t kv_count;
} heads;

static nb_status read_overrides(const char *key, yyjson_val *overrides, uint32_t layers, heads *each) {
    char *end;
    unsigned long layer = strtoul(key, &end, 10);
    if (end == key || *end || layer >= layers || !yyjson_is_obj(overrides))
        return NB_FAIL(NB_ERROR_FORMAT, "\"%s\" in per_layer_config is not a layer with its settings", key);
    size_t index, count;
    yyjson_val *name, *value;
    yyjson_obj_foreach (overrides, index, count, name, value) {
        if (!yyjson_equals_str(name, "head_dim") && !yyjson_equals_str(name, "num_key_value_heads"))
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s in per_layer_config is not supported",
                           yyjson_get_str(name));
    }
    NB_TRY(nb_config_count(overrides, "head_dim", &each[layer].size));
    return nb_config_count(overrides, "num_key_value_heads", &each[layer].kv_count);
}

/* Newer configurations list the global layers' heads layer by layer. */
static nb_status read_per_layer_config(nb_checkpoint *checkpoint, const bool *sliding, heads *global) {
    uint32_t layers = checkpoint->decoder.layers;
    heads common = *global, *each;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *each, (void **)&each));
    for (uint32_t layer = 0; layer < layers; layer++)
        each[layer] = common;
    yyjson_val *listed;
    NB_TRY(nb_config_object(checkpoint->config, "per_layer_config", &listed));
    yyjson_obj_iter keys = yyjson_obj_iter_with(listed);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        NB_TRY(read_overrides(yyjson_get_str(key), yyjson_obj_iter_get_val(key), layers, each));
    *global = each[layers - 1];
    for (uint32_t layer = 0; layer < layers; layer++)
        if (memcmp(&each[layer], sliding[layer] ? &common : global, sizeof common) != 0)
            return NB_FAIL(NB_ERROR_UNSUPPORTED,
                           "per_layer_config is supported only if it changes all the global layers alike");
    return NB_OK;
}

static nb_status add_heads(nb_checkpoint *checkpoint, const bool *sliding, bool keys_as_values,
                           heads *global) {
    const nb_decoder_config *decoder = &checkpoint->decoder;
    *global = (heads){decoder->head_size, decoder->kv_heads};
    if (nb_json_get(checkpoint->config, "per_layer_config")) {
        NB_TRY(read_per_layer_config(checkpoint, sliding, global));
    } else {
        global->size = 512;
        NB_TRY(nb_config_count(checkpoint->config, "global_head_dim", &global->size));
        if (keys_as_values)
            NB_TRY(nb_config_count(checkpoint->config, "num_global_key_value_heads", &global->kv_count));
    }
    static const char *const keys[] = {"attention.key_length", "attention.value_length",
                                       "rope.dimension_count"};
    for (size_t i = 0; i < NB_COUNT(keys); i++) {
        NB_TRY(nb_checkpoint_add_count(checkpoint, keys[i], global->size));
        NB_TRY(nb_checkpoint_add_count(checkpoint, nb_name_of("%s_swa", keys[i]).text, decoder->head_size));
    }
    if (global->kv_count == decoder->kv_heads)
        return NB_OK;
    uint32_t *counts;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *counts, (void **)&counts));
    for (uint32_t layer = 0; layer < decoder->layers; layer++)
        counts[layer] = sliding[layer] ? decoder->kv_heads : global->kv_count;
    return nb_checkpoint_add_per_layer(checkpoint, "attention.head_count_kv", NB_VALUE_U32, counts);
}

/* The last layers use an earlier layer's keys and values, and may have an MLP twice as wide. */
static nb_status add_sharing(nb_checkpoint *checkpoint) {
    const nb_decoder_config *decoder = &checkpoint->decoder;
    uint32_t shared = 0, *widths;
    NB_TRY(nb_config_amount(checkpoint->config, "num_kv_shared_layers", &shared));
    if (shared >= decoder->layers)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "num_kv_shared_layers leaves no layer with keys of its own");
    NB_TRY(nb_checkpoint_add_count(checkpoint, "attention.shared_kv_layers", shared));
    checkpoint->plan.shared_kv_layers = shared;
    bool double_wide = false;
    NB_TRY(nb_config_flag(checkpoint->config, "use_double_wide_mlp", &double_wide));
    if (!double_wide)
        return NB_OK;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *widths, (void **)&widths));
    for (uint32_t layer = 0; layer < decoder->layers; layer++)
        widths[layer] = decoder->mlp_width * (layer + shared < decoder->layers ? 1 : 2);
    return nb_checkpoint_add_per_layer(checkpoint, "feed_forward_length", NB_VALUE_U32, widths);
}

/* `width` is the default. */
static nb_status add_per_layer_inputs(nb_checkpoint *checkpoint, uint32_t width) {
    uint32_t vocabulary = checkpoint->family->defaults.vocabulary;
    if (yyjson_is_null(nb_json_get(checkpoint->config, "hidden_size_per_layer_input")))
        width = 0;
    NB_TRY(nb_config_amount(checkpoint->config, "hidden_size_per_layer_input", &width));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "embedding_length_per_layer_input", width));
    if (!width)
        return NB_OK;
    NB_TRY(nb_config_count(checkpoint->config, "vocab_size_per_layer_input", &vocabulary));
    if (vocabulary != checkpoint->decoder.vocabulary)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "a vocab_size_per_layer_input other than vocab_size is not supported");
    checkpoint->plan.layer_embeddings = true;
    return NB_OK;
}

static nb_status take_per_layer_inputs(nb_checkpoint *checkpoint) {
    static const char *const names[][2] = {{"embed_tokens_per_layer", "per_layer_token_embd"},
                                           {"per_layer_model_projection", "per_layer_model_proj"},
                                           {"per_layer_projection_norm", "per_layer_proj_norm"}};
    for (size_t i = 0; i < NB_COUNT(names); i++)
        NB_TRY(nb_checkpoint_take_weight(checkpoint, NB_NO_LAYER, names[i][0], names[i][1]));
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "per_layer_input_gate", "inp_gate"));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "per_layer_projection", "proj"));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_per_layer_input_norm", "post_norm"));
    }
    return NB_OK;
}

/* These settings have no defaults. */
static nb_status add_required_count(nb_checkpoint *checkpoint, const char *name, const char *key,
                                    uint32_t *value) {
    if (!nb_config_find(checkpoint->config, name))
        return NB_FAIL(NB_ERROR_FORMAT, "config.json sets enable_moe_block, but has no %s", name);
    return nb_checkpoint_count(checkpoint, name, key, value);
}

/* With enable_moe_block, each layer has a routed branch beside its dense one. */
static nb_status add_experts(nb_checkpoint *checkpoint) {
    bool routed = false;
    NB_TRY(nb_config_flag(checkpoint->config, "enable_moe_block", &routed));
    if (!routed)
        return NB_OK;
    uint32_t used = 0, width = 0;
    NB_TRY(add_required_count(checkpoint, "num_experts", "expert_count", &checkpoint->plan.experts));
    NB_TRY(add_required_count(checkpoint, "top_k_experts", "expert_used_count", &used));
    if (used > checkpoint->plan.experts)
        return NB_FAIL(NB_ERROR_FORMAT, "top_k_experts in config.json is more than num_experts");
    return add_required_count(checkpoint, "moe_intermediate_size", "expert_feed_forward_length", &width);
}

static nb_status take_routed_branch(nb_checkpoint *checkpoint, int layer) {
    static const char *const weights[][2] = {{"post_feedforward_layernorm_1", "post_ffw_norm_1"},
                                             {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
                                             {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
                                             {"router.proj", "ffn_gate_inp"}};
    static const char *const scales[][2] = {{"router.scale", "ffn_gate_inp.scale"},
                                            {"router.per_expert_scale", "ffn_down_exps.scale"}};
    for (size_t i = 0; i < NB_COUNT(weights); i++)
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, weights[i][0], weights[i][1]));
    for (size_t i = 0; i < NB_COUNT(scales); i++) {
        const nb_tensor *stored;
        NB_TRY(nb_checkpoint_need(checkpoint, layer, scales[i][0], false, &stored));
        NB_TRY(nb_checkpoint_add(checkpoint, layer, scales[i][1], *stored));
    }
    return nb_checkpoint_take_experts(checkpoint, layer, "experts");
}

/* llama.cpp wants rope_freqs even if all pairs turn. */
static nb_status add_gemma4_rope(nb_checkpoint *checkpoint, uint32_t head_size) {
    yyjson_val *rope;
    bool is_default;
    NB_TRY(nb_config_refuse(checkpoint->config, "rope_scaling"));
    NB_TRY(nb_gemma_add_sliding_rope(checkpoint, 1e4, &rope));
    NB_TRY(nb_gemma_check_rope_type(rope, "proportional", &is_default));
    NB_TRY(nb_checkpoint_add_rope(checkpoint, rope, checkpoint->decoder.rope_base, head_size));
    return is_default ? nb_checkpoint_add_partial_rope(checkpoint, rope ? 1 : 0.25, head_size) : NB_OK;
}

/* `window` and `embedding_width` are defaults. */
static nb_status add_gemma4_settings(nb_checkpoint *checkpoint, uint32_t window, uint32_t embedding_width) {
    yyjson_val *config = checkpoint->config;
    const char *bidirectional = yyjson_get_str(nb_json_get(config, "use_bidirectional_attention"));
    if (!bidirectional || strcmp(bidirectional, "vision") != 0)
        NB_TRY(nb_config_refuse(config, "use_bidirectional_attention"));
    NB_TRY(nb_gemma_add_soft_cap(checkpoint));
    nb_layer_plan *plan = &checkpoint->plan;
    bool *sliding;
    NB_TRY(nb_gemma_read_layer_types(checkpoint, 6, &sliding));
    sliding[checkpoint->decoder.layers - 1] = false; /* as transformers forces it */
    plan->sliding = sliding;
    NB_TRY(nb_checkpoint_add_windows(checkpoint, sliding, window));
    NB_TRY(nb_config_flag(config, "attention_k_eq_v", &plan->keys_as_values));
    heads global;
    NB_TRY(add_heads(checkpoint, sliding, plan->keys_as_values, &global));
    NB_TRY(add_sharing(checkpoint));
    NB_TRY(add_per_layer_inputs(checkpoint, embedding_width));
    return add_gemma4_rope(checkpoint, global.size);
}

static nb_status add_gemma4(nb_checkpoint *checkpoint) {
    NB_TRY(add_gemma4_settings(checkpoint, 512, 256));
    return add_experts(checkpoint);
}

static nb_status add_gemma4_unified(nb_checkpoint *checkpoint) {
    NB_TRY(add_gemma4_settings(checkpoint, 1024, 0));
    /* transformers gives this family neither experts nor per-layer embeddings. */
    NB_TRY(nb_config_refuse(checkpoint->config, "enable_moe_block"));
    return checkpoint->plan.layer_embeddings
               ? nb_config_refuse(checkpoint->config, "hidden_size_per_layer_input")
               : NB_OK;
}

static nb_status convert_gemma4(nb_checkpoint *checkpoint) {
    const nb_layer_plan *plan = &checkpoint->plan;
    int layers = (int)checkpoint->decoder.layers;
    for (int layer = 0; layer < layers; layer++) {
        nb_attention_parts attention = {.head_norms = true,
                                        .keys_as_values = plan->keys_as_values && !plan->sliding[layer],
                                        .shares_kv = layer + (int)plan->shared_kv_layers >= layers};
        NB_TRY(nb_gemma_take_layer(checkpoint, layer, attention));
        NB_TRY(nb_checkpoint_take(checkpoint, layer,
                                  (nb_module){"layer_scalar", "layer_output_scale", .bare = true}));
        if (plan->experts)
            NB_TRY(take_routed_branch(checkpoint, layer));
    }
    return plan->layer_embeddings ? take_per_layer_inputs(checkpoint) : NB_OK;
}

const nb_checkpoint_family nb_gemma4_checkpoint = {
    .model_type = "gemma4_text",
    .model_class = "Gemma4ForCausalLM",
    .multimodal_type = "gemma4",
    .multimodal_class = "Gemma4ForConditionalGeneration",
    .architecture = "gemma4",
    .gelu = true,
    .activation_key = "hidden_activation",
    .per_layer_config = true,
    .defaults = {.layers = 30,
                 .context = 131072,
                 .width = 2304,
                 .mlp_width = 9216,
                 .vocabulary = 262144,
                 .heads = 8,
                 .kv_heads = 4,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e6,
                 .tied = true},
    .add_settings = add_gemma4,
    .convert = convert_gemma4,
};

/* The 12B model, which takes images and sound with no encoder. */
const nb_checkpoint_family nb_gemma4_unified_checkpoint = {
    .model_type = "gemma4_unified_text",
    .model_class = "Gemma4UnifiedForCausalLM",
    .multimodal_type = "gemma4_unified",
    .multimodal_class = "Gemma4UnifiedForConditionalGeneration",
    .architecture = "gemma4",
    .gelu = true,
    .activation_key = "hidden_activation",
    .per_layer_config = true,
    .defaults = {.layers = 30,
                 .context = 262144,
                 .width = 2304,
                 .mlp_width = 9216,
                 .vocabulary = 262144,
                 .heads = 8,
                 .kv_heads = 4,
                 .head_size = 256,
                 .epsilon = 1e-6,
                 .rope_base = 1e6,
                 .tied = true},
    .add_settings = add_gemma4_unified,
    .convert = convert_gemma4,
};
