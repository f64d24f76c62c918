/* Checkpoints of gpt-oss, with experts in packed MXFP4 or as floats. */
#include "model/checkpoint/checkpoint.h"

static nb_status add_experts_settings(nb_checkpoint *checkpoint) {
    const double fixed_alpha = 1.702;
    double alpha = fixed_alpha, limit = 7;
    NB_TRY(nb_config_real(checkpoint->config, "swiglu_alpha", &alpha));
    if ((float)alpha != (float)fixed_alpha)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "a swiglu_alpha other than 1.702 is not supported");
    NB_TRY(nb_config_real(checkpoint->config, "swiglu_limit", &limit));
    NB_TRY(nb_checkpoint_add_real(checkpoint, "swiglu_limit", limit));
    NB_TRY(nb_checkpoint_add_count(checkpoint, "expert_feed_forward_length", checkpoint->decoder.mlp_width));
    return nb_checkpoint_expert_counts(checkpoint, &(uint32_t){128}, 4);
}

static nb_status add_windows(nb_checkpoint *checkpoint) {
    bool *sliding;
    NB_TRY(nb_checkpoint_per_layer(checkpoint, sizeof *sliding, (void **)&sliding));
    for (uint32_t layer = 0; layer < checkpoint->decoder.layers; layer += 2)
        sliding[layer] = true;
    NB_TRY(nb_checkpoint_layer_types(checkpoint, sliding));
    return nb_checkpoint_add_windows(checkpoint, sliding, 128);
}

static nb_status add_rope(nb_checkpoint *checkpoint) {
    static const char fallback[] = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
                                   "\"original_max_position_embeddings\": 4096}";
    yyjson_doc *yarn = yyjson_read(fallback, strlen(fallback), 0);
    nb_status status = yarn ? nb_checkpoint_rope(checkpoint, yyjson_doc_get_root(yarn)) : NB_FAIL_MEMORY();
    yyjson_doc_free(yarn);
    return status;
}

static nb_status add_settings(nb_checkpoint *checkpoint) {
    NB_TRY(add_experts_settings(checkpoint));
    NB_TRY(add_windows(checkpoint));
    return add_rope(checkpoint);
}

static nb_status convert(nb_checkpoint *checkpoint) {
    bool bias = checkpoint->decoder.attention_bias;
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(
            nb_checkpoint_take_attention(checkpoint, layer, (nb_attention_parts){bias, .output_bias = bias}));
        NB_TRY(nb_checkpoint_take(checkpoint, layer,
                                  (nb_module){"self_attn.sinks", "attn_sinks", .bare = true}));
        NB_TRY(
            nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", "post_attention_norm"));
        NB_TRY(nb_checkpoint_take(checkpoint, layer,
                                  (nb_module){"mlp.router", "ffn_gate_inp", .has_bias = true}));
        NB_TRY(nb_checkpoint_take_interleaved_experts(checkpoint, layer));
    }
    return NB_OK;
}

const nb_checkpoint_family nb_gpt_oss_checkpoint = {
    .model_type = "gpt_oss",
    .model_class = "GptOssForCausalLM",
    .architecture = "gpt-oss",
    .quant_method = "mxfp4",
    .defaults = {.layers = 36,
                 .context = 131072,
                 .width = 2880,
                 .mlp_width = 2880,
                 .vocabulary = 201088,
                 .heads = 64,
                 .kv_heads = 8,
                 .head_size = 64,
                 .epsilon = 1e-5,
                 .rope_base = 15e4,
                 .attention_bias = true},
    .add_settings = add_settings,
    .convert = convert,
};
