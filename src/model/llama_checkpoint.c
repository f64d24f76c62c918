/* The Llama family's checkpoints. The defaults are those of transformers' LlamaConfig. */
#include "model/checkpoint.h"

#include "base/error.h"

typedef struct settings {
    uint32_t layers;
    uint32_t context;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;
    bool tied;
    bool attention_bias;
    bool mlp_bias;
} settings;

static nb_status read_settings(nb_checkpoint *checkpoint, settings *llama) {
    const char *activation = "silu";
    NB_TRY(nb_config_text(checkpoint->config, "hidden_act", &activation));
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "hidden_act \"%s\" is not supported, only silu", activation);

    *llama = (settings){.layers = 32, .context = 2048, .heads = 32};
    uint32_t width = 4096;
    NB_TRY(nb_checkpoint_count(checkpoint, "num_hidden_layers", "block_count", &llama->layers));
    NB_TRY(nb_checkpoint_count(checkpoint, "max_position_embeddings", "context_length", &llama->context));
    NB_TRY(nb_checkpoint_count(checkpoint, "hidden_size", "embedding_length", &width));
    NB_TRY(nb_checkpoint_count(checkpoint, "intermediate_size", "feed_forward_length", &(uint32_t){11008}));
    NB_TRY(nb_checkpoint_count(checkpoint, "vocab_size", "vocab_size", &(uint32_t){32000}));
    NB_TRY(nb_checkpoint_count(checkpoint, "num_attention_heads", "attention.head_count", &llama->heads));
    llama->kv_heads = llama->heads;
    llama->head_size = width / llama->heads;
    NB_TRY(
        nb_checkpoint_count(checkpoint, "num_key_value_heads", "attention.head_count_kv", &llama->kv_heads));
    NB_TRY(nb_checkpoint_count(checkpoint, "head_dim", "attention.key_length", &llama->head_size));
    NB_TRY(nb_checkpoint_count(checkpoint, "head_dim", "attention.value_length", &llama->head_size));
    NB_TRY(nb_checkpoint_count(checkpoint, "head_dim", "rope.dimension_count", &llama->head_size));
    NB_TRY(
        nb_checkpoint_real(checkpoint, "rms_norm_eps", "attention.layer_norm_rms_epsilon", &(double){1e-6}));
    NB_TRY(nb_config_flag(checkpoint->config, "tie_word_embeddings", &llama->tied));
    NB_TRY(nb_config_flag(checkpoint->config, "attention_bias", &llama->attention_bias));
    return nb_config_flag(checkpoint->config, "mlp_bias", &llama->mlp_bias);
}

static nb_status convert(nb_checkpoint *checkpoint) {
    settings llama;
    NB_TRY(read_settings(checkpoint, &llama));
    const nb_module modules[] = {
        {"input_layernorm", "attn_norm", .has_bias = false},
        {"self_attn.q_proj", "attn_q", llama.attention_bias, llama.heads, llama.head_size},
        {"self_attn.k_proj", "attn_k", llama.attention_bias, llama.kv_heads, llama.head_size},
        {"self_attn.v_proj", "attn_v", .has_bias = llama.attention_bias},
        {"self_attn.o_proj", "attn_output", .has_bias = llama.attention_bias},
        {"post_attention_layernorm", "ffn_norm", .has_bias = false},
        {"mlp.gate_proj", "ffn_gate", .has_bias = llama.mlp_bias},
        {"mlp.up_proj", "ffn_up", .has_bias = llama.mlp_bias},
        {"mlp.down_proj", "ffn_down", .has_bias = llama.mlp_bias},
    };
    NB_TRY(nb_checkpoint_take_embeddings(checkpoint, llama.tied));
    for (uint32_t layer = 0; layer < llama.layers; layer++)
        for (size_t i = 0; i < NB_COUNT(modules); i++)
            NB_TRY(nb_checkpoint_take_layer(checkpoint, layer, modules[i]));
    NB_TRY(nb_checkpoint_take(checkpoint, (nb_module){.stored_name = "model.norm", .name = "output_norm"}));
    return nb_checkpoint_rope(checkpoint, llama.head_size, llama.context);
}

const nb_checkpoint_family nb_llama_checkpoint = {"llama", "LlamaForCausalLM", "llama", convert};
