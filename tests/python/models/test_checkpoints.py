"""A checkpoint folder appears under GGUF's keys, names and row order."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from model_files import llama_tensors, write_checkpoint

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def as_gguf(tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    result = {}
    for name, values in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, 4, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        result[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values.astype(np.float32)
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_names_and_row_order(probe, tmp_path, dtype):
    tensors = llama_tensors(layers=2)
    tensors |= {name.replace("weight", "bias"): v[:, 0] + 1 for name, v in tensors.items() if "proj" in name}
    tensors = {name: values.astype(dtype) for name, values in tensors.items()}
    old_extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, dtype)}
    folder = write_checkpoint(tmp_path / "model", tensors | old_extra, attention_bias=True, mlp_bias=True)
    np.testing.assert_equal(probe.open(folder).values, as_gguf(tensors))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head_dim": None, "rms_norm_eps": 1e-5, "max_position_embeddings": 77},
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_theta": 5, "rope_parameters": {"rope_type": "default", "rope_theta": 1234.5}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {
            "rope_theta": 50.0,
            "max_position_embeddings": 64,
            "rope_scaling": {"rope_type": "llama3", **LLAMA3},
        },
        {"rope_parameters": {"rope_type": "llama3", "original_max_position_embeddings": 1024, **LLAMA3}},
    ],
)
def test_settings_agree_with_transformers(probe, tmp_path, settings):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    folder = write_checkpoint(tmp_path / "model", llama_tensors(width=32), **settings)
    config = AutoConfig.from_pretrained(folder)
    store = probe.open(folder)
    assert store.keys["general.architecture"] == "llama"
    for key, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim,
    }.items():
        assert np.float32(store.keys[f"llama.{key}"]) == np.float32(value)
    frequencies = float(store.keys["llama.rope.freq_base"]) ** -(np.arange(4) / 4)
    frequencies /= store.values.get("rope_freqs.weight", 1)
    if store.keys.get("llama.rope.scaling.type") == "linear":
        frequencies /= float(store.keys["llama.rope.scaling.factor"])
    np.testing.assert_allclose(frequencies, LlamaRotaryEmbedding(config).inv_freq.numpy(), rtol=1e-5)


def test_tied_embeddings(probe, tmp_path):
    def has_output(tensors):
        folder = write_checkpoint(tmp_path / "model", tensors, tie_word_embeddings=True)
        return "output.weight" in probe.open(folder).values

    alone = llama_tensors(output=False)
    assert not has_output(alone)
    assert not has_output(alone | {"lm_head.weight": alone["model.embed_tokens.weight"].copy()})
    assert has_output(llama_tensors())
    assert "lm_head.weight is missing" in probe.error(write_checkpoint(tmp_path / "model", alone))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, '"dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, '"longrope"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each kind of layer"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantization_config (method aqlm)"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"head_dim": 2**30}, "q_proj.weight has 32 rows"),
        ({"num_hidden_layers": 2**31 - 1}, "model.layers.1.input_layernorm.weight is missing"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
    ],
)
def test_refused_settings(probe, tmp_path, settings, message):
    assert message in probe.error(write_checkpoint(tmp_path / "model", **settings))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("model.layers.0.self_attn.q_norm.weight", np.ones(8, np.float32), "is no part of the model"),
        ("model.norm.weight", np.ones(96, np.int8), "has type I8"),
        ("model.norm.weight", np.ones((1, 1, 96), np.float32), "is neither a vector nor a matrix"),
    ],
)
def test_refused_tensors(probe, tmp_path, name, values, message):
    folder = write_checkpoint(tmp_path / "model", llama_tensors() | {name: values})
    assert f"{name} {message}" in probe.error(folder)


def test_refused_type_and_pickles(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    assert 'unknown type "q3"' in probe.error(folder, "q3")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "PyTorch pickles (pytorch_model.bin)" in probe.error(folder)


def test_shards(probe, tmp_path):
    tensors = llama_tensors()
    folder = write_checkpoint(tmp_path / "model", tensors)
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)

    def indexed(weight_map):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder

    np.testing.assert_equal(probe.open(indexed(places)).values, as_gguf(tensors))
    for outside in ["../outside.safetensors", str(tmp_path / "outside.safetensors")]:
        assert "in a file of that folder" in probe.error(indexed(dict.fromkeys(tensors, outside)))
    assert "is missing" in probe.error(indexed(dict.fromkeys(tensors, "part-0.safetensors")))
    (folder / "part-1.safetensors").unlink()
    assert "part-1.safetensors: No such file" in probe.error(indexed(places))


@pytest.mark.parametrize(
    ("files", "indexed"),
    [
        (["model-00001-of-00002", "model-00002-of-00002"], ["model-00001-of-00005", "model-00005-of-00005"]),
        (["model-00001-of-00002", "model-00002-of-00002"], ["model-00001-of-00002", "model-00002-of-00002"]),
        (["gptq_model-4bit-128g"], []),
        (["weights.00", "weights.01"], []),
    ],
)
def test_weights_with_no_index_or_that_of_another_model(probe, tmp_path, files, indexed):
    """MLX's conversions of multimodal models have their source's, which has other names for the tensors."""
    tensors = llama_tensors()
    folder = write_checkpoint(tmp_path / "model", tensors)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    for i, file in enumerate(files):
        save_file(dict(list(tensors.items())[i :: len(files)]), folder / f"{file}.safetensors")
    if indexed:
        weight_map = {f"other.{file}": f"{file}.safetensors" for file in indexed}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    np.testing.assert_equal(probe.open(folder).values, as_gguf(tensors))


def test_leftover_shards_do_not_stand_in_for_a_missing_one(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model", llama_tensors())
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    save_file({}, folder / "b.safetensors")
    weight_map = {"first": "a.safetensors", "second": "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert "a.safetensors: No such file" in probe.error(folder)
