"""Each family's checkpoints appear as their GGUF files do, in every layout and spelling, or are refused."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import families
from families import FULL, SLIDING, STANDARD, edit_config, gemma_rope, put_tensors, tensors_in
from measures import relative_error


def assert_shows_as(store, file):
    np.testing.assert_equal(store.values, file.values)
    assert store.types == file.types
    prefix = file.keys["general.architecture"] + "."
    assert {item for item in file.keys.items() if item[0].startswith(prefix)} <= store.keys.items()


@pytest.mark.parametrize("variant", STANDARD)
def test_names_and_layouts(probe, sample, tmp_path, variant):
    file = families.write_gguf(tmp_path / "model.gguf", sample(variant))
    assert_shows_as(probe.open(sample(variant).folder), probe.open(file))


@pytest.mark.unsanitized
def test_stores_equal_the_files_of_llama_cpp(probe, converted):
    for folder in converted.values():
        file = probe.open(folder / "model.gguf")
        for fused in [name for name in file.values if "gate_up_exps" in name]:  # as Gemma 4's are
            kind, halves = file.types.pop(fused), np.split(file.values.pop(fused), 2, axis=1)
            for part, half in zip(("gate", "up"), halves, strict=True):
                name = fused.replace("gate_up", part)
                file.types[name], file.values[name] = kind, half
        assert_shows_as(probe.open(folder), file)


@pytest.mark.parametrize("variant", ["qwen2_moe", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_fused_or_apart_in_any_shard(probe, sample, copy_of, variant, dtype):
    folder = copy_of(variant)
    fused = {name: tensor.to(dtype) for name, tensor in sample(variant).model.state_dict().items()}
    apart = {name: tensor.to(dtype) for name, tensor in tensors_in(folder).items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in fused
    assert "model.layers.0.mlp.experts.4.up_proj.weight" in apart
    expected = probe.open(put_tensors(folder, fused))
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 4}.safetensors" for index, name in enumerate(apart)}
    for file in set(places.values()):
        save_file({name: apart[name] for name in apart if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_shows_as(probe.open(folder), expected)


@pytest.mark.parametrize("variant", ["qwen2_moe", "gpt_oss", "gpt_oss_packed"])
def test_views_of_experts_are_quantized_in_order(probe, sample, variant):
    stored, compact = (probe.open(sample(variant).folder, kind) for kind in ("keep", "compact"))
    for name, values in stored.values.items():
        exact = stored.types[name] == "MXFP4" or name.endswith("bias")
        assert relative_error(compact.values[name], values) <= (0 if exact else 0.1), name


@pytest.mark.parametrize("body", ["model.language_model.", "language_model.model."])
def test_both_prefixes_of_a_text_part(probe, sample, copy_of, body):
    folder = copy_of("gemma3")
    tensors = {body + name.removeprefix("model."): tensor for name, tensor in tensors_in(folder).items()}
    put_tensors(folder, tensors | {"vision_tower.x": torch.ones(1, 1, 1)})
    assert "vision_tower.x is no part of the model" in probe.error(folder)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert_shows_as(probe.open(folder), probe.open(sample("gemma3").folder))
    edit_config(folder, text_config=text | {"final_logit_softcapping": 30.0})
    assert "final_logit_softcapping" in probe.error(folder)


def test_keys_and_values_of_sharing_layers_are_dropped(probe, sample, copy_of):
    folder = copy_of("gemma4")
    tensors = tensors_in(folder)
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{part}.weight"] = tensors[
            f"model.layers.0.self_attn.{part}.weight"
        ]
    assert_shows_as(probe.open(put_tensors(folder, tensors)), probe.open(sample("gemma4").folder))


@pytest.mark.parametrize("variant", STANDARD)
def test_defaults_are_those_of_transformers(probe, copy_of, variant):
    """The store is the same whether config.json spells out a default or leaves it out."""
    folder, (family, settings) = copy_of(variant), STANDARD[variant]
    needed = {"num_hidden_layers", "layer_types", "num_kv_shared_layers", "attention_k_eq_v", "num_experts"}
    needed |= {"tie_word_embeddings"}
    if settings.get("hidden_size_per_layer_input") == 0:
        needed |= {"hidden_size_per_layer_input"}
    if settings.get("enable_moe_block"):
        needed |= {"enable_moe_block", "top_k_experts", "moe_intermediate_size"}
    kept = {key: value for key, value in (families.COMMON | settings).items() if key in needed}
    if family == "qwen3_moe":  # its default is more than the sample has
        kept["num_experts_per_tok"] = 2
    transformers.AutoConfig.for_model(family, **kept).save_pretrained(folder)
    spelt = probe.open(folder)
    (folder / "config.json").write_text(json.dumps(kept | {"model_type": family}))
    assert_shows_as(probe.open(folder), spelt)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ("qwen2", {"hidden_act": "relu"}, 'hidden_act "relu"'),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("qwen2", {"layer_types": [SLIDING, FULL]}, "use_sliding_window"),
        ("qwen2", {"layer_types": [FULL]}, "layer_types"),
        ("qwen2", {"num_hidden_layers": 2**31 - 1}, "num_hidden_layers"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, '"dynamic"'),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"quantization_config": {"quant_method": "mxfp4"}}, "method mxfp4"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "quark"}}, "method quark"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("qwen3_moe", {"num_local_experts": 4}, "experts.4.down_proj.weight is no part"),
        ("qwen3_moe", {"num_local_experts": 6}, "experts.5.gate_proj.weight is missing"),
        ("qwen3_moe", {"num_local_experts": 2**31 - 1}, "num_experts"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "layers.0.mlp.gate_proj.weight is missing"),
        ("qwen3_moe_mixed", {"layer_types": [SLIDING, FULL]}, "layer_types"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window"),
        ("gpt_oss", {"quantization_config": {"quant_method": "bitsandbytes"}}, "method bitsandbytes"),
        ("gemma3", {"hidden_activation": "gelu"}, 'hidden_activation "gelu"'),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", gemma_rope(1e4, **families.YARN), '"yarn"'),
        ("gemma3", {"rope_parameters": {SLIDING: {"rope_type": "linear", "factor": 2.0}}}, SLIDING),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "each kind of layer"),
        ("gemma4", {"enable_moe_block": True}, "has no num_experts"),
        ("gemma4_moe", {"top_k_experts": None}, "has no top_k_experts"),
        ("gemma4_moe", {"top_k_experts": 6}, "more than num_experts"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 6}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"5": {"sliding_window": 3}}}, "sliding_window in per_layer_config"),
        ("gemma4", {"per_layer_config": {"5": {"head_dim": 32}}}, "all the global layers alike"),
        ("gemma4", {"per_layer_config": {"6": {}}}, '"6" in per_layer_config'),
        (
            "gemma4",
            gemma_rope(1e4, rope_type="proportional", partial_rotary_factor=2),
            "partial_rotary_factor",
        ),
    ],
)
def test_refused_settings(probe, copy_of, variant, settings, message):
    assert message in probe.error(edit_config(copy_of(variant), **settings))


@pytest.mark.parametrize(
    ("variant", "name", "change"),
    [
        ("qwen3_moe", "3.up_proj.weight", lambda tensor: tensor[1:]),
        ("qwen3_moe", "3.up_proj.weight", lambda tensor: tensor.half()),
        ("qwen3_moe", "0.up_proj.weight", lambda tensor: tensor[0]),
        ("gpt_oss", "gate_up_proj", lambda tensor: tensor[..., 1:]),
        ("gpt_oss", "down_proj", lambda tensor: tensor[0]),
        ("gpt_oss", "down_proj", lambda tensor: tensor[:0]),
        ("gpt_oss", "gate_up_proj_bias", lambda tensor: tensor[:, 1:]),
        ("gpt_oss_packed", "gate_up_proj_blocks", lambda tensor: tensor[..., 1:]),
        ("gpt_oss_packed", "gate_up_proj_scales", lambda tensor: tensor[1:]),
        ("gpt_oss_packed", "down_proj_scales", lambda tensor: tensor.float()),
    ],
)
def test_misshapen_experts(probe, copy_of, variant, name, change):
    folder, name = copy_of(variant), f"model.layers.1.mlp.experts.{name}"
    tensors = tensors_in(folder)
    assert f"tensor {name} " in probe.error(put_tensors(folder, tensors | {name: change(tensors[name])}))
