"""The sizes of published models, under the keys of their config.json."""

SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)


def shape(model_type, sizes, **settings):
    """`sizes` are those of SIZE_KEYS. The context, epsilon and rotation cost no time, so all share them."""
    common = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    return {"model_type": model_type, **dict(zip(SIZE_KEYS, sizes, strict=True)), **common, **settings}


def qwen35(sizes, value_heads, **settings):
    return shape(
        "qwen3_5_moe_text" if "num_experts" in settings else "qwen3_5_text",
        (*sizes, 256, 248320),
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        **settings,
    )


SHAPES = {
    "llama-3.2-1b": shape("llama", (16, 2048, 8192, 32, 8, 64, 128256), tie_word_embeddings=True),
    "llama-3.1-8b": shape("llama", (32, 4096, 14336, 32, 8, 128, 128256)),
    "qwen3-0.6b": shape("qwen3", (28, 1024, 3072, 16, 8, 128, 151936), tie_word_embeddings=True),
    "qwen3-30b-a3b": shape(
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 128, 151936),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "qwen3.5-0.8b": qwen35((24, 1024, 3584, 8, 2), 16, tie_word_embeddings=True),
    "qwen3.5-4b": qwen35((32, 2560, 9216, 16, 4), 32, tie_word_embeddings=True),
    "qwen3.5-9b": qwen35((32, 4096, 12288, 16, 4), 32),
    "qwen3.5-27b": qwen35((64, 5120, 17408, 24, 4), 48),
    "qwen3.5-35b-a3b": qwen35(
        (40, 2048, None, 16, 2),
        32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gpt-oss-20b": shape(
        "gpt_oss",
        (24, 2880, 2880, 64, 8, 64, 201088),
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        rope_scaling={"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096},
    ),
    "gemma-4-26b-a4b": shape(
        "gemma4_text",
        (30, 2816, 2112, 16, 8, 256, 262144),
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        sliding_window=1024,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30,
    ),
}
