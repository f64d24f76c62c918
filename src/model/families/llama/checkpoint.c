/* The Llama family's checkpoints. */
#include "model/checkpoint/checkpoint.h"

static nb_status add_settings(nb_checkpoint *checkpoint) {
    NB_TRY(nb_config_flag(checkpoint->config, "mlp_bias", &checkpoint->plan.mlp_bias));
    return nb_checkpoint_rope(checkpoint, NULL);
}

/* The router's name is that of Mixtral, of Granite, or one that transformers gives them in memory. */
static nb_status take_mixture(nb_checkpoint *checkpoint, int layer) {
    static const char *const routers[] = {"block_sparse_moe.gate", "block_sparse_moe.router.layer",
                                          "mlp.gate"};
    const char *router = routers[0];
    for (size_t i = 0; i < NB_COUNT(routers); i++)
        if (nb_checkpoint_claim(checkpoint, layer, nb_name_of("%s.weight", routers[i]).text))
            router = routers[i];
    NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, router, "ffn_gate_inp"));
    return nb_checkpoint_take_experts(checkpoint, layer, "mlp.experts");
}

nb_status nb_checkpoint_take_llama(nb_checkpoint *checkpoint) {
    const nb_layer_plan *plan = &checkpoint->plan;
    bool bias = checkpoint->decoder.attention_bias;
    nb_attention_parts attention = {.bias = bias, .output_bias = bias, .adjacent_pairs = true};
    for (int layer = 0; layer < (int)checkpoint->decoder.layers; layer++) {
        NB_TRY(nb_checkpoint_take_attention(checkpoint, layer, attention));
        NB_TRY(nb_checkpoint_take_weight(checkpoint, layer, "post_attention_layernorm", "ffn_norm"));
        NB_TRY(plan->experts ? take_mixture(checkpoint, layer)
                             : nb_checkpoint_take_mlp(checkpoint, layer, "mlp", "", plan->mlp_bias));
    }
    return NB_OK;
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
    .add_settings = add_settings,
    .convert = nb_checkpoint_take_llama,
};
