/* Checkpoints of Phi-3, Phi-3.5 and Phi-4. Their fused tensors stay fused, as llama.cpp wants them. */
#include "model/checkpoint/checkpoint.h"

static nb_status add_settings(nb_checkpoint *checkpoint) {
    NB_TRY(nb_checkpoint_rope(checkpoint, NULL));
    return nb_checkpoint_add_common_window(checkpoint, 0, false);
}

static nb_status convert(nb_checkpoint *checkpoint) {
    static const char *const names[][2] = {
        {"input_layernorm", "attn_norm"},    {"self_attn.qkv_proj", "attn_qkv"},
        {"self_attn.o_proj", "attn_output"}, {"post_attention_layernorm", "ffn_norm"},
        {"mlp.gate_up_proj", "ffn_up"},      {"mlp.down_proj", "ffn_down"},
    };
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++)
        for (size_t i = 0; i < NB_COUNT(names); i++)
            NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, names[i][0], names[i][1]));
    return NB_OK;
}

const nb_checkpoint_family nb_phi3_checkpoint = {
    .model_type = "phi3",
    .model_class = "Phi3ForCausalLM",
    .architecture = "phi3",
    .longrope_only = true,
    .partial_rotation = true,
    .defaults = {.layers = 32,
                 .context = 4096,
                 .original_context = 4096,
                 .width = 3072,
                 .mlp_width = 8192,
                 .vocabulary = 32064,
                 .heads = 32,
                 .epsilon = 1e-5,
                 .rope_base = 1e4},
    .add_settings = add_settings,
    .convert = convert,
};
