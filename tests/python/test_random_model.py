"""bench/random_model.py, whose files must be the same work as the models that they stand for."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import random_model
from commands import model_file
from model_layout import layout_of
from model_shapes import SHAPES

import families
from llama_cpp_files import llama_cpp, llama_cpp_perplexity
from nibble import Model
from quantized import types_in

pytestmark = pytest.mark.unsanitized

PUBLISHED = {
    "qwen3-0.6b": "Qwen--Qwen3-0.6B",
    "qwen3-30b-a3b": "Qwen--Qwen3-30B-A3B",
    "qwen3.5-27b": "Qwen--Qwen3.5-27B",
    "qwen3.5-35b-a3b": "Qwen--Qwen3.5-35B-A3B",
    "gpt-oss-20b": "openai--gpt-oss-20b",
    "gemma-4-26b-a4b": "google--gemma-4-26B-A4B",
}
COST_NO_TIME = {"context_length", "attention.layer_norm_rms_epsilon", "rope.freq_base"}
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 300,
}
SMALL_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 256}
SMALL_EXPERTS = {"num_experts": 16, "moe_intermediate_size": 32}
SHRUNK = {
    "llama-3.2-1b": SMALL,
    "qwen3.5-27b": SMALL | SMALL_NET,
    "qwen3.5-35b-a3b": SMALL | SMALL_NET | SMALL_EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma-4-26b-a4b": SMALL | SMALL_EXPERTS | {"global_head_dim": 128},
}
TEXT = "".join(map(chr, np.random.default_rng(0).integers(33, 127, 140)))


@pytest.mark.parametrize("shape", PUBLISHED)
def test_shapes_are_the_published_ones(shared_dir, shape):
    published = layout_of(json.loads((shared_dir / f"configs/{PUBLISHED[shape]}.json").read_text()))
    ours = layout_of(SHAPES[shape])
    assert ours.tensors == published.tensors
    assert {
        key for key in ours.keys | published.keys if ours.keys[key] != published.keys[key]
    } <= COST_NO_TIME


def test_tensors_are_those_of_llama_cpps_converter(converted):
    for name in ("qwen2_moe", "qwen3_moe", "gpt_oss", "gemma3", "gemma4", "gemma4_moe"):
        layout = layout_of(json.loads((converted[name] / "config.json").read_text()))
        tensors = gguf.GGUFReader(converted[name] / "model.gguf").tensors
        theirs = {tensor.name: np.squeeze(tensor.data).shape for tensor in tensors}
        ours = {key: tuple(size for size in sizes if size > 1) for key, sizes in layout.tensors.items()}
        assert ours == theirs, name


@pytest.mark.parametrize("variant", [name for name in families.EVERY_VARIANT if name != "qwen3_5_uneven"])
def test_every_family_runs(tmp_path, variant):
    """But for an order of layers that GGUF's keys cannot state."""
    config = json.loads(families.config_of(variant).to_json_string(use_diff=False))
    random_model.write(config, "q4_k_m", tmp_path / "model.gguf")
    with Model(tmp_path / "model.gguf", "cpu", 1) as model:
        assert np.isfinite(model.logits([1, 2, 3])).all()


@pytest.mark.parametrize("shape", SHRUNK)
def test_llama_cpp_has_the_same_mix_and_perplexity(cli, tmp_path, shape):
    path, text = tmp_path / "model.gguf", tmp_path / "text"
    random_model.write(SHAPES[shape] | SHRUNK[shape], "q4_k_m", path)
    llama_cpp("llama-quantize", "--allow-requantize", path, tmp_path / "theirs.gguf", "q4_k_m", 1)
    assert types_in(path) == types_in(tmp_path / "theirs.gguf")
    text.write_text(TEXT)
    ours = json.loads(cli("perplexity", path, text, "-c", 64, "--json").stdout)["perplexity"]
    assert np.log(ours) == pytest.approx(np.log(llama_cpp_perplexity(path, text, "-c", 64)[0]), rel=0.01)


@pytest.mark.parametrize("shape", ["qwen3.5-35b-a3b", "gemma-4-26b-a4b"])
def test_tokens_are_spread_over_the_experts(tmp_path, shape):
    """llama-imatrix counts the tokens that each expert gets."""
    path, text, counts = tmp_path / "model.gguf", tmp_path / "text", tmp_path / "counts.gguf"
    sizes = {"num_hidden_layers": 12, "hidden_size": 1024, "num_experts_per_tok": 2, "top_k_experts": 2}
    random_model.write(SHAPES[shape] | SHRUNK[shape] | sizes | {"linear_num_value_heads": 8}, "q4_k_m", path)
    text.write_text(TEXT)
    llama_cpp("llama-imatrix", "-m", path, "-f", text, "-c", 64, "-t", 1, "-o", counts)
    layers = [t.data for t in gguf.GGUFReader(counts).tensors if t.name.endswith("down_exps.weight.counts")]
    effective_experts = [tokens.sum() ** 2 / np.square(tokens).sum() for tokens in layers]
    assert len(layers) == 12 and min(effective_experts) > 10  # of 16


def test_no_two_tokens_have_the_same_logits(tmp_path):
    """Ties would make the sequences of a batch merge, and then choose the same experts."""
    config = (
        SHAPES["llama-3.2-1b"] | SMALL | {"num_hidden_layers": 1, "hidden_size": 1024, "vocab_size": 9000}
    )
    random_model.write(config, "q4_k_m", tmp_path / "model.gguf")
    with Model(tmp_path / "model.gguf", "cpu") as model:
        logits = model.logits([1, 2, 3])
    assert np.isfinite(logits).all() and len(np.unique(logits, axis=1).T) == 9000


def run_script(*words):
    command = [sys.executable, random_model.__file__, *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_takes_a_checkpoints_folder_and_names_what_is_wrong(tiny, tmp_path):
    path = tmp_path / "new/model.gguf"
    assert run_script(tiny, path, "--type", "q8_0").returncode == 0
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    Model(path, "cpu").close()
    assert "neither a file nor one of llama-3.2-1b" in run_script("qwen9", path).stderr
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "leaves num_hidden_layers to a default" in run_script(tmp_path, path).stderr


def test_a_write_that_fails_leaves_no_draft(tmp_path, monkeypatch):
    def fill_disk(*_, **__):
        raise OSError("No space left on device")

    config = SHAPES["llama-3.2-1b"] | SMALL
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fill_disk)
    with pytest.raises(IsADirectoryError, match="is a folder"):  # before any weights are written
        random_model.write(config, "q4_k_m", tmp_path)
    with pytest.raises(OSError, match="No space"):
        random_model.write(config, "q4_k_m", tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


def test_the_scripts_write_only_a_missing_shape(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr("commands.run", lambda *words: commands.append(words[2:]))
    (tmp_path / "qwen3-0.6b.gguf").touch()
    for name in ("qwen3-0.6b.gguf", "mine.gguf", "qwen3.5-4b.gguf"):
        assert model_file(str(tmp_path / name)) == tmp_path / name
    assert commands == [("qwen3.5-4b", tmp_path / "qwen3.5-4b.gguf")]
