"""Python calls the hub's library itself."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import bare_files as bare
import nibble
from conftest import BUILD
from mock_hub import CHECKPOINT, REPOSITORY, WEIGHTS, contents
from mock_hub import hub as plain_hub
from nibble._bar import Bar
from running import wait_until

__all__ = ["plain_hub"]


@pytest.fixture
def hub(plain_hub, monkeypatch):
    for name, value in plain_hub.env().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(subprocess, "Popen", None)
    return plain_hub


def test_download_list_and_remove(hub, caplog):
    hub.files = {"m-Q4_K_M.gguf": WEIGHTS, "m-Q8_0.gguf": WEIGHTS[1:]}
    reports, notes = [], []
    path = nibble.download(
        REPOSITORY, on_progress=lambda *report: reports.append(report), on_note=notes.append
    )
    assert Path(path).read_bytes() == WEIGHTS and ("downloading", len(WEIGHTS), len(WEIGHTS)) in reports
    assert (
        nibble.download(f"hf.co/{REPOSITORY}") == path and caplog.messages == notes and "Q4_K_M" in notes[0]
    )
    assert nibble.list() == [nibble.CachedModel(f"{REPOSITORY}:Q4_K_M", "gguf", path, len(WEIGHTS), False)]
    assert nibble.remove(REPOSITORY) >= len(WEIGHTS) and nibble.list() == []
    with pytest.raises(nibble.Error, match="not in the cache"):
        nibble.remove(REPOSITORY)


def test_a_model_by_name(hub, tmp_path):
    folder = bare.write_model(tmp_path / "own", "llama")
    hub.files, hub.others["owner/mamba"] = (
        contents(folder),
        CHECKPOINT | {"config.json": b'{"model_type": "mamba"}'},
    )
    with nibble.Model(f"{REPOSITORY}@main", "cpu", 1) as named, nibble.Model(folder, "cpu", 1) as local:
        assert (named.logits([1, 2]) == local.logits([1, 2])).all()
    for name, message in {
        "owner/mamba": "mamba",
        "smollm2:135m": "SmolLM2-135M",
        "a\0": "NUL",
        7: "not a path",
    }.items():
        with pytest.raises(nibble.Error, match=message):
            nibble.Model(name)
    assert nibble.download("owner/mamba", force=True)


def test_quantize_and_inspect_match_the_command(plain_hub, tmp_path, monkeypatch):
    plain_hub.files = contents(bare.write_model(tmp_path / "own", "wide"))
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    printed = json.loads(
        plain_hub.run(REPOSITORY, theirs, "--type=compact", "--json", command="quantize").stdout
    )
    for name, value in plain_hub.env().items():
        monkeypatch.setenv(name, value)
    assert vars(nibble.quantize(REPOSITORY, ours, "compact")).items() <= printed.items()
    assert ours.read_bytes() == theirs.read_bytes()
    for model in (ours, REPOSITORY):
        assert nibble.inspect(model) == json.loads(plain_hub.run(model, "--json", command="inspect").stdout)
    for options, message in [({}, "exists"), ({"force": True, "lora": tmp_path}, "adapter")]:
        with pytest.raises(nibble.Error, match=message):
            nibble.quantize(REPOSITORY, ours, **options)
    assert nibble.quantize(REPOSITORY, ours, force=True).type == "q8_0"


def test_what_a_callback_raises_ends_the_download(hub):
    with pytest.raises(ZeroDivisionError):
        nibble.download(REPOSITORY, on_progress=lambda *_: 1 / 0)
    assert WEIGHTS not in contents(hub.home).values()


def test_ctrl_c_ends_a_stalled_download(hub):
    hub.files, hub.cuts = {"a.gguf": WEIGHTS}, [1000]
    hub.line_free.clear()

    def interrupt():
        wait_until(lambda: [path.stat().st_size for path in hub.unfinished()] == [1000])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        nibble.download(REPOSITORY)
    assert Path(nibble.download(REPOSITORY)).read_bytes() == WEIGHTS and hub.downloads() == [
        None,
        "bytes=1000-",
    ]


def test_the_bar(monkeypatch, capfd):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    bar = Bar()
    for now, done in [(0, 100e6), (2, 120e6), (3, 1000e6)]:
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda now=now: now)
            bar.show("downloading", done, 1000e6)
    assert re.fullmatch(
        r"\rdownloading 120.0 MB of 1,000.0 MB, 10.0 MB/s, 1:29 left.\[K\r.\[K", capfd.readouterr().err
    )


@pytest.mark.unsanitized
def test_importing_loads_no_libcurl_and_hides_no_builtin():
    code = (
        "from nibble import *; assert list('a') == ['a'] and 'libcurl' not in open('/proc/self/maps').read()"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(BUILD / "python")}, check=True
    )
