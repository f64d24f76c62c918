"""What docs/compatibility.md promises. The records are in tests/interface."""

import ctypes
import hashlib
import inspect
import re
import subprocess

import numpy as np
import pytest

import nibble
from conftest import ROOT
from litert_files import Graph
from measures import relative_error
from nibble import _native
from nibble._native import library
from quantized import TABLE, decode_with_gguf

RECORDS = ROOT / "tests/interface"
COMPACT = RECORDS / "compact-1.gguf"
HEADERS = {path.name: path.read_text() for path in (ROOT / "include/nibble").glob("*.h")}
ERRORS = (nibble.Error, nibble.ContextError, nibble.CancelledError)
ALL_HEADERS = "".join(HEADERS.values())


def symbols(path, *options):
    listing = subprocess.check_output(
        ["nm", "--defined-only", "--format=just-symbols", *options, path], text=True
    )
    return set(listing.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("libnibble", ALL_HEADERS.replace(HEADERS["hub.h"], "")),
        ("libnibble-kernels", HEADERS["kernels.h"]),
        ("libnibble-hub", HEADERS["hub.h"]),
    ],
    ids=["engine", "kernels", "hub"],
)
def test_a_library_exports_what_its_headers_declare(build_dir, name, text):
    declared = set(re.findall(r"^NB_API [^(]*\b(nb_\w+)\(", text, re.M))
    assert symbols(build_dir / f"{name}.so", "--dynamic") == declared


def fields_of(struct):
    body = re.search(rf"typedef struct {struct} \{{(.*?)\}} {struct};", ALL_HEADERS, re.S)[1]
    return re.findall(r"(\w+)(?:\)\(.*\)|\[\d+\])?[,;]", re.sub(r"/\*.*?\*/", "", body, flags=re.S))


def assert_in_c(claims):
    lines = [f"#include <nibble/{name}>" for name in HEADERS] + [
        f'_Static_assert({each}, "{each}");' for each in claims
    ]
    command = ["cc", "-fsyntax-only", "-I", ROOT / "include", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=False)
    assert claims and done.returncode == 0, done.stderr


def test_python_lays_structs_out_as_the_headers_do():
    claims = []
    for struct in ctypes.Structure.__subclasses__():
        name = struct.__name__
        if struct in vars(_native).values():
            assert [field for field, _ in struct._fields_] == fields_of(name)
            for field, kind in struct._fields_:
                claims += [f"offsetof({name}, {field}) == {getattr(struct, field).offset}"]
                claims += [f"sizeof((({name} *)0)->{field}) == {ctypes.sizeof(kind)}"]
    assert_in_c(claims)


def test_a_struct_of_another_size_is_refused():
    options = _native.ModelOptions(device=b"cpu")
    options.size -= 8
    with pytest.raises(nibble.Error, match=f"size is {options.size}, not .* compile with"):
        _native.Handle.create(library.nb_model_open, library.nb_model_close, bytes(COMPACT), options)


def python_names(instances):
    def described(name, thing):
        if not callable(thing) or thing in ERRORS:
            return name
        signature = inspect.signature(thing)
        plain = [
            each.replace(annotation=each.empty)
            for each in signature.parameters.values()
            if each.name != "self"
        ]
        return name + re.sub(r"<class '(.*?)'>", r"\1", str(inspect.Signature(plain)))

    for module in (nibble, nibble.kernels, nibble.litert):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield described(path, thing)
            if inspect.isclass(thing) and thing not in ERRORS:
                yield from (
                    described(f"{path}.{key}", value)
                    for key, value in inspect.getmembers(thing)
                    if key[0] != "_"
                )
                yield from (
                    f"{path}.{key}" for each in instances if type(each) is thing for key in vars(each)
                )


def flags(cli):
    for command in re.findall(r"^  (\w+) +[A-Z]", cli("--help").stdout, re.M):
        spellings = re.findall(r"^  (?:(-\w+), )?(-[\w-]+)", cli(command, "--help").stdout, re.M)
        yield command, {flag for pair in spellings for flag in pair if flag}


def test_the_python_names_and_signatures_stay(tmp_path):
    with_attributes = [
        nibble.Device("cpu"),
        nibble.to_device([1.0], "cpu"),
        nibble.Model(COMPACT, "cpu"),
        nibble.kernels.Matrix(np.ones((1, 1), np.float32)),
        nibble.litert.File(Graph().save(tmp_path / "empty.tflite")),
    ]
    assert not set((RECORDS / "python.txt").read_text().splitlines()) - set(python_names(with_attributes))


def test_the_commands_and_flags_stay(cli):
    present = dict(flags(cli))
    for command, *recorded in map(str.split, (RECORDS / "flags.txt").read_text().splitlines()):
        assert not set(recorded) - present[command], command


def test_the_first_compact_format_gives_the_same_weights(probe):
    found, expected = probe.open(COMPACT).values, decode_with_gguf(COMPACT)
    assert expected.keys() - found.keys() == {TABLE}  # only a model reads that
    for name in expected.keys() - {TABLE}:
        np.testing.assert_equal(found[name], expected[name], name)


def test_the_first_compact_format_gives_the_same_logits(device):
    bound = 4e-2 if device == "cpu" else 1e-2  # the CPU has 8-bit activations
    assert hashlib.sha256(COMPACT.read_bytes()).hexdigest().startswith("a43eb0835c9dd69d"), (
        "this file must never change"
    )
    with np.load(COMPACT.with_suffix(".npz")) as expected, nibble.Model(COMPACT, device) as model:
        assert model.tokenize(str(expected["text"])) == expected["ids"].tolist()
        assert relative_error(model.logits(expected["ids"]), expected["logits"]) < bound


def test_a_device_knows_whether_it_is_a_gpu(tier):
    is_gpu = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(("nb_device_is_gpu", library))
    with nibble.Device(tier) as device:
        assert is_gpu(device._open_handle()) == (tier in ("cuda", "webgpu"))
