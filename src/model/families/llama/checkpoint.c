/* The Llama family's checkpoints. */
#include "model/checkpoint/checkpoint.h"

static nb_status convert(nb_checkpoint *checkpoint) {
    bool bias = checkpoint->decoder.attention_bias, mlp_bias = false;
    NB_TRY(nb_config_flag(checkpoint->config, "mlp_bias", &mlp_bias));
    nb_attention_parts attention = {.bias = bias, .output_bias = bias, .adjacent_pairs = true};
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(nb_checkpoint_take_attention(checkpoint, layer, attention));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", "ffn_norm"));
        NB_TRY(nb_checkpoint_take_mlp(checkpoint, layer, "mlp", "", mlp_bias));
    }
    return nb_checkpoint_rope(checkpoint, NULL);
}

const nb_checkpoint_family nb_llama_checkpoint = {
    .model_type = "llama",
    .model_class = "LlamaForCausalLM",
    .architecture = "llama",
    .defaults = {.layers = 32,
                 .context = 2048,
                 .width = 4096,
                 .mlp_width = 11008,
                 .vocabulary = 32000,
                 .heads = 32,
                 .epsilon = 1e-6,
                 .rope_base = 1e4},
    .convert = convert,
};
