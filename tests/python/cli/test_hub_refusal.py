"""A model that cannot run is refused before its weights are downloaded, and one that can is not."""

import json
import struct

import numpy as np
import pytest

import bare_files as bare
import model_files
import nibble
from mock_hub import REPOSITORY, WEIGHTS, contents, hub

__all__ = ["hub"]
PADDING = bytes(2_000_000)  # what follows the last tensor is not read
HEADERS = 600_000  # more than any refusal here needs
IQ1_S = 19


def refusal(hub, name=REPOSITORY, **options):
    message = hub.error(name, **options)
    assert hub.sent < HEADERS and None not in hub.downloads() and not hub.unfinished()
    assert REPOSITORY in message and str(hub.home) not in message and "nibble-" not in message
    return message


def checkpoint(name="llama", extra=(), shard_count=1, **changes):
    config = bare.config_of(name, **changes)
    tensors = [*(bare.tensors_of(config) | dict(extra)).items()]
    size = -(-len(tensors) // shard_count)
    shards = {f"{i}.safetensors": dict(tensors[i * size : (i + 1) * size]) for i in range(shard_count)}
    index = {"weight_map": {tensor: file for file, held in shards.items() for tensor in held}}
    files = {"config.json": config, "model.safetensors.index.json": index}
    files |= bare.tokenizer_files(name.startswith("gemma"))
    files |= {file: bare.safetensors(held) + PADDING for file, held in shards.items()}
    return {file: bare.as_bytes(content) for file, content in files.items()}


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ({"hidden_act": "novel"}, "novel"),
        ({"extra": {"model.norm.weight": {"dtype": "U8", "shape": [4]}}}, "U8"),
        ({"extra": {"model.novel.weight": {"dtype": "F16", "shape": [4]}}}, "model.novel.weight"),
    ],
)
def test_a_checkpoint(hub, changes, word):
    hub.files = checkpoint(shard_count=3, **changes)
    assert word in refusal(hub) and word in refusal(hub)


@pytest.mark.parametrize("name", bare.MODELS)
def test_a_checkpoint_that_runs_is_not_refused(hub, name):
    hub.files = checkpoint(name, shard_count=2)
    assert hub.run(REPOSITORY, "a", "a", "b", "--device=cpu", "-t", 1, command="choose").returncode == 0
    assert sorted(hub.downloads()[-4:], key=str) == [None, None, "bytes=0-65535", "bytes=0-65535"]


@pytest.mark.parametrize("stale_index", [True, False])
def test_shards_that_no_index_names(hub, stale_index):
    """Many MLX repositories have the index of the model that they were made from."""
    hub.files = checkpoint(shard_count=2) | {"consolidated.safetensors": WEIGHTS}
    for i in (0, 1):
        hub.files[f"model-0000{i + 1}-of-00002.safetensors"] = hub.files.pop(f"{i}.safetensors")
    if not stale_index:
        del hub.files["model.safetensors.index.json"]
    assert hub.run(REPOSITORY, "a", "a", "b", "--device=cpu", "-t", 1, command="choose").returncode == 0
    folder = hub.get(HF_HUB_OFFLINE="1")
    assert set(hub.files) - set(contents(folder)) == {"consolidated.safetensors"}
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "not in the cache" in hub.error(HF_HUB_OFFLINE="1")


@pytest.fixture(scope="module")
def shards(cli, tmp_path_factory):
    """A small model in two shards, whose first header takes several requests. One may change the keys
    or the type of the last matrix."""
    folder = tmp_path_factory.mktemp("gguf")
    source = bare.write_model(folder / "source", "wide")
    assert cli("quantize", source, folder / "m.gguf", "--type=f16").returncode == 0
    reader = model_files.gguf.GGUFReader(folder / "m.gguf")
    fields = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
    keys = {field.name: b"".join(part.tobytes() for part in field.parts[2:]) for field in fields}
    keys["general.tags"] = [f"tag {number}" for number in range(10_000)]
    tensors = sorted(reader.tensors, key=lambda tensor: tensor.name == "blk.0.ffn_up.weight")

    def shard(number, keys, held, last_type):
        entries, data = [], b""
        for tensor in held:
            kind = last_type if last_type and tensor is tensors[-1] else tensor.tensor_type
            entries.append((tensor.name, [*map(int, tensor.shape)], kind, len(data)))
            data += np.asarray(tensor.data).tobytes() + bytes(-tensor.n_bytes % 32)
        split = {"split.no": struct.pack("<IH", 2, number), "split.count": struct.pack("<IH", 2, 2)}
        header = bare.gguf_header(keys | split, entries)
        return header + bytes(-len(header) % 32) + data + PADDING

    return lambda changes={}, last_type=None: {
        "Q4/m-Q4_K_M-00001-of-00002.gguf": shard(0, keys | changes, tensors[:4], None),
        "Q4/m-Q4_K_M-00002-of-00002.gguf": shard(1, {}, tensors[4:], last_type),
    }


@pytest.mark.parametrize("ranges", [True, False])
def test_a_gguf_model_that_runs_is_not_refused(hub, shards, ranges):
    hub.files, hub.ranges = shards(), ranges
    assert hub.run(REPOSITORY, "a", "a", "b", "--device=cpu", "-t", 1, command="choose").returncode == 0


def test_a_gguf_architecture(hub, shards):
    hub.files = shards({"general.architecture": "mamba"})
    assert "mamba" in refusal(hub)


def test_a_type_in_a_later_shard(hub, shards):
    hub.files = shards(last_type=IQ1_S)
    assert "IQ1_S" in refusal(hub, f"{REPOSITORY}:q4_k_m")


@pytest.mark.parametrize("word", ["novel", "tokenizer"])
def test_a_tokenizer_counts_only_where_text_is_run(hub, shards, word):
    hub.files = shards({"tokenizer.ggml.pre": word}) if word == "novel" else checkpoint()
    hub.files.pop("tokenizer.json", None)
    result = hub.run(REPOSITORY, "hi", "--device=cpu", command="run")
    assert result.returncode == 1 and word in result.stderr and hub.sent < HEADERS
    assert hub.get().exists()


def test_a_tokenizer_in_another_format_is_named(hub):
    hub.files = checkpoint()
    hub.files["tokenizer.model"] = hub.files.pop("tokenizer.json")
    assert "tokenizer.model is not supported; use a GGUF" in hub.error(REPOSITORY, "hi", command="run")
    assert hub.sent < HEADERS


def test_a_tokenizer_is_checked_where_tensors_cannot_be(hub):
    """The header alone does not give a GPTQ matrix's order of columns."""
    parts = {"qweight": ("I32", [8, 8]), "scales": ("F16", [2, 8]), "qzeros": ("I32", [2, 1])}
    parts["g_idx"] = "I32", [64]
    extra = {f"model.first.{name}": {"dtype": kind, "shape": shape} for name, (kind, shape) in parts.items()}
    hub.files = checkpoint(
        extra=extra, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32}
    )
    del hub.files["tokenizer.json"]
    assert "no tokenizer" in hub.error(REPOSITORY, "hi", command="run") and hub.sent < HEADERS
    assert "g_idx" in hub.error(hub.get(), "hi", command="run")


def test_commands_that_do_not_run_the_model(hub):
    hub.files = checkpoint(model_type="mamba")
    tokenized = hub.cli("tokenize", REPOSITORY, input="ab", env=hub.env())
    assert len(json.loads(tokenized.stdout)) == 1 and hub.sent < HEADERS
    assert "mamba" in hub.run(command="inspect").stdout
    hub.home = hub.home / "other"
    assert contents(hub.get(REPOSITORY, "--force")) == hub.files


def test_a_check_that_cannot_be_made_refuses_nothing(hub, shards, tmp_path):
    hub.files = shards({"general.architecture": "mamba"})
    assert hub.get(TMPDIR=tmp_path / "missing").exists()
    hub.home, hub.storage_refusals = hub.home / "other", [(400, {})]
    assert hub.get().exists()


def test_adapters(hub):
    peft = {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS[1:]}
    hub.others = {
        "owner/peft": peft | {"tokenizer.json": b"{}", "checkpoint-9/adapter_model.safetensors": WEIGHTS},
        "owner/gguf": {"a-q8_0.gguf": b"rounded", "a-f16.gguf": b"exact"},
        "owner/pickled": {"adapter_config.json": b"{}", "adapter_model.bin": WEIGHTS},
    }
    assert "is an adapter" in hub.error("owner/peft") and hub.only_listed()
    for name, message in [
        (REPOSITORY, "not a LoRA adapter"),
        ("owner/pickled", "pickles"),
        ("a/b", "not found"),
    ]:
        assert message in hub.error(REPOSITORY, "--lora", name) and hub.only_listed()
    for offline in ["", "1"]:
        paths = json.loads(hub.run(REPOSITORY, "--lora=owner/peft", "--json", HF_HUB_OFFLINE=offline).stdout)
        assert contents(hub.home / paths["lora"]) == peft and "owner--model" in paths["path"]
    assert hub.run(REPOSITORY, "--lora=owner/gguf").stdout.endswith("/a-f16.gguf\n")


def test_a_plan_needs_only_the_headers(hub, monkeypatch):
    hub.files = checkpoint(shard_count=2)
    early = hub.run(REPOSITORY, "--device=cpu", "--json", command="plan")
    assert "does not fit" in hub.run(REPOSITORY, "--device=cpu", "--host-memory=1e-6", command="plan").stderr
    for name, value in hub.env().items():
        monkeypatch.setenv(name, str(value))
    in_python = nibble.plan(REPOSITORY, "cpu")
    assert None not in hub.downloads() and not hub.unfinished()
    late = nibble.plan(hub.get(), "cpu")
    assert json.loads(early.stdout)["host"]["weight_bytes"] == in_python.host.weight_bytes
    assert in_python.host.weight_bytes == late.host.weight_bytes
