"""Which type a checkpoint runs as, and who may read what is made from it."""

import json
import os
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest

from model_files import llama_tensors, write_checkpoint
from nibble import Error, Model


def test_a_small_model_runs_as_stored_and_the_command_says_so(cli, tiny, tmp_path):
    with Model(tiny, "cpu") as default, Model(tiny, "cpu", type="keep") as kept:
        np.testing.assert_array_equal(default.logits([5, 6]), kept.logits([5, 6]))
    words, env = ["run", tiny, "hi", "-n", 1, "-t", 1], {"NIBBLE_CACHE": tmp_path}
    note = cli(*words, env=env).type_note
    assert "keep" in note and "--type compact" in note and not list(tmp_path.iterdir())
    for kind in ("keep", "q8_0", "compact"):
        assert cli(*words, "--type", kind, env=env).type_note == ""
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(Error, match="auto, keep, q8_0 or compact"):
        Model(tiny, "cpu", type="q3")


def hollow_checkpoint(folder, parameters):
    """Nearly all of it is a tied embedding, which is a hole in the file. Its first weight is NaN."""
    width, tensors = 1024, llama_tensors(width=1024, hidden=32, output=False)
    shapes = {name: values.shape for name, values in tensors.items() if "embed" not in name}
    rows = (parameters - sum(map(np.prod, shapes.values()))) // width
    write_checkpoint(folder, tensors, vocab_size=int(rows), tie_word_embeddings=True)
    header, end = {}, 0
    for name, shape in ({"model.embed_tokens.weight": (int(rows), width)} | shapes).items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + np.float16("nan").tobytes())
        file.truncate(8 + len(text) + end)
    return folder


@pytest.mark.parametrize(("parameters", "quantized"), [(2_999_990_000, False), (3_000_010_000, True)])
def test_four_bits_start_at_three_billion(probe, tmp_path, parameters, quantized):
    """Only a quantizer looks for a cache, and the probe stops where it cannot write its values."""
    folder = hollow_checkpoint(tmp_path / "model", parameters)
    nowhere = dict.fromkeys(["NIBBLE_CACHE", "XDG_CACHE_HOME", "HOME"], "")
    output, errors = probe.start(folder, "auto", nowhere, out="/dev/full").communicate(timeout=60)
    assert ("no folder for the quantized model" in errors) == quantized
    assert ("token_embd.weight\tF16" in output) == (not quantized)


def test_an_entry_without_the_newer_settings_gives_its_tensors_and_hides_nothing(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    probe.open(folder, "compact")
    (entry,) = probe.cache.iterdir()
    before = entry.stat()
    entry.write_bytes(entry.read_bytes().replace(b"general.sampling", b"general.whatever"))
    os.utime(entry, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert probe.open(folder, "compact").keys["general.sampling.top_k"] == "7"
    assert "general.sampling.top_k" not in gguf.GGUFReader(entry).fields


def test_an_edited_shard_of_any_name_outdates_the_entry(probe, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    shard = (folder / "model.safetensors").rename(folder / "weights")
    index = {"weight_map": dict.fromkeys(llama_tensors(), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    probe.open(folder, "compact")
    shard.write_bytes(shard.read_bytes()[:-4] + np.float32(7).tobytes())
    assert probe.open(folder, "compact").values["output_norm.weight"][-1] == 7


@pytest.mark.parametrize(
    ("file", "settings"),
    [("adapter_config.json", {}), ("config.json", {"transformers_weights": "other.safetensors"})],
)
def test_other_weights_are_refused_by_name(probe, tmp_path, file, settings):
    folder = write_checkpoint(tmp_path / "model", **settings)
    (folder / file).touch()
    assert next(iter(settings), file) in probe.error(folder)


# ---- Permissions ----


@pytest.fixture
def modes(build_dir, probe, tmp_path):
    """The modes of a checkpoint's cache entry and of its file from `quantize`, under a umask of 002."""

    def find(folder):
        out = tmp_path / "out.gguf"
        subprocess.run([build_dir / "nibble", "quantize", folder, out, "--force"], umask=0o002, check=True)
        probe.open(folder, "compact", umask=0o002)
        return {path.stat().st_mode & 0o777 for path in (out, *probe.cache.iterdir())}

    return find


@pytest.fixture
def source(tmp_path):
    (tmp_path / "outer").mkdir()
    folder = write_checkpoint(tmp_path / "outer" / "model")
    for path in (folder.parent, folder, *folder.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("model.safetensors", 0o644, 0o644),
        ("model.safetensors", 0o600, 0o600),
        ("model.safetensors", 0o440, 0o640),
        ("config.json", 0o600, 0o600),
        (".", 0o700, 0o600),
        ("..", 0o750, 0o640),
    ],
)
def test_outputs_are_no_more_open_than_their_source(modes, source, name, mode, expected):
    (source / name).chmod(mode)
    assert modes(source) == {expected}


def test_another_groups_rights_are_not_ours(modes, source):
    others = [group for group in ([1] if os.geteuid() == 0 else os.getgroups()) if group != os.getegid()]
    if not others:
        pytest.skip("this user has only one group")
    shutil.chown(source / "model.safetensors", group=others[0])
    (source / "model.safetensors").chmod(0o640)
    assert modes(source) == {0o600}


def test_what_was_left_open_is_closed(modes, source, tmp_path):
    assert modes(source) == {0o644}
    (tmp_path / "out.gguf.part").touch(0o666)
    source.chmod(0o700)
    assert modes(source) == {0o600}
