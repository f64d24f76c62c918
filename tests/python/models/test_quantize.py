"""The quantize command. The gguf package decodes what it writes, and llama.cpp runs it where installed."""

import fcntl
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

import families
import llamas
from llama_cpp_files import llama_cpp
from model_files import llama_tensors, write_checkpoint, write_gguf
from quantized import BOUNDS, decode_with_gguf, peak_megabytes, relative_error, types_in
from running import open_files, wait_until

UP, DOWN = (f"model.layers.1.mlp.{part}_proj.weight" for part in ("up", "down"))
# For each type that is written: the mix, the model's width, and a tensor that gets it.
WRITTEN = {
    "F16": ("f16", 96, UP, "blk.1.ffn_up.weight"),
    "Q8_0": ("q8_0", 96, UP, "blk.1.ffn_up.weight"),
    "Q5_0": ("q4_k_m", 96, UP, "blk.1.ffn_up.weight"),
    "Q4_K": ("q4_k_m", 256, UP, "blk.1.ffn_up.weight"),
    "Q5_K": ("compact", 256, UP.replace("1", "0"), "blk.0.ffn_up.weight"),
    "Q6_K": ("q4_k_m", 256, "lm_head.weight", "output.weight"),
}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def quantize(cli, out):
    def run(model, kind, *options):
        result = cli("quantize", model, out, "--type", kind, "--json", "--force", *options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def refusal(cli, *arguments, status=1):
    result = cli("quantize", *arguments, "--force")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1), result.stderr
    return result.stderr


@pytest.mark.parametrize(("kind", "file_type"), [("q4_k_m", 15), ("q8_0", 7), ("f16", 1), ("compact", 14)])
@pytest.mark.parametrize("width", [96, 256])
def test_what_is_written_and_printed(probe, quantize, out, tmp_path, kind, file_type, width):
    folder = write_checkpoint(tmp_path / "model", llama_tensors(width=width, hidden=512, layers=3))
    summary = quantize(folder, kind)
    original, found, ours = probe.open(folder).values, decode_with_gguf(out), probe.open(out)
    np.testing.assert_equal(ours.values, found)
    for name, values in original.items():
        assert relative_error(found[name], values) <= BOUNDS[ours.types[name]], name
        assert (ours.types[name] == "F32") == (values.ndim == 1)
    matrices = [name for name in original if original[name].ndim == 2]
    joined = (np.concatenate([side[name].ravel() for name in matrices]) for side in (found, original))
    assert summary["relative_error"] == pytest.approx(relative_error(*joined), rel=1e-3)
    reader = gguf.GGUFReader(out)
    count = sum(values.size for values in original.values())
    assert (summary["bytes"], summary["parameters"]) == (out.stat().st_size, count)
    assert summary["bits_per_weight"] == pytest.approx(8 * sum(t.n_bytes for t in reader.tensors) / count)
    assert reader.fields["general.file_type"].contents() == file_type
    assert ("nibble.format_version" in reader.fields) == (kind == "compact")
    assert ("compact" if kind == "compact" else "no usable tokenizer") in summary["caveat"]
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("kind", ["compact", "q8_0"])
def test_a_file_equals_the_cache(cli, probe, tiny, out, kind):
    result = cli("quantize", tiny, out, "--type", kind)
    assert "bits a weight" in result.stdout
    assert ("llama.cpp will not run" in result.stderr) == (kind == "compact")
    np.testing.assert_equal(probe.open(out).values, probe.open(tiny, kind).values)
    assert (
        cli("run", out, "hi", "-n", 8).stdout == cli("run", tiny, "hi", "-n", 8, "--type", kind).stdout != ""
    )


def test_a_small_model_gets_eight_bits_by_default(cli, tmp_path, out):
    result = cli("quantize", write_checkpoint(tmp_path / "model"), out, "--json")
    assert json.loads(result.stdout)["type"] == "q8_0" and "--type compact" in result.type_note
    assert set(types_in(out).values()) == {"Q8_0", "F32"}


def test_an_existing_file_needs_force(cli, tiny, out):
    out.write_text("old")
    result = cli("quantize", tiny, out)
    assert result.returncode == 1 and "--force" in result.stderr and out.read_text() == "old"
    out.unlink()
    out.symlink_to("nowhere")  # which only the library sees
    assert "exists" in cli("quantize", tiny, out).stderr and out.is_symlink()
    assert cli("quantize", tiny, out, "--force").returncode == 0 and out.read_bytes()[:4] == b"GGUF"


def test_a_file_that_appears_meanwhile_is_kept(build_dir, tiny, out):
    with open(out.with_name("model.gguf.part").resolve(), "w") as part:
        fcntl.flock(part, fcntl.LOCK_EX)
        process = subprocess.Popen([build_dir / "nibble", "quantize", tiny, out], stderr=subprocess.PIPE)
        wait_until(lambda: part.name in open_files(process))
        out.write_text("theirs")
    assert b"exists" in process.communicate(timeout=60)[1] and out.read_text() == "theirs"


def test_slices_and_threads_change_nothing(quantize, probe, out, tmp_path):
    folder = write_checkpoint(tmp_path / "model", llama_tensors(width=256, hidden=8300))
    quantize(folder, "q4_k_m", "-t", 1)
    first = out.read_bytes()
    quantize(folder, "q4_k_m", "-t", 3)
    assert out.read_bytes() == first
    name = "blk.0.ffn_up.weight"
    assert relative_error(decode_with_gguf(out)[name][-200:], probe.open(folder).values[name][-200:]) < 0.075


@pytest.mark.parametrize("stored", ["F32", "F16", "BF16"])
def test_from_gguf_shards(quantize, cli, out, tmp_path, stored):
    def encode(name, matrix):
        return gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType[stored]), stored

    llamas.write_gguf(tmp_path / "a.gguf", llamas.random_llama(hidden_size=96), encode, split_max_tensors=11)
    shards = sorted(tmp_path.glob("a-*.gguf"))
    quantize(shards[0], "q8_0")
    original = decode_with_gguf(shards[0]) | decode_with_gguf(shards[1])
    found, types = decode_with_gguf(out), types_in(out)
    assert found.keys() == original.keys()
    assert all(relative_error(found[name], original[name]) <= BOUNDS[types[name]] for name in found)
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("Q8_0", "F16")
    assert not [key for key in gguf.GGUFReader(out).fields if key.startswith("split.")]
    assert "part of the input" in refusal(cli, shards[0], shards[1])


@pytest.mark.parametrize("written", WRITTEN)
def test_flat_blocks_and_bad_weights(quantize, cli, out, tmp_path, written):
    kind, width, stored, name = WRITTEN[written]
    rows = np.repeat(np.float32([0, 1e-30, -1e-30, 1e-42, 0.37, -0.37, 5e-3, 6e4, -6e4])[:, None], width, 1)
    tensors = llama_tensors(width=width, hidden=len(rows), vocabulary=len(rows), layers=3) | {stored: rows}
    quantize(write_checkpoint(tmp_path / "model", tensors), kind)
    assert types_in(out)[name] == written
    np.testing.assert_allclose(decode_with_gguf(out)[name], rows, rtol=1e-2, atol=1e-29)
    before = out.read_bytes()
    for value in (np.nan, np.inf, 1e7):
        rows[-1, -1] = value
        folder = write_checkpoint(tmp_path / "model", tensors)
        assert f"tensor {name}" in refusal(cli, folder, out, "--type", kind)
        assert list(out.parent.iterdir()) == [out] and out.read_bytes() == before


def test_q5_0_beats_plain_rounding(quantize, out, tmp_path):
    tensors = llama_tensors(layers=2)
    quantize(write_checkpoint(tmp_path / "model", tensors), "q4_k_m")
    plain = gguf.dequantize(
        gguf.quantize(tensors[UP], gguf.GGMLQuantizationType.Q5_0), gguf.GGMLQuantizationType.Q5_0
    )
    found = decode_with_gguf(out)["blk.1.ffn_up.weight"]
    assert relative_error(found, tensors[UP]) < 0.96 * relative_error(plain, tensors[UP])


def test_loud_columns_are_kept_closer(quantize, out, tmp_path):
    tensors = llama_tensors(width=256, hidden=256, layers=3)
    tensors["model.layers.0.mlp.down_proj.weight"][7] *= 6
    tensors[DOWN][100, 40] = 2
    quantize(write_checkpoint(tmp_path / "model", tensors), "compact")
    found = decode_with_gguf(out)
    for stored, name, column in [(UP, "blk.1.ffn_up.weight", 7), (DOWN, "blk.1.ffn_down.weight", 40)]:
        errors = np.abs(found[name] - tensors[stored]).mean(axis=0)
        assert errors[column] < 0.5 * np.median(errors) and errors.max() < 1.5 * np.median(errors)


def test_refusals(quantize, cli, tiny, out, tmp_path):
    other = tmp_path / "other.gguf"
    assert "q4_k_m" in refusal(cli, tiny, out, "--type", "q3", status=2)
    assert "cannot create" in refusal(cli, tiny, tmp_path / "absent" / "model.gguf")
    assert "not a regular file" in refusal(cli, tiny, tmp_path)
    assert "mamba" in refusal(
        cli, write_gguf(other, {}, lambda w: w.add_string("general.architecture", "mamba")), out
    )
    other.unlink()
    quantize(tiny, "compact")
    assert "already quantized" in refusal(cli, out, other, "--type", "f16")
    assert not other.exists()


def test_the_input_is_never_written_over(quantize, cli, out, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    quantize(folder, "f16")
    (tmp_path / "link").symlink_to(out)
    os.link(out, tmp_path / "next.gguf.part")
    before = out.read_bytes()
    for target in (out, tmp_path / "link", tmp_path / "next.gguf"):
        assert "part of the input" in refusal(cli, out, target)
    assert out.read_bytes() == before
    for name in ("model.safetensors", "config.json"):
        assert "part of the input" in refusal(cli, folder, folder / name)
    for _ in range(2):
        assert cli("quantize", folder, folder / "model.gguf", "--force").returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_file(build_dir, smollm, out, number):
    out.write_text("old")
    part = out.with_name("model.gguf.part")
    command = [build_dir / "nibble", "quantize", smollm, out, "--type", "compact", "--force"]
    with subprocess.Popen(["env", "--default-signal", *command], stderr=subprocess.PIPE) as process:
        while not (part.exists() and part.stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        with part.open() as held, pytest.raises(BlockingIOError):
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == -number and (b"interrupted" in errors or number != signal.SIGINT)
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "old"


@pytest.mark.unsanitized
@pytest.mark.parametrize(("width", "layers", "tied"), [(256, 17, False), (96, 9, True)])
def test_the_mix_is_that_of_llama_quantize(quantize, out, tmp_path, width, layers, tied):
    tensors = llama_tensors(width=width, hidden=256, layers=layers, output=not tied)
    source = tmp_path / "f16.gguf"
    quantize(write_checkpoint(tmp_path / "model", tensors, tie_word_embeddings=tied), "f16")
    out.rename(source)
    for kind in ("q4_k_m", "q8_0"):
        quantize(source, kind)
        llama_cpp("llama-quantize", source, tmp_path / "theirs.gguf", kind)
        assert types_in(out) == types_in(tmp_path / "theirs.gguf")


@pytest.mark.unsanitized
def test_the_mix_of_fused_tensors_is_that_of_llama_quantize(quantize, out, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    families.build("phi3", **sizes, num_hidden_layers=5).save_pretrained(tmp_path / "model")
    quantize(tmp_path / "model", "f16")
    source = out.rename(tmp_path / "f16.gguf")
    quantize(source, "q4_k_m")
    llama_cpp("llama-quantize", source, tmp_path / "theirs.gguf", "q4_k_m")
    assert types_in(out) == types_in(tmp_path / "theirs.gguf")


@pytest.mark.unsanitized
def test_the_size_and_memory_of_smollm(cli, smollm, out, tmp_path):
    downloaded = tmp_path / "downloaded"  # the kernel caches what was just written in larger pieces
    downloaded.mkdir()
    for file in filter(Path.is_file, smollm.iterdir()):
        (downloaded / file.name).write_bytes(file.read_bytes())
    peak, result = peak_megabytes(cli, "quantize", downloaded, out, "--type", "compact", "--json")
    assert peak < 55  # less than its embedding, let alone the file
    assert json.loads(result.stdout)["bytes"] <= 0.9 * 105_450_000  # llama-quantize's Q4_K_M
