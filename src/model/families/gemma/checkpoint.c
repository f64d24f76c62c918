/* Checkpoints of Gemma 1 to 4: the text model, alone or inside a multimodal one. */
#include "model/checkpoint/checkpoint.h"

#include <math.h>
#include <stdlib.h>

typedef struct heads {
    uint32_t size;
    uint32_t kv_count;
} heads;

/* Every `period`th layer is global, unless layer_types says. */
static nb_status read_layer_types(nb_checkpoint *checkpoint, uint32_t period, bool **sliding) {
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof **sliding, (void **)sliding));
    for (uint32_t layer = 0; layer < checkpoint->decoder.layers; layer++)
        (*sliding)[layer] = (layer + 1) % period;
    return nb_checkpoint_layer_types(checkpoint, *sliding);
}

static nb_status add_soft_cap(nb_checkpoint *checkpoint) {
    static const char name[] = "final_logit_softcapping";
    if (!nb_config_find(checkpoint->config, name))
        return NB_OK;
    double cap = 0;
    NB_TRY(nb_config_real(checkpoint->config, name, &cap));
    return nb_checkpoint_add_real(checkpoint, name, cap);
}

/* Adds the sliding layers' rotation, and gives the global layers' parameters. */
static nb_status add_sliding_rope(nb_checkpoint *checkpoint, double base, yyjson_val **global) {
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

static nb_status check_rope_type(yyjson_val *rope, const char *other, bool *is_default) {
    const char *type;
    NB_TRY(nb_config_rope_type(rope, &type));
    *is_default = strcmp(type, "default") == 0;
    if (*is_default || strcmp(type, other) == 0)
        return NB_OK;
    return NB_FAIL(NB_ERROR_UNSUPPORTED,
                   "rope type \"%s\" is not supported for this model, only default and %s", type, other);
}

static nb_status take_layer(nb_checkpoint *checkpoint, int layer, nb_attention_parts attention) {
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
    NB_TRY(read_layer_types(checkpoint, 2, &sliding));
    NB_TRY(nb_checkpoint_add_windows(checkpoint, sliding, 4096));
    return add_gemma(checkpoint);
}

static nb_status convert_gemma2(nb_checkpoint *checkpoint) {
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++)
        NB_TRY(take_layer(checkpoint, layer, (nb_attention_parts){0}));
    return NB_OK;
}

/* ---- Gemma 3 ---- */

static nb_status add_gemma3_rope(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config, *rope, *scaling;
    double base = checkpoint->decoder.rope_base, sliding_base = 1e4;
    NB_TRY(nb_config_real(config, "rope_local_base_freq", &sliding_base));
    NB_TRY(add_sliding_rope(checkpoint, sliding_base, &rope));
    NB_TRY(nb_config_real(config, "rope_theta", &base));
    NB_TRY(nb_config_real(rope, "rope_theta", &base));
    NB_TRY(nb_config_object(config, "rope_scaling", &scaling));
    if (yyjson_obj_size(scaling)) {
        if (!nb_config_find(scaling, "rope_type"))
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "rope_scaling in config.json has no rope_type");
        rope = scaling;
    }
    NB_TRY(check_rope_type(rope, "linear", &(bool){false}));
    return nb_checkpoint_add_rope(checkpoint, rope, base, checkpoint->decoder.head_size);
}

static nb_status add_gemma3(nb_checkpoint *checkpoint) {
    yyjson_val *config = checkpoint->config;
    NB_TRY(nb_config_refuse(config, "use_bidirectional_attention"));
    /* transformers takes these two settings and does not apply them, so their meaning is in doubt. */
    NB_TRY(nb_config_refuse(config, "attn_logit_softcapping"));
    NB_TRY(checkpoint->multimodal ? nb_config_refuse(config, "final_logit_softcapping")
                                  : add_soft_cap(checkpoint));
    NB_TRY(add_attention_scale(checkpoint));
    uint32_t period = 6;
    bool *sliding;
    NB_TRY(nb_config_count(config, "sliding_window_pattern", &period));
    NB_TRY(read_layer_types(checkpoint, period, &sliding));
    NB_TRY(nb_checkpoint_add_windows(checkpoint, sliding, 4096));
    return add_gemma3_rope(checkpoint);
}

static nb_status convert_gemma3(nb_checkpoint *checkpoint) {
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++)
        NB_TRY(take_layer(checkpoint, layer, (nb_attention_parts){.head_norms = true}));
    return NB_OK;
}

/* ---- Gemma 4 ---- */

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

/* llama.cpp wants rope_freqs even if all pairs turn. */
static nb_status add_gemma4_rope(nb_checkpoint *checkpoint, uint32_t head_size) {
    yyjson_val *rope;
    bool is_default;
    NB_TRY(nb_config_refuse(checkpoint->config, "rope_scaling"));
    NB_TRY(add_sliding_rope(checkpoint, 1e4, &rope));
    NB_TRY(check_rope_type(rope, "proportional", &is_default));
    NB_TRY(nb_checkpoint_add_rope(checkpoint, rope, checkpoint->decoder.rope_base, head_size));
    return is_default ? nb_checkpoint_add_partial_rope(checkpoint, rope ? 1 : 0.25, head_size) : NB_OK;
}

/* `window` and `embedding_width` are defaults. */
static nb_status add_gemma4_settings(nb_checkpoint *checkpoint, uint32_t window, uint32_t embedding_width) {
    yyjson_val *config = checkpoint->config;
    NB_TRY(nb_config_refuse(config, "enable_moe_block"));
    const char *bidirectional = yyjson_get_str(nb_json_get(config, "use_bidirectional_attention"));
    if (!bidirectional || strcmp(bidirectional, "vision") != 0)
        NB_TRY(nb_config_refuse(config, "use_bidirectional_attention"));
    NB_TRY(add_soft_cap(checkpoint));
    nb_layer_plan *plan = &checkpoint->plan;
    bool *sliding;
    NB_TRY(read_layer_types(checkpoint, 6, &sliding));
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
    return add_gemma4_settings(checkpoint, 512, 256);
}

static nb_status add_gemma4_unified(nb_checkpoint *checkpoint) {
    NB_TRY(add_gemma4_settings(checkpoint, 1024, 0));
    /* transformers gives this family no per-layer embeddings. */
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
        NB_TRY(take_layer(checkpoint, layer, attention));
        NB_TRY(nb_checkpoint_take(checkpoint, layer,
                                  (nb_module){"layer_scalar", "layer_output_scale", .bare = true}));
    }
    return plan->layer_embeddings ? take_per_layer_inputs(checkpoint) : NB_OK;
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
