"""Tiny random models of each family, made by transformers, as checkpoints and as GGUF files."""

import copy
import functools
import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import model_files
from llama_cpp_files import source_folder

VOCABULARY, LENGTH = 331, 75
SLIDING, FULL = "sliding_attention", "full_attention"
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 45}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 67}
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 11}
GEMMA3 = {"num_hidden_layers": 6, "sliding_window": 11, "query_pre_attn_scalar": 16}
GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "sliding_window": 11,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 22,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 5.0,
}

# As in 26B-A4B, each layer has a dense and a routed branch, and the global ones have no V.
GEMMA4_MOE = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 45,
}

# As with its 2112 and 704, a down matrix's rows end one or three quarters into a block of 256.
GEMMA4_TAILS = {"hidden_size": 256, "intermediate_size": 320, "moe_intermediate_size": 192}


def gemma_rope(sliding_base, **full):
    return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": sliding_base}, FULL: full}}


# The family and its settings. llama.cpp's converter has keys for all that these say.
STANDARD = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", SHARED),
    "qwen3": ("qwen3", {"head_dim": 40, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": ("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}),
    "gpt_oss_packed": ("gpt_oss", GPT_OSS | {"hidden_size": 96, "intermediate_size": 160, "head_dim": 64}),
    "gemma3": ("gemma3_text", GEMMA3 | gemma_rope(1e4, rope_type="linear", rope_theta=1e6, factor=8.0)),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "gemma4_k_eq_v": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"head_dim": 256, "global_head_dim": 512, "use_double_wide_mlp": False},
    ),
}
# These need Nibble's own keys.
UNUSUAL = {
    "qwen2_window": ("qwen2", WINDOW | {"max_window_layers": 1, "sliding_window": 40}),
    "qwen2_moe_mixed": (
        "qwen2_moe",
        SHARED | WINDOW | {"norm_topk_prob": True, "qkv_bias": False, "decoder_sparse_step": 2},
    ),
    "qwen3_biases": (
        "qwen3",
        WINDOW
        | {"attention_bias": True, "layer_types": [SLIDING, FULL], "rms_norm_eps": 0.05}
        | {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 4.0, "beta_slow": 0.5}},
    ),
    "qwen3_moe_mixed": ("qwen3_moe", EXPERTS | WINDOW | {"mlp_only_layers": [1]}),
    "gpt_oss_limit": (
        "gpt_oss",
        GPT_OSS
        | {"swiglu_limit": 1.5, "layer_types": [FULL, SLIDING], "attention_bias": False}
        | {"rope_parameters": YARN},
    ),
    "gemma3_scaled": (
        "gemma3_text",
        GEMMA3
        | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "query_pre_attn_scalar": 7}
        | {"attention_bias": True, "tie_word_embeddings": False, "final_logit_softcapping": 2.0}
        | gemma_rope(50.0, rope_type="default", rope_theta=2e3),
    ),
    "gemma4_biases": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 1}
        | {"attention_bias": True, "attention_k_eq_v": True, "use_double_wide_mlp": False}
        | gemma_rope(50.0, rope_type="proportional", rope_theta=2e3, partial_rotary_factor=0.5, factor=2.0),
    ),
}
VARIANTS = STANDARD | UNUSUAL


def longrope(pairs, **others):
    rng = np.random.default_rng(pairs)
    short, long = (np.sort(rng.uniform(1, top, pairs)).round(3).tolist() for top in (2, 20))
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": short, "long_factor": long}
    return {"original_max_position_embeddings": 128, "rope_parameters": rope | others}


WHOLE_HEADS = {"hidden_size": 96, "pad_token_id": None}  # for those whose head size follows from the width
GRANITE = WHOLE_HEADS | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.05,
}
MIXTURE = {"num_local_experts": 5, "num_experts_per_tok": 2}
MINISTRAL3 = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
GEMMA2 = {"sliding_window": 11, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.5}
# Families that differ little from those above. llama.cpp's converter has keys for all that these say.
RELATIVES = {
    "mistral": ("mistral", {"sliding_window": None}),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL3 | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "mixtral": ("mixtral", MIXTURE),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "pad_token_id": None}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite_moe": ("granitemoe", GRANITE | MIXTURE),
    "granite4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 3}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 101},
    ),
    "phi3": ("phi3", WHOLE_HEADS | {"sliding_window": 11}),
    "phi3_long": ("phi3", WHOLE_HEADS | longrope(8)),
    "phi4_mini": (
        "phi3",
        WHOLE_HEADS | longrope(6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True},
    ),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA2 | {"final_logit_softcapping": 2.0}),
}
# These need Nibble's own keys.
UNUSUAL_RELATIVES = {
    "mistral_window": ("mistral", {"sliding_window": 11}),
    "ministral": ("ministral", {"sliding_window": 11, "layer_types": [FULL, SLIDING]}),
    "llama_long": ("llama", longrope(8, attention_factor=1.4)),
    "smollm3_window": ("smollm3", WINDOW | {"no_rope_layers": [0, 1], "pad_token_id": None}),
    "gemma2_scaled": ("gemma2", GEMMA2 | {"query_pre_attn_scalar": 7, "final_logit_softcapping": None}),
}
LINEAR = "linear_attention"
# Only with more value heads than key heads do checkpoints and GGUF files differ in their order.
QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
# Gated delta nets beside attention. llama.cpp runs the first two.
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | SHARED),
    "qwen3_5_uneven": (
        "qwen3_5_text",
        QWEN3_5
        | {"layer_types": [FULL, LINEAR, FULL, LINEAR], "linear_conv_kernel_dim": 3, "rms_norm_eps": 0.01}
        | {"linear_num_key_heads": 3, "linear_key_head_dim": 24, "linear_value_head_dim": 10}
        | {"attention_bias": True, "tie_word_embeddings": True}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
}
EVERY_VARIANT = VARIANTS | RELATIVES | UNUSUAL_RELATIVES | HYBRIDS
NORMS_FROM_ZERO = ("gemma", "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
ARCHITECTURES = {
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen2_moe": gguf.MODEL_ARCH.QWEN2MOE,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
}


def config_of(variant, **changes):
    family, settings = EVERY_VARIANT[variant]
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(COMMON | settings | changes))


def randomize(model):
    """Activations stay near 1, attention is sharp, and no norm, bias, sink or scalar is neutral."""
    torch.manual_seed(0)
    family = model.config.get_text_config().model_type
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        if "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            weight.uniform_(0.5, 1.5)
            if family in NORMS_FROM_ZERO and "linear_attn" not in name:
                weight -= 1
            if family.startswith("gemma4") and "q_norm" in name:  # its attention has no scale
                weight *= 1.5 * len(weight) ** -0.5
            if "layer_scalar" in name:
                weight.copy_(0.6 if weight < 1 else 1.3)
            if name.endswith("router.scale"):  # which the router divides by this again
                weight *= len(weight) ** 0.5
        elif "A_log" in name:  # some heads forget within a few tokens, and some only after thousands
            weight.copy_(torch.linspace(-8, 1.5, len(weight))[torch.randperm(len(weight))])
        elif "dt_bias" in name:
            weight.normal_(0, 1.5)
        elif "sinks" in name:
            weight.normal_(2, 1)
        elif "bias" in name or weight.ndim < 2:
            weight.normal_(0, 0.3)
        elif "embed" in name:
            weight.normal_(0, weight.shape[1] ** -0.5 if "gemma" in family else 0.3)
        else:
            weight.normal_(0, weight.shape[1 if family == "gpt_oss" else -1] ** -0.5)
    return model


def build(variant, **changes):
    config = config_of(variant, **changes)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, **PLAIN))
    if config.model_type == "gpt_oss":  # transformers 5.17 has 7 here whatever the setting says
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(config, "swiglu_limit", 7.0)
    return model


def logits_of(model, ids):
    return model(torch.tensor([list(map(int, ids))]), use_cache=False).logits[0].double().numpy()


class HalfCache(transformers.DynamicCache):
    """Rounds keys and values to f16, as Nibble's cache does."""

    def update(self, keys, values, *others, **named):
        return super().update(keys.half().float(), values.half().float(), *others, **named)


def logits_with_half_cache(model, ids):
    cache = HalfCache(config=model.config)
    return model(torch.tensor([list(map(int, ids))]), cache=cache).logits[0].double().numpy()


def logits_and_near_ties(model, ids):
    """With the positions where a router is so near a tie that rounding alone would pick another expert."""
    config, near_ties = model.config.get_text_config(), np.zeros(len(ids), bool)
    used = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)

    def note(router, inputs):
        scores = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        best = scores.reshape(len(ids), -1).topk(used + 1).values
        near_ties[(best[:, -2] - best[:, -1] < 0.04).numpy()] = True

    hooks = [router.register_forward_pre_hook(note) for router in routers_of(model)]
    logits = logits_of(model, ids)
    for hook in hooks:
        hook.remove()
    return logits, near_ties


def routers_of(model):
    """Their matrices. Gemma 4's is a part of its router."""
    routers = [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]
    return [getattr(router, "proj", router) for router in routers]


def clear_ids(model, length=LENGTH):
    """Random ids for which no router is near a tie."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, VOCABULARY, length)
    while routers_of(model) and (close := logits_and_near_ties(model, ids)[1]).any():
        ids[close] = rng.integers(0, VOCABULARY, close.sum())
    return ids


def pack_experts(model):
    """Random MXFP4 experts. The model gets their expansion by transformers."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return packed


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(drop)}))
    return folder


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def put_tensors(folder, tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return folder


class Sample:
    """A variant's model in transformers, its checkpoint, and some ids with their logits."""

    def __init__(self, variant, folder, **changes):
        self.model, self.folder = build(variant, **changes), folder
        self.settings = COMMON | EVERY_VARIANT[variant][1] | changes
        self.packed = pack_experts(self.model) if "packed" in variant else {}
        self.model.save_pretrained(folder)
        if self.packed:
            floats = {k: v for k, v in tensors_in(folder).items() if f"{k}_blocks" not in self.packed}
            put_tensors(folder, floats | self.packed)
            edit_config(folder, quantization_config={"quant_method": "mxfp4"})

    @functools.cached_property
    def ids(self):
        return clear_ids(self.model)

    @functools.cached_property
    def logits(self):
        return logits_of(self.model, self.ids)


def mxfp4_rows(blocks, scales):
    """GGUF's blocks: the scale, then values j and j + 16 in byte j."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    data = torch.cat([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
    return data.flatten(-2).numpy(), model_files.Q.MXFP4


def gguf_parts(sample):
    """The model's tensors with gate and up apart, a row for each output, and names that end as GGUF's do."""
    family = sample.model.config.model_type
    for name, tensor in sample.model.state_dict().items():
        if name == "lm_head.weight" and sample.model.config.tie_word_embeddings:
            continue
        stem = name.removesuffix(".weight").removesuffix(".bias").removesuffix("_bias")
        suffix = ".bias" if name.endswith("bias") else ".weight"
        if family == "gemma3_text" and "norm" in name:
            tensor = tensor + 1
        if family == "gpt_oss" and tensor.ndim == 3:
            tensor = tensor.mT
        if name.endswith("router.scale"):
            stem, suffix = name.replace("router.scale", "router.proj"), ".scale"
        if name.endswith("per_expert_scale"):
            stem, suffix = name.replace("router.per_expert_scale", "experts.down_proj"), ".scale"
        if family == "gemma4_text":  # the gguf package has names only for its fused experts
            stem = stem.replace(".experts.", ".mlp.experts.")
        parts = {stem: ...}
        if stem.endswith("gate_up_proj"):
            half = tensor.shape[1] // 2
            halves = np.s_[:, ::2], np.s_[:, 1::2]
            if family != "gpt_oss":
                halves = np.s_[:, :half], np.s_[:, half:]
            parts = {stem.replace("gate_up", "gate"): halves[0], stem.replace("gate_up", "up"): halves[1]}
        for part, rows in parts.items():
            if f"{name}_blocks" in sample.packed:
                packed = (sample.packed[f"{name}_{kind}"][rows] for kind in ("blocks", "scales"))
                yield part + suffix, mxfp4_rows(*packed)
            else:
                yield part + suffix, tensor[rows].contiguous().numpy()


def add_keys(writer, family, given, rope, changes=()):
    """Only the keys that published files have. `changes` sets others, or with None takes one out."""
    count = given["num_hidden_layers"]
    values = {
        "block_count": count,
        "context_length": given["max_position_embeddings"],
        "embedding_length": given["hidden_size"],
        "feed_forward_length": given["intermediate_size"],
        "attention.head_count": given["num_attention_heads"],
        "attention.head_count_kv": given["num_key_value_heads"],
        "attention.key_length": given["head_dim"],
        "attention.value_length": given["head_dim"],
        "attention.layer_norm_rms_epsilon": 1e-5 if family == "gpt_oss" else 1e-6,
        "attention.sliding_window": given.get("sliding_window"),
        "expert_count": given.get("num_experts", given.get("num_local_experts")),
        "expert_used_count": given.get("num_experts_per_tok", given.get("top_k_experts")),
        "expert_feed_forward_length": given.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": given.get("shared_expert_intermediate_size"),
        "final_logit_softcapping": given.get("final_logit_softcapping"),
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }
    if family == "gpt_oss":
        values["expert_feed_forward_length"] = given["intermediate_size"]
    if family == "gemma4_text":
        sliding = [kind == SLIDING for kind in given["layer_types"]]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            values |= {key: given["global_head_dim"], f"{key}_swa": given["head_dim"]}
        values |= {
            "attention.sliding_window_pattern": sliding,
            "attention.shared_kv_layers": given["num_kv_shared_layers"],
            "embedding_length_per_layer_input": given["hidden_size_per_layer_input"],
            "rope.freq_base_swa": 1e4,
        }
        if given["use_double_wide_mlp"]:
            doubled = [layer >= count - given["num_kv_shared_layers"] for layer in range(count)]
            values["feed_forward_length"] = [given["intermediate_size"] << each for each in doubled]
        if heads := given.get("num_global_key_value_heads"):
            values["attention.head_count_kv"] = [
                given["num_key_value_heads"] if s else heads for s in sliding
            ]
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in (values | dict(changes)).items():
        if value is not None:
            adders[type(value)](f"{writer.arch}.{key}", value)


def write_gguf(path, sample, extra=(), changes=()):
    """A standard variant in F32, or MXFP4 where it is packed, with the gguf package's names."""
    family, given, rope = sample.model.config.model_type, sample.settings, sample.model.config.rope_parameters
    rope = rope.get(FULL, rope)
    count = given["num_hidden_layers"]
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], count)
    if given.get("enable_moe_block"):
        names.mapping = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, count).mapping | names.mapping
    suffixes = ".weight", ".bias", ".scale"
    tensors = {names.get_name(name, try_suffixes=suffixes): values for name, values in gguf_parts(sample)}
    if family == "gemma4_text":
        pairs = np.arange(given["global_head_dim"] // 2)
        turning = pairs < len(pairs) * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(turning, 1, 1e30).astype(np.float32)
    return model_files.write_gguf(
        path,
        tensors | dict(extra),
        lambda writer: add_keys(writer, family, given, rope, changes),
        arch=gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]],
    )


def multimodal(variant):
    """The variant as the text part of a model that sees and, for Gemma 4, hears."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if variant == "gemma3":
        vision = tower | {"image_size": 28, "patch_size": 14}
        config = transformers.Gemma3Config(
            text_config=config_of(variant), vision_config=vision, mm_tokens_per_image=4
        )
    else:
        vision = tower | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        config = transformers.Gemma4Config(
            text_config=config_of(variant), vision_config=vision, audio_config=audio
        )
    return randomize(transformers.AutoModelForImageTextToText.from_config(config, **PLAIN))


TOWER = {"hidden_size": 16, "intermediate_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 16}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
PIXTRAL = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
# For each whole model's type: the settings of its text part, and of its vision part.
TEXT_PARTS = {
    "qwen2_vl": (WHOLE_HEADS | MROPE, QWEN_TOWER | {"embed_dim": 16}),
    "qwen2_5_vl": (WHOLE_HEADS | MROPE, QWEN_TOWER),
    "qwen3_vl": (MROPE, QWEN3_TOWER),
    "qwen3_vl_moe": (MROPE | EXPERTS, QWEN3_TOWER),
    "mistral3": (RELATIVES["ministral3"][1] | {"model_type": "ministral3"}, PIXTRAL),
    "gemma4_unified": (
        STANDARD["gemma4_k_eq_v"][1]
        | {"head_dim": 16, "global_head_dim": 32, "expert_intermediate_size": None},
        {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2},
    ),
}


def save_text_part(name, folder):
    """Saves a whole model that has the text part, and returns it."""
    text, vision = copy.deepcopy(TEXT_PARTS[name])
    config = transformers.AutoConfig.for_model(name, text_config=COMMON | text, vision_config=vision)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, **PLAIN))
    model.save_pretrained(folder)
    if name == "qwen3_vl_moe":  # its experts are published with a row for each input
        put_tensors(folder, {k: v.mT if "experts" in k else v for k, v in model.state_dict().items()})
    return model


def save_qwen3_5_as_published(variant, folder, **changes):
    """With a vision part, stacked experts and a layer for multi-token prediction. Returns the model."""
    family, settings = copy.deepcopy(HYBRIDS[variant])
    settings["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config=COMMON | settings | changes | {"mtp_num_hidden_layers": 1},
        vision_config=QWEN3_TOWER,
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, **PLAIN))
    model.save_pretrained(folder)
    tensors, width = model.state_dict(), config.text_config.hidden_size
    last = "model.language_model.layers.3."
    tensors |= {name.replace(last, "mtp.layers.0."): each for name, each in tensors.items() if last in name}
    tensors["mtp.fc.weight"] = torch.ones(width, 2 * width)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(width)
    put_tensors(folder, tensors)
    return model


def convert_with_llama_cpp(folders):
    """Gives each folder a model.gguf."""
    script = Path(__file__).with_name("convert_with_llama_cpp.py")
    done = subprocess.run(
        [sys.executable, script, source_folder(), *folders], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()[-2000:]
