"""Finds llama.cpp's source and programs, which scripts/get-llama-cpp.sh fetches, and runs the programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

FETCHED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble-tests/llama.cpp"


def fetched(part):
    """The folder of `source` or `programs`, if it was fetched whole."""
    return FETCHED / part if (FETCHED / f"{part}.sha256").exists() else None


def missing(what, variable):
    stop = pytest.fail if os.environ.get("NIBBLE_REQUIRE_LLAMA_CPP") == "1" else pytest.skip
    stop(f"needs {what}: run scripts/get-llama-cpp.sh, or set {variable}")


def source_folder():
    folder = os.environ.get("NIBBLE_LLAMA_CPP") or fetched("source")
    if not folder:
        missing("llama.cpp's source folder", "NIBBLE_LLAMA_CPP")
    return Path(folder)


def programs_folder():
    if named := os.environ.get("NIBBLE_LLAMA_QUANTIZE"):
        return Path(named).parent
    if folder := fetched("programs"):
        return folder / "bin"
    on_path = shutil.which("llama-quantize")
    if not on_path:
        missing("llama-quantize", "NIBBLE_LLAMA_QUANTIZE")
    return Path(on_path).parent


def llama_cpp(program, *arguments):
    """Runs one of its programs, and returns all that it printed."""
    words = [programs_folder() / program, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def llama_cpp_perplexity(model, text, *options):
    """The estimate and its standard error. On a busy machine it can exit before its log is written."""
    for _ in range(40):
        output = llama_cpp("llama-perplexity", "-m", model, "-f", text, "-t", 1, *options)
        if found := re.search(r"PPL = (\S+) \+/- (\S+)", output):
            return list(map(float, found.groups()))
    raise AssertionError(output[-2000:])
