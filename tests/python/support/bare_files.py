"""Very small models and tokenizers, written with no library, for the tests of damage and limits."""

import json
import math
import random
import struct

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content | trim ~ '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 24
ITEM_BYTES = {"I32": 4, "F32": 4, "F16": 2, "BF16": 2, "U8": 1}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MIXTURE = EXPERTS | {"moe_intermediate_size": 8}
WINDOWS = {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 8}
GEMMA4 = WINDOWS | {"model_type": "gemma4_text", "global_head_dim": 16, "hidden_size_per_layer_input": 6}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}
MODELS = {
    "llama": {"num_hidden_layers": 1, "rope_scaling": LLAMA3},
    "wide": {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 8},
    "qwen2": WINDOWS | {"model_type": "qwen2", "use_sliding_window": True, "tie_word_embeddings": False},
    "qwen2_moe": MIXTURE
    | {"model_type": "qwen2_moe", "num_hidden_layers": 1, "shared_expert_intermediate_size": 8},
    "qwen3": {"model_type": "qwen3", "num_hidden_layers": 1, "rope_parameters": YARN},
    "qwen3_moe": MIXTURE | {"model_type": "qwen3_moe", "num_hidden_layers": 1, "mlp_only_layers": []},
    "qwen3_5": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": QWEN3_5
    | MIXTURE
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 8},
    "gpt_oss": EXPERTS | {"model_type": "gpt_oss", "num_hidden_layers": 1, "sliding_window": 2},
    "gpt_oss_packed": EXPERTS
    | WINDOWS
    | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "gemma3": WINDOWS | {"model_type": "gemma3_text", "final_logit_softcapping": 5.0},
    "gemma4": GEMMA4
    | {"num_hidden_layers": 3, "layer_types": ["full_attention", *WINDOWS["layer_types"]]}
    | {"num_kv_shared_layers": 1, "attention_k_eq_v": True, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_moe": GEMMA4
    | {"attention_k_eq_v": True, "vocab_size_per_layer_input": VOCABULARY, "enable_moe_block": True}
    | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8},
}


def config_of(name, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    return {"model_type": "llama", "tie_word_embeddings": True} | sizes | heads | MODELS[name] | changes


def attention_shapes(config, layer):
    family, width = config["model_type"], config["hidden_size"]
    apart = family == "gemma4_text" and config["layer_types"][layer] == "full_attention"
    head = config["global_head_dim" if apart else "head_dim"]
    shapes = {"q_proj.weight": [2 * head, width], "k_proj.weight": [head, width]}
    shapes |= {"o_proj.weight": [width, 2 * head]} | ({} if apart else {"v_proj.weight": [head, width]})
    if family.startswith(("qwen2", "gpt_oss")):
        shapes |= {"q_proj.bias": [2 * head], "k_proj.bias": [head], "v_proj.bias": [head]}
    if family.startswith(("qwen3", "gemma")):
        shapes |= {"q_norm.weight": [head], "k_norm.weight": [head]}
    if family.startswith("qwen3_5"):  # each head has a gate
        shapes["q_proj.weight"] = [4 * head, width]
    return shapes | ({"o_proj.bias": [width], "sinks": [2]} if family == "gpt_oss" else {})


def delta_net_shapes(config):
    width, heads, size = (
        config[key] for key in ("hidden_size", "linear_num_value_heads", "linear_value_head_dim")
    )
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    rows = {"qkv": channels, "z": heads * size, "a": heads, "b": heads}
    shapes = {f"in_proj_{name}.weight": [count, width] for name, count in rows.items()}
    shapes |= {"conv1d.weight": [channels, 1, config["linear_conv_kernel_dim"]], "norm.weight": [size]}
    return shapes | {"A_log": [heads], "dt_bias": [heads], "out_proj.weight": [width, heads * size]}


def mixer_shapes(config, layer):
    if "layer_types" in config and config["layer_types"][layer] == "linear_attention":
        return {f"linear_attn.{name}": shape for name, shape in delta_net_shapes(config).items()}
    return {f"self_attn.{name}": shape for name, shape in attention_shapes(config, layer).items()}


def mlp_shapes(config):
    family, width, hidden = config["model_type"], config["hidden_size"], config["intermediate_size"]
    count, narrow = config.get("num_local_experts"), config.get("moe_intermediate_size")

    def dense(prefix, size):
        sides = {"gate": [size, width], "up": [size, width], "down": [width, size]}
        return {f"{prefix}{part}_proj.weight": shape for part, shape in sides.items()}

    if family == "gpt_oss":
        shapes = {"router.weight": [count, width], "router.bias": [count]}
        for part, rows, columns in (("gate_up", 2 * hidden, width), ("down", width, hidden)):
            name, groups = f"experts.{part}_proj", [count, rows, columns // 32]
            packed = {f"{name}_blocks": [*groups, 16], f"{name}_scales": groups}
            shapes |= packed if "quantization_config" in config else {name: [count, columns, rows]}
            shapes[f"{name}_bias"] = [count, rows]
        return shapes
    if "shared_expert_intermediate_size" in config:
        shapes = {
            "experts.gate_up_proj": [count, 2 * narrow, width],
            "experts.down_proj": [count, width, narrow],
        }
        shapes |= dense("shared_expert.", config["shared_expert_intermediate_size"])
        return shapes | {"gate.weight": [count, width], "shared_expert_gate.weight": [1, width]}
    if family == "qwen3_moe":
        experts = [dense(f"experts.{index}.", narrow) for index in range(count)]
        return {"gate.weight": [count, width]} | {name: each[name] for each in experts for name in each}
    return dense("", hidden)


def routed_branch_shapes(config):
    """Gemma 4's, which is no part of its MLP."""
    count, width, hidden = config["num_experts"], config["hidden_size"], config["moe_intermediate_size"]
    norms = ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
    return {f"{name}.weight": [width] for name in norms} | {
        "router.proj.weight": [count, width],
        "router.scale": [width],
        "router.per_expert_scale": [count],
        "experts.gate_up_proj": [count, 2 * hidden, width],
        "experts.down_proj": [count, width, hidden],
    }


def tensors_of(config):
    """The entries of a safetensors header, less their offsets."""
    family, width, layers = config["model_type"], config["hidden_size"], config["num_hidden_layers"]
    own = config.get("hidden_size_per_layer_input")
    shapes = {"embed_tokens.weight": [config["vocab_size"], width], "norm.weight": [width]}
    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * family.startswith("gemma")
    common = {f"{name}_layernorm.weight": [width] for name in norms}
    common |= {f"mlp.{name}": shape for name, shape in mlp_shapes(config).items()}
    if config.get("enable_moe_block"):
        common |= routed_branch_shapes(config)
    if own:
        shapes["embed_tokens_per_layer.weight"] = [config["vocab_size"], layers * own]
        shapes["per_layer_model_projection.weight"] = [layers * own, width]
        shapes["per_layer_projection_norm.weight"] = [own]
        common |= {"per_layer_input_gate.weight": [own, width], "per_layer_projection.weight": [width, own]}
        common |= {"post_per_layer_input_norm.weight": [width], "layer_scalar": [1]}
    for layer in range(layers):
        mixer = mixer_shapes(config, layer)
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in (common | mixer).items()}
    shapes = {f"model.{name}": shape for name, shape in shapes.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = [config["vocab_size"], width]
    return {
        name: {"dtype": "U8" if name.endswith(("_blocks", "_scales")) else "F16", "shape": shape}
        for name, shape in shapes.items()
    }


def safetensors(entries):
    """Any two of the data's bytes are an F16 near 0.2, and any one an MXFP4 scale that is far below 1."""
    header, end = {}, 0
    for name, entry in entries.items():
        start, end = end, end + math.prod(entry["shape"]) * ITEM_BYTES[entry["dtype"]]
        header[name] = entry | {"data_offsets": [start, end]}
    text = json.dumps(header).encode()
    values = b"\x30\x34" if any(entry["dtype"] == "U8" for entry in entries.values()) else b"\x30\x34\xb1\xb5"
    return (
        struct.pack("<Q", len(text))
        + text
        + random.Random(0).randbytes(end).translate(values * (256 // len(values)))
    )


def tokenizer_of(sentencepiece=False, **changes):
    """A few letters and words. It drops other text, which keeps prompts short."""
    space = "▁" if sentencepiece else "Ġ"
    others = ["<0xC3>", "<0xA9>", "<0x0A>", "\0"] if sentencepiece else ["Ã", "©", "Ċ", "Ā"]
    merges = [["a", "b"], [space, "a"], [space, "ab"]]
    tokens = [*SPECIALS, "a", "b", space, *others, *map("".join, merges), "Yes", "No", "yes", "no"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "ignore_merges": True, "byte_fallback": sentencepiece}
    return {
        "added_tokens": [
            {"id": index, "content": text, "special": True} for index, text in enumerate(SPECIALS)
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Metaspace", "replacement": space}
        if sentencepiece
        else {"type": "ByteLevel"},
        "model": model | {"vocab": vocabulary, "merges": merges},
    } | changes


def splitting_at(*patterns):
    stages = [{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": each}} for each in patterns]
    return {"type": "Sequence", "pretokenizers": [*stages, {"type": "ByteLevel", "use_regex": False}]}


def tokenizer_files(*args, **changes):
    settings = {"eos_token": SPECIALS[2], "chat_template": CHATML}
    return {"tokenizer.json": tokenizer_of(*args, **changes), "tokenizer_config.json": settings}


def as_bytes(content):
    if isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    return content.encode() if isinstance(content, str) else content


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(as_bytes(content))
    return folder


def write_model(folder, name, **changes):
    config = config_of(name, **changes)
    files = {"config.json": config, "model.safetensors": safetensors(tensors_of(config))}
    return write_files(folder, files | tokenizer_files(name.startswith("gemma")))


def gguf_text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf_value(value):
    """A value with its type. Bytes are taken to be that already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return struct.pack("<I4sQ", 9, items[0][:4], len(items)) + b"".join(item[4:] for item in items)
    if isinstance(value, str):
        return struct.pack("<I", 8) + gguf_text(value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<Ii", 5, value)


def gguf_header(keys, tensors=()):
    """`tensors` has each one's name, shape (the row length first), type and offset."""
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))]
    parts += [gguf_text(key) + gguf_value(value) for key, value in keys.items()]
    for name, shape, kind, offset in tensors:
        parts.append(gguf_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
    return b"".join(parts)
