"""Each allocation fails in turn. probe_allocations checks the error, the result, and that nothing leaks."""

import os
import subprocess

import numpy as np
import pytest

from bare_files import (
    CHATML,
    config_of,
    safetensors,
    splitting_at,
    tensors_of,
    tokenizer_files,
    write_files,
    write_model,
)


@pytest.fixture
def fail_each(build_dir, tmp_path):
    def run(call, path):
        done = subprocess.run(
            [build_dir / "tests/probe_allocations", call, path],
            env=os.environ | {"NIBBLE_CACHE": str(tmp_path / "cache")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        print(f"{call}: {int(done.stdout)} allocations")
        assert int(done.stdout) > 10

    return run


@pytest.mark.parametrize(
    ("call", "model"),
    [
        ("load", "qwen2_moe"),
        ("load", "gpt_oss"),
        pytest.param("compact", "llama", marks=pytest.mark.unsanitized),
    ],
)
def test_loading_a_checkpoint(fail_each, tmp_path, call, model):
    fail_each(call, write_model(tmp_path / model, model))


def test_loading_a_quantized_checkpoint_with_an_adapter(fail_each, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import save

    from quantized_checkpoints import gptq, write

    source = write_model(tmp_path / "source", "llama")
    folder, _ = write(source, tmp_path, gptq(16, ordered=True), quantization_config={"quant_method": "gptq"})
    shapes = {"lora_A.weight": (2, 32), "lora_B.weight": (16, 2), "lora_B.bias": (16,)}
    tensors = {
        f"model.layers.0.self_attn.q_proj.{name}": torch.ones(shape) / 9 for name, shape in shapes.items()
    }
    settings = {"peft_type": "LORA", "rank_pattern": {"q_proj": 2}}
    write_files(
        tmp_path / "lora", {"adapter_config.json": settings, "adapter_model.safetensors": save(tensors)}
    )
    monkeypatch.setenv("PROBE_LORA", str(tmp_path / "lora"))
    fail_each("load", folder)


@pytest.mark.parametrize("model", ["llama", "gpt_oss_packed", "gemma4"])
def test_loading_a_gguf_file(fail_each, cli, tmp_path, model):
    done = cli("quantize", write_model(tmp_path / model, model), tmp_path / "model.gguf", "--type", "compact")
    assert done.returncode == 0, done.stderr
    fail_each("load", tmp_path / "model.gguf")


@pytest.mark.parametrize("call", ["generate", "call", "batch", "choose", "classify", "rerank", "embed"])
def test_generating_and_scoring(fail_each, tmp_path, call):
    fail_each(call, write_model(tmp_path / "model", "llama"))


def test_inspecting_shards(fail_each, tmp_path):
    shards = {
        f"{index}.safetensors": entry for index, entry in enumerate(tensors_of(config_of("llama")).items())
    }
    shards = dict(list(shards.items())[:3])
    index = {"weight_map": {name: shard for shard, (name, _) in shards.items()}}
    files = {shard: safetensors(dict([entry])) for shard, entry in shards.items()}
    fail_each("inspect", write_files(tmp_path / "model", files | {"model.safetensors.index.json": index}))


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_tokenizing(fail_each, tmp_path, sentencepiece):
    files = (
        tokenizer_files(True) if sentencepiece else tokenizer_files(pre_tokenizer=splitting_at(r"\s|(\w)+"))
    )
    files["config.json"] = {"a": 10**30, "b": [0] * 300}  # so dense that the parser must grow its table
    files["chat_template.jinja"] = "{{ messages | tojson }}{{ 'a b'.split() | sort }}" + CHATML
    fail_each("tokenize", write_files(tmp_path / "tokenizer", files))


@pytest.mark.parametrize("call", ["gather", "inspect"])
def test_litert(fail_each, tmp_path, call):
    from litert_files import Graph, affine, bundle

    graph = Graph()
    for name in ("table", "table", "#"):
        graph.int4(name, np.arange(8).reshape(2, 4), affine([1, 2]))
    graph.int4("bare", np.arange(8).reshape(2, 4))
    model = graph.save(tmp_path / "a.tflite")
    fail_each(call, bundle(tmp_path / "a.litertlm", [("n", 1, "INT32")], embedder=model))
