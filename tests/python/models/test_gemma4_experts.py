"""Gemma 4's mixture of experts, beyond what its variant gemma4_moe gets from the tests of all families."""

import re

import numpy as np
import pytest
import torch
from test_families import BOUND, append
from test_ollama import OTHER_MEDIA, File, outcome
from test_quantized_checkpoints import FORMATS, assert_same_weights, make

import families
from families import FULL, GEMMA4_TAILS, SLIDING, edit_config, put_tensors, tensors_in
from llama_cpp_files import llama_cpp
from measures import relative_error
from nibble import Error, Model
from quantized import decode_with_gguf, types_in


@pytest.fixture(scope="session")
def long_text(tmp_path_factory):
    """With the published window, and one head to keep the reference quick."""
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "global_head_dim": 16}
    model = families.build("gemma4_moe", **sizes, sliding_window=1024, max_position_embeddings=8000)
    model.set_attn_implementation("sdpa")
    model.save_pretrained(folder := tmp_path_factory.mktemp("long"))
    ids = np.random.default_rng(0).integers(0, families.VOCABULARY, 8000).tolist()
    return folder, ids, *families.logits_and_near_ties(model, ids)


@pytest.mark.unsanitized
def test_prefill_and_then_decoding_at_8000_tokens(long_text, device_or_reference):
    (folder, ids, expected, near_ties), decoded = long_text, 24
    parts = [ids[:-decoded], *([token] for token in ids[-decoded:])]
    with (
        Model(folder, device_or_reference, type="keep", context=len(ids)) as model,
        model._session() as session,
    ):
        found = np.vstack([append(session, {0: part})[0] for part in parts])
    for last in (len(ids), 1000, decoded):
        clear = ~near_ties[-last:]
        error = relative_error(found[-last:][clear], expected[-last:][clear])
        print(f"{clear.sum()} of the last {last} positions: relative error {error:.2g}")
        assert clear.mean() > 0.5 and error <= BOUND


def test_experts_beside_shared_kv_and_per_layer_embeddings(tmp_path, device_or_reference):
    """No published model has them together, but transformers allows it."""
    layers = {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL], "num_kv_shared_layers": 1}
    others = {"hidden_size_per_layer_input": 22, "use_double_wide_mlp": True}
    made = families.Sample("gemma4_moe", tmp_path, **layers, **others)
    with Model(tmp_path, device_or_reference, type="keep") as model:
        assert relative_error(model.logits(made.ids), made.logits) <= BOUND


def test_the_unified_models_have_no_experts(sample, probe, tmp_path):
    sample("gemma4_moe").model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, drop=["architectures"], model_type="gemma4_unified_text")
    assert "enable_moe_block" in probe.error(tmp_path)


# ---- GGUF files ----


@pytest.fixture
def standard(sample, tmp_path):
    return families.write_gguf(tmp_path / "standard.gguf", sample("gemma4_moe"))


def test_ollamas_name_for_the_experts_scales(standard, tmp_path):
    file = File(standard)
    file.tensors = OTHER_MEDIA | {
        name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"): tensor
        for name, tensor in file.tensors.items()
    }
    assert outcome(file.write(tmp_path)) == outcome(standard)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ffn_down_exps.scale", "ffn_down_exps.scale is missing"),
        ("ffn_gate_inp.scale", "ffn_gate_inp.scale is missing"),
        ("ffn_gate_inp.weight", "is no part of"),
    ],
)
def test_a_routed_branch_must_be_whole(standard, tmp_path, name, message):
    file = File(standard)
    del file.tensors[f"blk.1.{name}"]
    with pytest.raises(Error, match=message):
        outcome(file.write(tmp_path))


@pytest.mark.unsanitized
def test_the_converters_file_after_llama_quantize(converted, tmp_path, device):
    """It must run as the values that the gguf package reads from it, with gate and up taken apart here."""
    made = families.Sample("gemma4_moe", tmp_path, **GEMMA4_TAILS)
    path = tmp_path / "quantized.gguf"
    llama_cpp("llama-quantize", converted["gemma4_tails"] / "model.gguf", path, "q4_k_m")
    types = types_in(path)
    downs = [types[f"blk.{layer}.ffn_down_exps.weight"] for layer in (0, 1)]
    assert [types["blk.0.ffn_gate_up_exps.weight"], *downs] == ["Q4_K", "Q5_0", "Q8_0"]
    values = {name: np.float32(tensor) for name, tensor in decode_with_gguf(path).items()}
    for layer in (0, 1):
        halves = np.split(values.pop(f"blk.{layer}.ffn_gate_up_exps.weight").reshape(5, -1, 256), 2, axis=1)
        values[f"blk.{layer}.ffn_gate_exps.weight"], values[f"blk.{layer}.ffn_up_exps.weight"] = halves
    expanded = families.write_gguf(tmp_path / "expanded.gguf", made, values)
    with Model(expanded, "reference") as model:
        expected = model.logits(made.ids)
    with Model(path, "reference") as model:
        assert relative_error(model.logits(made.ids), expected) <= BOUND
    with Model(path, device) as model:  # which may round inputs to 8 bits, and so tip a near tie
        rows = zip(model.logits(made.ids), expected, strict=True)
        assert np.median([relative_error(*pair) for pair in rows]) < 0.04


@pytest.mark.unsanitized
def test_the_mix_is_that_of_llama_quantize(cli, tmp_path):
    """It counts only the layers that have a V."""
    layers = {"num_hidden_layers": 9, "layer_types": [SLIDING, SLIDING, FULL] * 3, "num_experts": 2}
    families.build("gemma4_moe", **GEMMA4_TAILS, **layers).save_pretrained(tmp_path / "model")
    for kind in ("f16", "q4_k_m"):
        assert cli("quantize", tmp_path / "model", tmp_path / kind, "--type", kind).returncode == 0
    llama_cpp("llama-quantize", tmp_path / "f16", tmp_path / "theirs", "q4_k_m")
    assert types_in(tmp_path / "q4_k_m") == types_in(tmp_path / "theirs")


# ---- Quantized checkpoints ----


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    """A checkpoint with a module for each matrix of each expert, as quantizers make of it, and the model."""
    model = families.build("gemma4_moe", **GEMMA4_TAILS, num_attention_heads=4, num_experts=3)
    model.config.save_pretrained(folder := tmp_path_factory.mktemp("separate"))
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    for name in [name for name in tensors if ".experts." in name]:
        module, whole = name.rsplit(".", 1)
        parts = whole.split("_")[:-1]
        for index, expert in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{module}.{index}.{part}_proj.weight"] = matrix
    return put_tensors(folder, tensors), model


def test_separate_experts(separate):
    folder, model = separate
    ids = families.clear_ids(model, 20)
    with Model(folder, "cpu") as ours:
        assert relative_error(ours.logits(ids), families.logits_of(model, ids)) <= BOUND


@pytest.mark.parametrize("name", ["awq 64", "gptq", "w4a16 32", "float-quantized rows"])
def test_quantized_experts(probe, separate, tmp_path, name):
    assert_same_weights(probe, *make(name, separate[0], tmp_path), *FORMATS[name][1:])


def test_stacked_experts_from_mlx(probe, separate, tmp_path):
    quantized, floats = make("mlx", separate[0], tmp_path)
    stacks = {}
    for name, tensor in sorted(tensors_in(quantized).items()):
        stacks.setdefault(re.sub(r"experts\.\d", "experts.switch_glu", name), []).append(tensor)
    put_tensors(
        quantized, {name: torch.stack(each) if "switch" in name else each[0] for name, each in stacks.items()}
    )
    assert assert_same_weights(probe, quantized, floats, "Q4_1").types["blk.0.ffn_gate_inp.weight"] == "F32"


def test_experts_packed_together_are_refused(probe, sample, tmp_path):
    made = sample("gemma4_moe")
    made.model.config.save_pretrained(tmp_path)
    put_tensors(
        tmp_path, {re.sub("_proj$", "_proj_packed", k): v for k, v in tensors_in(made.folder).items()}
    )
    assert "gate_up_proj_packed packs all experts together" in probe.error(tmp_path)
