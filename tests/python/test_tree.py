"""The shape of the source tree, as docs/architecture.md gives it."""

import graphlib
import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# What the files of each folder may include, besides each other and the public headers.
BELOW = {
    "include": [],
    "src/base": [],
    "src/json": [],
    "src/names": [],
    "src/privacy": [],
    "src/quant": ["src/base/"],
    "src/backend": ["src/base/", "src/quant/"],
    "src/format": ["src/base/", "src/quant/", "src/json/", "src/names/", "src/privacy/"],
    "src/text": ["src/base/", "src/json/", "src/names/", "src/format/metadata.h", "src/format/json.h"],
    "src/grammar": ["src/base/", "src/json/", "src/text/tokenizer.h", "src/text/unicode.h"],
    "src/model": [
        "src/base/",
        "src/json/",
        "src/names/",
        "src/quant/",
        "src/backend/",
        "src/format/",
        "src/text/",
    ],
    "src/engine": [
        "src/base/",
        "src/quant/",
        "src/backend/",
        "src/format/",
        "src/text/",
        "src/grammar/",
        "src/model/",
    ],
    "src/hub": ["src/base/", "src/json/", "src/names/"],
    "tools/harness": [],
    "tools/common": ["tools/harness/clock.h", "src/json/", "src/names/"],
    "tools/tables": ["tools/common/", "src/names/", "src/privacy/"],
    "tools/server": ["tools/common/", "src/json/", "src/names/"],
    "tools/cli": ["tools/common/", "tools/tables/", "tools/harness/"],
}


def includes():
    """Each source file, with each of the project's files that it includes."""
    for top in ("include", "src", "tools"):
        for path in sorted((ROOT / top).rglob("*")):
            if path.suffix not in (".c", ".h", ".cu", ".cuh"):
                continue
            for name in re.findall(r'^ *# *include *["<](.+?)[">]', path.read_text("utf-8"), re.MULTILINE):
                folders = path.parent, ROOT / "include", ROOT / "src", ROOT / "tools", ROOT / "tools/harness"
                if found := next((each / name for each in folders if (each / name).is_file()), None):
                    yield os.path.relpath(path, ROOT), os.path.relpath(found, ROOT)


INCLUDES = list(includes())


def test_includes_point_down():
    assert ("src/base/error.c", "src/base/error.h") in INCLUDES
    for file, header in INCLUDES:
        (folder,) = (each for each in BELOW if file.startswith(f"{each}/"))
        assert header.startswith((f"{folder}/", "include/", *BELOW[folder])), f"{file} includes {header}"


def test_the_engines_folders_include_downwards():
    layers = ["session", "plan", "generate", "schedule", "score"]
    for file, header in INCLUDES:
        own, other = (re.match(r"src/engine/(\w+)/", path) for path in (file, header))
        if own and other:
            assert layers.index(other[1]) <= layers.index(own[1]), f"{file} includes {header}"


def test_a_back_end_keeps_its_headers_to_itself():
    for file, header in INCLUDES:
        if own := re.match(r"src/backend/\w+/", header):
            assert file.startswith(own[0]), f"{file} includes {header}"


def test_back_ends_name_no_stored_type():
    """But for MXFP4 where it is expanded, which is a public kernel on stored blocks."""
    names = re.findall(r"ROW\((\w+),", (ROOT / "src/quant/types.h").read_text("utf-8"))
    names = [name for name in names if name.isupper()]
    assert "Q4_K" in names
    expanders = {"cpu/simd/decode.h", "cuda/lookups.cu", "webgpu/shaders/expand.wgsl"}
    for folder in ("cpu", "cuda", "webgpu"):
        for path in (ROOT / "src/backend" / folder).rglob("*.*"):
            found = set(re.findall(rf"\b(?:NB_)?({'|'.join(names)})\b", path.read_text("utf-8")))
            expands = os.path.relpath(path, ROOT / "src/backend") in expanders
            assert found <= ({"MXFP4"} if expands else set()), path


def test_no_headers_include_each_other():
    order = graphlib.TopologicalSorter()
    for file, header in INCLUDES:
        order.add(file, header)
    order.prepare()  # raises CycleError
