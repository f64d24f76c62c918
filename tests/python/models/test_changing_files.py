"""A model's file that is rewritten or cut short while it is in use gives an error, or has no effect."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import families
from conftest import BUILD
from litert_files import small_model
from nibble import Error, Model, litert


def overwrite(path):
    """As `cp -p` of a file with the same size and date."""
    facts = path.stat()
    while path.stat().st_ctime_ns == facts.st_ctime_ns:
        path.write_bytes(bytes(facts.st_size))
        os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def replace(path):
    path.with_name("new").write_text("other")
    path.with_name("new").replace(path)


HARMFUL = {"truncate": lambda path: os.truncate(path, 100), "overwrite": overwrite}
HARMLESS = {
    "remove": os.unlink,
    "replace": replace,
    "rename": lambda path: path.rename(path.with_name("moved")),
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: os.link(path, path.with_name("second")),
}


@pytest.fixture(params=["checkpoint", "gguf", "compact"])
def gemma(request, cli, sample, tmp_path):
    """The path to open, and the file that holds the table of per-layer embeddings."""
    made, file = sample("gemma4"), tmp_path / "model.gguf"
    if request.param == "checkpoint":
        folder = shutil.copytree(made.folder, tmp_path / "model")
        return folder, folder / "model.safetensors"
    if request.param == "gguf":
        return families.write_gguf(file, made), file
    assert cli("quantize", made.folder, file, "--type", "compact", "-t", 1).returncode == 0
    return file, file


@pytest.mark.parametrize("change", HARMFUL | HARMLESS)
def test_an_open_gemma_4(gemma, change):
    path, file = gemma
    with Model(path, "cpu", 1) as model:
        before = model.logits([5, 300])
        (HARMFUL | HARMLESS)[change](file)
        if change in HARMLESS:
            np.testing.assert_array_equal(model.logits([5, 300]), before)
            return
        with pytest.raises(Error, match=f"{file.name} changed"):
            model.logits([5, 300])


@pytest.mark.parametrize("change", HARMFUL)
def test_another_model_needs_its_file_no_more(tiny, tmp_path, change):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with Model(folder, "cpu", 1) as model:
        before = model.logits([5, 300])
        HARMFUL[change](folder / "model.safetensors")
        np.testing.assert_array_equal(model.logits([5, 300]), before)


@pytest.mark.parametrize("change", HARMFUL)
def test_an_open_litert_table(tmp_path, change):
    path = small_model(tmp_path / "a.tflite")
    with litert.File(path) as file:
        table = file[file.names[0]]
        table.gather([0])
        HARMFUL[change](path)
        with pytest.raises(Error, match="changed"):
            table.gather([0])


def python(script, *arguments, **env):
    return subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(BUILD / "python")} | env,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


# The change is made from the progress callback, at the start of the stage.
CHANGE_WHILE_LOADING = """
import os, sys
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_uint64, c_void_p, cast
from nibble import Error, _native as native

folder, kind, change = sys.argv[1:]
path, calls = folder + "/model.safetensors", []

def report(user, stage, done, total):
    if not calls:
        with open(path, "r+b") as file:
            file.truncate(100) if change == "truncate" else file.write(file.read(8))
    calls.append(stage)
    return True

callback = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_uint64, c_uint64)(report)
progress = native.Progress(report=cast(callback, c_void_p))
options = native.ModelOptions(device=b"cpu", threads=3, type=kind.encode(), progress=progress)
try:
    native.library.nb_model_open(folder.encode(), options, c_void_p())
except Error as error:
    print(calls[0].decode(), error)
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize(("kind", "stage"), [("keep", "loading"), ("compact", "quantizing")])
@pytest.mark.parametrize("change", HARMFUL)
def test_a_file_that_is_being_read(tiny, tmp_path, kind, stage, change):
    folder, cache = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "cache"
    done = python(CHANGE_WHILE_LOADING, folder, kind, change, NIBBLE_CACHE=str(cache))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(stage) and "model.safetensors changed" in done.stdout
    assert not list(cache.glob("*"))


FAULT_IN_THE_HOST = """
import mmap, resource, sys, nibble

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
model = nibble.Model(sys.argv[1], "cpu", 1)
with open(sys.argv[2], "w+b") as file:
    file.truncate(4096)
    view = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
print(view[0])
"""


@pytest.mark.unsanitized
def test_the_hosts_own_fault_still_reaches_its_handler(sample, tmp_path):
    done = python(FAULT_IN_THE_HOST, sample("gemma4").folder, tmp_path / "theirs")
    assert done.returncode == -signal.SIGBUS and "Fatal Python error: Bus error" in done.stderr
