"""The quantizers, the compact file and its cache."""

import fcntl
import os
import resource
import signal
import time

import gguf
import numpy as np
import pytest

from model_files import llama_tensors, write_checkpoint, write_gguf
from quantized import BOUNDS, decode_with_gguf, relative_error

UP = "model.layers.1.mlp.up_proj.weight"  # of three layers, the one in Q4_K


def range_error(rows, group, levels):
    """The error of spreading `levels` codes over each group's range, with exact scales."""
    groups = rows.reshape(-1, group)
    low = groups.min(axis=1, keepdims=True)
    step = np.ptp(groups, axis=1, keepdims=True) / (levels - 1)
    return relative_error(np.round((groups - low) / step) * step + low, groups)


def entry(probe):
    (path,) = probe.cache.iterdir()
    return path


@pytest.mark.parametrize(
    ("width", "row_bytes", "five_bits", "six_bits"),
    [
        (1, 48, "Q5_0", "Q8_0"),
        (65, 80, "Q5_0", "Q8_0"),
        (250, 144, "Q5_K", "Q6_K"),
        (256, 144, "Q5_K", "Q6_K"),
        (576, 336, "Q5_0", "Q8_0"),
    ],
)
def test_any_width(probe, tmp_path, width, row_bytes, five_bits, six_bits):
    folder = write_checkpoint(tmp_path / "model", llama_tensors(width=width, hidden=512, layers=3))
    favoured = {"output": six_bits, "blk.0.ffn_down": "Q5_K", "blk.2.ffn_down": "Q6_K"}
    favoured |= {f"blk.{layer}.attn_{part}": five_bits for layer in range(3) for part in "kv"}
    favoured |= {f"blk.{layer}.ffn_{part}": five_bits for layer in (0, 2) for part in ("gate", "up")}
    kept, compact = probe.open(folder), probe.open(folder, "compact")
    assert probe.open(entry(probe)).keys.items() >= {**kept.keys, "nibble.format_version": "1"}.items()
    np.testing.assert_equal(compact.values, decode_with_gguf(entry(probe)))
    names = {}
    for name, original in kept.values.items():
        kind = "F32" if original.ndim == 1 else favoured.get(name.removesuffix(".weight"), "Q4_K")
        assert compact.types[name] == kind
        names.setdefault(kind, []).append(name)
    for kind, group in names.items():  # at width 1, one tensor is too small a sample
        found, original = (
            np.concatenate([s.values[name].ravel() for name in group]) for s in (compact, kept)
        )
        assert relative_error(found, original) <= BOUNDS[kind], kind
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(entry(probe)).tensors}
    assert sizes["blk.1.ffn_up.weight"] == 512 * row_bytes


@pytest.mark.parametrize("spread", [1e-3, 1, 1e4])
def test_the_search_beats_plain_rounding(probe, tmp_path, spread):
    tensors = llama_tensors(width=512, output=False, layers=3)
    tensors[UP] = (spread * np.random.default_rng(1).standard_t(5, (160, 512))).astype(np.float32)
    table = tensors["model.embed_tokens.weight"]
    store = probe.open(write_checkpoint(tmp_path / "model", tensors, tie_word_embeddings=True), "compact")
    assert relative_error(store.values["blk.1.ffn_up.weight"], tensors[UP]) < 0.94 * range_error(
        tensors[UP], 32, 16
    )
    assert store.types["token_embd.weight"] == "Q6_K"
    steps = np.abs(table.reshape(-1, 16)).max(axis=1, keepdims=True) / 32
    plain = np.round(table.reshape(-1, 16) / steps) * steps
    assert relative_error(store.values["token_embd.weight"], table) < 0.95 * relative_error(
        plain.ravel(), table.ravel()
    )


@pytest.mark.parametrize("width", [96, 256])
def test_flat_blocks(probe, tmp_path, width):
    constants = [0, 1e-30, -1e-30, 1e-42, 0.37, -0.37, 5e-3, 3e6, -3e6]
    rows = np.repeat(np.float32(constants)[:, None], width, axis=1)
    tensors = llama_tensors(width=width, hidden=len(rows), vocabulary=len(rows), layers=3)
    store = probe.open(
        write_checkpoint(tmp_path / "model", tensors | {UP: rows, "lm_head.weight": rows}), "compact"
    )
    for name in ["blk.1.ffn_up.weight", "output.weight"]:
        np.testing.assert_allclose(store.values[name], rows, rtol=1e-2, atol=1e-29)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_a_bad_weight_names_its_tensor(probe, tmp_path, value):
    for stored, name in [(UP, "blk.1.ffn_up.weight"), ("lm_head.weight", "output.weight")]:
        tensors = llama_tensors(layers=3)
        tensors[stored][-1, -1] = value
        assert f"tensor {name}" in probe.error(write_checkpoint(tmp_path / "model", tensors), "compact")
        assert not list(probe.cache.iterdir())


def test_a_bad_norm_names_its_tensor(probe, tmp_path):
    tensors = llama_tensors()
    tensors["model.norm.weight"][3] = np.nan
    assert "output_norm.weight" in probe.error(write_checkpoint(tmp_path / "model", tensors), "compact")


def test_a_model_that_cannot_run_is_not_quantized(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model", intermediate_size=128)
    assert "blk.0.ffn_gate.weight is 160 x 96" in probe.error(folder, "compact")
    assert not probe.cache.exists()


def test_later_versions_and_false_tails(probe, tmp_path):
    def later(writer):
        writer.add_uint32("nibble.format_version", 2)

    assert "version 2 needs a later Nibble" in probe.error(write_gguf(tmp_path / "a.gguf", {}, later))
    probe.open(write_checkpoint(tmp_path / "model"), "compact")
    reader = gguf.GGUFReader(entry(probe), "r+")
    widths = reader.fields["nibble.tails.widths"]
    widths.parts[widths.data[0]][0] = 4096
    reader.data.flush()
    assert "tensor token_embd.weight is not as" in probe.error(entry(probe))


def test_an_entry_is_reused_until_its_source_changes(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model")

    def rebuilt():
        before = entry(probe).stat().st_ino
        probe.open(folder, "compact")
        return entry(probe).stat().st_ino != before

    first = probe.open(folder, "compact")
    (folder / "README.md").write_text("notes")
    (folder / "labelled.json").write_text("[]")
    assert not rebuilt()
    for name in ["config.json", "model.safetensors", "tokenizer_config.json", "chat_template.jinja"]:
        path = folder / name
        path.write_bytes(path.read_bytes() if path.exists() else b"{}")
        assert rebuilt() and not rebuilt()

    weights = folder / "model.safetensors"
    facts = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(7).tobytes())
    os.utime(weights, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert (
        probe.open(folder, "compact").values["output_norm.weight"][-1]
        == 7
        != first.values["output_norm.weight"][-1]
    )


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-40], lambda data: data[:-2000] + bytes(2000)]
)
def test_a_damaged_entry_is_rebuilt(probe, tmp_path, damage):
    folder = write_checkpoint(tmp_path / "model")
    probe.open(folder, "compact")
    whole = entry(probe).read_bytes()
    entry(probe).write_bytes(damage(whole))
    probe.open(folder, "compact")
    assert entry(probe).read_bytes() == whole


def test_cache_folders(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    env = {"NIBBLE_CACHE": "", "XDG_CACHE_HOME": tmp_path / "xdg", "HOME": tmp_path / "home"}
    probe.open(folder, "compact", env)
    assert list(tmp_path.glob("xdg/nibble/*.gguf")) and not (tmp_path / "home").exists()
    probe.open(folder, "compact", env | {"XDG_CACHE_HOME": ""})
    assert list(tmp_path.glob("home/.cache/nibble/*.gguf"))
    assert "set NIBBLE_CACHE" in probe.error(folder, "compact", dict.fromkeys(env, ""))
    assert "NIBBLE_CACHE" in probe.error(folder, "compact", {"NIBBLE_CACHE": folder / "config.json" / "x"})


def test_a_failed_write_leaves_nothing(probe, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))

    folder = write_checkpoint(tmp_path / "model")
    assert "cannot write" in probe.error(folder, "compact", preexec_fn=limit_files)
    assert not list(probe.cache.iterdir())


def test_a_terminated_writer_leaves_nothing(probe, smollm):
    """The probe, like most programs that use the library, handles no signal."""
    process = probe.start(smollm, "compact")
    while not any(path.stat().st_size for path in probe.cache.glob("*.part")):
        assert process.poll() is None
        time.sleep(0.01)
    process.terminate()
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGTERM and not list(probe.cache.iterdir())


def test_the_drafts_of_killed_writers_are_swept(probe, tmp_path):
    probe.cache.mkdir()
    killed, busy, foreign = (probe.cache / f"{stem}.gguf.part" for stem in ("a" * 16, "b" * 16, "mine"))
    killed.touch()
    foreign.touch()
    with busy.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        probe.open(write_checkpoint(tmp_path / "model"), "compact")
    assert set(probe.cache.glob("*.part")) == {busy, foreign}


def test_writers_take_turns(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    probe.open(folder, "compact")
    path = entry(probe)
    whole = path.read_bytes()
    path.unlink()
    with open(f"{path}.part", "wb") as part:
        fcntl.flock(part, fcntl.LOCK_EX)
        part.write(b"left by a writer that was killed")
        processes = [probe.start(folder, "compact", out=f"values-{i}") for i in range(3)]
        time.sleep(0.3)
        assert all(process.poll() is None for process in processes)
    for process in processes:
        assert process.communicate(timeout=60)[1] == "" and process.returncode == 0
    assert entry(probe).read_bytes() == whole
