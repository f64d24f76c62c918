"""The GGUF and safetensors readers, and inspect."""

import json
import os
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from measures import SCALES
from model_files import Q, write_checkpoint, write_gguf, write_raw_safetensors

BLOCK_TYPES = [Q[name] for name in (*SCALES, "MXFP4")]
SUPPORTED = [*BLOCK_TYPES, Q.F32, Q.F16, Q.BF16]
PAIR = {"first": np.arange(64, dtype=np.float32), "last": np.ones((2, 32), np.float32)}


def random_rows(kind, shape, columns):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(kind).integers(0, 256, (*shape, columns // values * size), np.uint8)


def patched(path, after, skip, data):
    """Overwrites the bytes that start `skip` bytes past the text `after`."""
    content = bytearray(path.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(data)] = data
    path.write_bytes(content)
    return path


@pytest.fixture
def inspect(cli):
    def run(path):
        result = cli("inspect", path, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)

    return run


@pytest.mark.parametrize("kind", SUPPORTED, ids=lambda kind: kind.name)
def test_decoding_agrees_with_gguf(probe, tmp_path, kind):
    rows = random_rows(kind, (3, 40), 768)
    if kind == Q.MXFP4:  # the kernels give scale bytes 0 and 255 a meaning of their own
        rows[..., ::17] = rows[..., ::17].clip(1, 254)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, kind)
    found = probe.open(write_gguf(tmp_path / "a.gguf", {"t": (rows, kind)})).values["t"]
    finite = np.isfinite(expected)
    assert finite.mean() > 0.9
    np.testing.assert_array_equal(found[finite], expected[finite])
    assert not np.isfinite(found[~finite]).any()


def test_every_type_is_listed(inspect, tmp_path):
    # ggml's Q8_1 block, which no model file holds, has 36 bytes; the package says 40.
    tensors = {kind.name: (random_rows(kind, (2,), 256), kind) for kind in Q if kind != Q.Q8_1}
    listed = inspect(write_gguf(tmp_path / "a.gguf", tensors))["tensors"]
    assert listed == [
        {"name": name, "type": name, "shape": [2, 256], "bytes": rows.size, "supported": kind in SUPPORTED}
        for name, (rows, kind) in tensors.items()
    ]


def test_metadata_of_every_kind(inspect, cli, tmp_path):
    def add_keys(writer):
        writer.add_int8("i8", -3)
        writer.add_uint16("u16", 65535)
        writer.add_int64("i64", -(2**62) - 1)
        writer.add_uint64("u64", 2**62 + 1)
        writer.add_float32("f32", 1e-5)
        writer.add_float64("f64", 0.1)
        writer.add_bool("yes", True)
        writer.add_array("odd", [float("nan"), float("-inf")])
        writer.add_array("long", [f"t{i}" for i in range(1000)])
        writer.add_string("bad?", "a??\0\x1b[2J")

    path = write_gguf(tmp_path / "a.gguf", PAIR, add_keys)
    path.write_bytes(path.read_bytes().replace(b"bad?", b"bad\xff").replace(b"a??", b"a\xf0\x9f"))
    assert inspect(path)["metadata"] == {
        "general.architecture": "llama",
        "i8": -3,
        "u16": 65535,
        "i64": -(2**62) - 1,
        "u64": 2**62 + 1,
        "f32": 1e-5,
        "f64": 0.1,
        "yes": True,
        "odd": ["NaN", "-Infinity"],
        "long": {"count": 1000, "first": [f"t{i}" for i in range(8)]},
        "bad\ufffd": "a\ufffd\ufffd\0\x1b[2J",
    }
    table = cli("inspect", path).stdout
    assert "1000 items" in table and "2 tensors, 128 parameters" in table and "\x1b" not in table


def test_version_2_and_other_alignments(probe, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", PAIR, lambda writer: writer.add_custom_alignment(1024))
    np.testing.assert_equal(probe.open(patched(path, b"GGUF", 0, b"\2")).values, PAIR)


def test_a_cut_file_names_the_tensor(probe, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", PAIR)
    path.write_bytes(path.read_bytes()[:-1])
    assert "tensor last" in probe.error(path)


@pytest.mark.parametrize(
    ("after", "skip", "data", "message"),
    [
        (b"last", 24, struct.pack("<Q", 2**64 - 32), "tensor last (256 bytes at offset"),
        (b"last", 24, struct.pack("<Q", 4), "tensor last has the offset 4"),
        (b"last", 4, struct.pack("<QQ", 2**62, 4), "tensor last"),
        (b"last", 4, struct.pack("<QQ", 2**40, 0), "tensor last has a dimension above"),
        (b"last", 4, struct.pack("<QQIQ", 32, 4, 0, 0), "tensors overlap"),
        (b"last", 20, struct.pack("<I", 99), "tensor last has the unknown type 99"),
        (b"last", 20, struct.pack("<I", Q.Q4_K), "not whole Q4_K blocks"),
        (b"last", 0, struct.pack("<I", 5), "tensor last has 5 dimensions"),
        (b"general.architecture", 4, struct.pack("<Q", 2**64 - 1), "inside key general.architecture"),
        (b"general.architecture", 0, struct.pack("<IIQ", 9, 8, 2**60), "inside key general.architecture"),
        (b"general.architecture", 0, struct.pack("<II", 9, 9), "nested arrays"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1 is not supported"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**63), "the limits are"),
    ],
)
def test_damaged_gguf(probe, tmp_path, after, skip, data, message):
    assert message in probe.error(patched(write_gguf(tmp_path / "a.gguf", PAIR), after, skip, data))


def test_two_tensors_with_one_name(probe, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"one": PAIR["last"], "two": PAIR["last"]})
    path.write_bytes(path.read_bytes().replace(b"two", b"one"))
    assert "two tensors are named one" in probe.error(path)


def test_shards(probe, tmp_path):
    write_gguf(tmp_path / "a.gguf", PAIR, split_max_tensors=1)
    first, second = sorted(tmp_path.glob("a-*.gguf"))
    np.testing.assert_equal(probe.open(first).values, PAIR)
    assert f"is shard 2 of 2; name the first, {first}" in probe.error(second)
    second.write_bytes(first.read_bytes())
    assert f"{second} holds shard 1 of 2" in probe.error(first)
    second.unlink()
    assert f"cannot open {second}" in probe.error(first)
    assert "must end in -00001-of-00002.gguf" in probe.error(first.rename(tmp_path / "b.gguf"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"PK\3\4" + bytes(40), "PyTorch pickle"),
        (b"tjgg" + bytes(40), "GGML format"),
        (b"just some words", "is not a "),
    ],
)
def test_foreign_files(probe, cli, tmp_path, content, message):
    folder = write_checkpoint(tmp_path / "model")
    path = folder / "model.safetensors"
    path.write_bytes(content)
    assert message in probe.error(path) and message in probe.error(folder)
    result = cli("inspect", path)
    assert result.returncode == 1 and message in result.stderr


def test_paths_that_are_no_model(probe, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in probe.error(tmp_path / "pipe")
    assert "No such file" in probe.error(tmp_path / "absent")
    assert "config.json" in probe.error(tmp_path)
    assert "name the folder" in probe.error(write_checkpoint(tmp_path / "model") / "model.safetensors")


def test_inspect_safetensors(inspect, tmp_path):
    tensors = {
        "half": np.zeros((2, 3), np.float16),
        "five": np.zeros((1, 2, 3, 4, 5), np.uint8),
        "scalar": np.zeros((), np.float32),
        "empty": np.zeros((0, 4), np.int64),
    }
    save_file(tensors, tmp_path / "a.safetensors", metadata={"format": "pt"})
    found = inspect(tmp_path / "a.safetensors")
    assert (found["format"], found["metadata"], found["parameters"]) == ("safetensors", {"format": "pt"}, 127)
    assert {tensor["name"]: (tensor["shape"], tensor["bytes"]) for tensor in found["tensors"]} == {
        name: (list(array.shape), array.nbytes) for name, array in tensors.items()
    }
    assert inspect(write_checkpoint(tmp_path / "model"))["metadata"]["hidden_size"] == 96


@pytest.mark.parametrize(
    "change",
    [
        {"data_offsets": [4, 20]},
        {"data_offsets": [16, 0]},
        {"data_offsets": [-16, 0]},
        {"data_offsets": [2**63 - 17, 2**63 - 1]},
        {"data_offsets": [0]},
        {"shape": [5]},
        {"shape": [2**62 + 1, 4]},
        {"shape": [-4]},
        {"shape": [1] * 8 + [4]},
        {"dtype": "F33"},
    ],
)
def test_damaged_safetensors(cli, tmp_path, change):
    entry = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16], **change}
    result = cli("inspect", write_raw_safetensors(tmp_path / "a.safetensors", {"odd": entry}, bytes(16)))
    assert result.returncode == 1 and "tensor odd" in result.stderr


@pytest.mark.parametrize(
    "header",
    [
        '{"t": {ENTRY}, "t": {ENTRY}}',
        '{"t": {"dtype": "I32", ENTRY}}',
        '{"__metadata__": {"a": "1", "a": "2"}, "t": {ENTRY}}',
    ],
)
def test_safetensors_with_a_repeated_key(cli, tmp_path, header):
    text = header.replace("ENTRY", '"dtype": "F32", "shape": [0], "data_offsets": [0, 0]').encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    result = cli("inspect", tmp_path / "a.safetensors")
    assert result.returncode == 1 and "duplicate key" in result.stderr


def test_a_config_as_python_and_editors_write_it(inspect, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"big": int(1e30), "odd": float("nan")}), "utf-8-sig")
    assert inspect(folder)["metadata"] == {"big": 1e30, "odd": None}
