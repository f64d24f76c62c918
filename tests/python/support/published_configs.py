"""Makes a tiny random checkpoint from a published config.json, of which only the sizes change."""

import json

import torch
import transformers

import families

LENGTH = 160
MAX_LAYERS = 6  # the longest pattern of layers
POSITIONS_DIVISOR = 128  # so that LENGTH tokens pass most windows and original contexts
TOWER = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "embed_dim": 32,
    "intermediate_size": 32,
    "out_hidden_size": 32,
    "output_proj_dims": 32,
    "mm_embed_dim": 32,
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 4,
    "deepstack_visual_indexes": [0],
}


def shrink_positions(settings):
    """Windows and contexts, at any depth."""
    for key, value in settings.items():
        if isinstance(value, dict):
            shrink_positions(value)
        elif value and key in ("sliding_window", "original_max_position_embeddings"):
            settings[key] = max(value // POSITIONS_DIVISOR, 5)
        elif value and key == "max_position_embeddings":
            settings[key] = max(value // POSITIONS_DIVISOR, LENGTH)


def shrink_layers(text, full):
    """Routed layers are kept few, since a token is of use only if no router is near a tie."""
    is_routed = text.get("num_experts") or text.get("num_local_experts")
    layers = min(full.num_hidden_layers, 2 if is_routed else MAX_LAYERS)
    layers = max(layers, text.get("full_attention_interval", 0))  # or none would attend
    if text.get("num_kv_shared_layers"):  # each kind of layer needs one with keys of its own
        layers, text["num_kv_shared_layers"] = 2 * MAX_LAYERS, MAX_LAYERS
    text["num_hidden_layers"] = layers
    for key in ("layer_types", "no_rope_layers"):
        if text.get(key):
            text[key] = text[key][:layers]
    if text.get("per_layer_config"):
        text["per_layer_config"] = {k: v for k, v in text["per_layer_config"].items() if int(k) < layers}


def shrink_text(text, full):
    """`full` is the published text model with its defaults. Heads keep their size, for the rotation."""
    stated = full.to_dict()
    heads, kv_heads = stated["num_attention_heads"], stated.get("num_key_value_heads")
    few_heads = 2 if kv_heads in (None, heads) else 4
    sizes = {"vocab_size": families.VOCABULARY, "intermediate_size": 48, "num_attention_heads": few_heads}
    derives_head_size = not text.get("head_dim") and stated.get("head_dim") in (
        None,
        full.hidden_size // heads,
    )
    sizes["hidden_size"] = few_heads * (full.hidden_size // heads) if derives_head_size else 64
    optional = {
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "vocab_size_per_layer_input": families.VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "moe_intermediate_size": 32,
        "shared_intermediate_size": 40,
        "shared_expert_intermediate_size": 40,
        "num_experts": 3,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "top_k_experts": 2,
        "mamba_n_heads": 2 * sizes["hidden_size"] // text.get("mamba_d_head", 1),
    }
    if key_heads := stated.get("linear_num_key_heads"):
        sizes["linear_num_key_heads"] = 2
        sizes["linear_num_value_heads"] = 2 * stated["linear_num_value_heads"] // key_heads
    sizes |= {key: size for key, size in optional.items() if text.get(key) or stated.get(key)}
    sizes |= {key: 0 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if stated.get(key)}
    shrink_layers(text, full)
    text |= sizes


def read(folder):
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def shrink(published, folder):
    config = json.loads(json.dumps(published))
    full = read(write_config(folder, config))
    shrink_text(config.get("text_config", config), full.get_text_config())
    shrink_positions(config)
    for name in ("vision_config", "audio_config"):
        if tower := getattr(full, name, None):
            sizes = {key: size for key, size in TOWER.items() if key in tower.to_dict()}
            config[name] = config.get(name, {}) | sizes
    config |= {key: 0 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if config.get(key)}
    return config


def sharpen(model):
    """Gives the scores a spread of 2, whatever the model's own scale, or one that reaches its soft cap."""
    for module in model.get_decoder().modules():
        if not hasattr(module, "scaling") or hasattr(module, "q_norm"):
            continue
        spread = 5 if getattr(module, "attn_logit_softcapping", None) else 2
        queries = module.q_proj.weight if hasattr(module, "q_proj") else module.qkv_proj.weight
        rows = module.config.num_attention_heads * module.head_dim
        queries[:rows] *= spread / (module.scaling * module.head_dim**0.5)


def build(published, folder):
    """Saves the checkpoint, with config.json spelt as it was published, and returns the model."""
    config = shrink(published, folder)
    settings = read(write_config(folder, config))
    is_whole = settings.get_text_config() is settings
    kind = transformers.AutoModelForCausalLM if is_whole else transformers.AutoModelForImageTextToText
    model = families.randomize(kind.from_config(settings, dtype=torch.float32, **families.PLAIN))
    sharpen(model)
    if hasattr(settings, "embedding_multiplier"):  # or the embedding would drown what the layers add
        model.model.embed_tokens.weight *= settings.residual_multiplier / settings.embedding_multiplier
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_config(folder, config)
    return model
