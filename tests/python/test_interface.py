"""What docs/compatibility.md promises. The records are in tests/interface."""

import ctypes
import hashlib
import inspect
import mmap
import re
import shutil
import subprocess
import sys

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
ALL_HEADERS = "".join(HEADERS.values())


def symbols(path, *options):
    listing = subprocess.check_output(
        ["nm", "--defined-only", "--format=just-symbols", *options, path], text=True
    )
    return set(listing.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [("libnibble", ALL_HEADERS), ("libnibble-kernels", HEADERS["kernels.h"])],
    ids=["engine", "kernels"],
)
def test_a_library_exports_what_its_headers_declare(build_dir, name, text):
    declared = set(re.findall(r"^NB_API [^(]*\b(nb_\w+)\(", text, re.M))
    assert symbols(build_dir / f"{name}.so", "--dynamic") == declared


def fields_of(struct):
    body = re.search(rf"typedef struct {struct} \{{(.*?)\}} {struct};", ALL_HEADERS, re.S)[1]
    return re.findall(r"(\w+)(?:\)\(.*\))?;", re.sub(r"/\*.*?\*/", "", body, flags=re.S))


def assert_in_c(claims):
    lines = [f"#include <nibble/{name}>" for name in HEADERS] + [
        f'_Static_assert({each}, "{each}");' for each in claims
    ]
    command = ["cc", "-fsyntax-only", "-I", ROOT / "include", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=False)
    assert claims and done.returncode == 0, done.stderr


def test_no_sized_struct_ends_in_padding():
    """A field that was added there would not change the size, and old callers leave garbage there."""
    last = {name: fields_of(name)[-1] for name in re.findall(r"struct (\w+) \{\s*size_t size;", ALL_HEADERS)}
    assert_in_c([f"offsetof({s}, {f}) + sizeof((({s} *)0)->{f}) == sizeof({s})" for s, f in last.items()])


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


def resized(struct, size, extra=b""):
    """A caller's struct from another version. It ends at a page that cannot be read."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    guard = ctypes.addressof(ctypes.c_char.from_buffer(pages, mmap.PAGESIZE))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (mmap.PAGESIZE - size) // 8 * 8
    pages[start : start + size] = (bytes(ctypes.c_size_t(size)) + bytes(struct)[8:] + extra)[:size]
    return type(struct).from_buffer(pages, start)


def test_options_of_an_older_or_a_newer_size():
    ids = (ctypes.c_int32 * 3)(5, 6, 7)
    prompt = _native.Prompt(ids=ids, id_count=3)
    options = _native.GenerateOptions(max_tokens=1, top_p=7.0)  # out of range, if it is read

    def first_finish(model, given):
        piece = ctypes.POINTER(_native.Piece)()
        with model._session() as session:
            calls = library.nb_generation_create, library.nb_generation_free
            generation = _native.Handle.create(*calls, session, prompt, given)
            library.nb_generation_next(generation, piece)
            return piece.contents.token, piece.contents.finish

    whole = ctypes.sizeof(options)
    with nibble.Model(COMPACT, "cpu") as model:
        with pytest.raises(nibble.Error, match="top_p"):
            first_finish(model, options)
        older = first_finish(model, resized(options, _native.GenerateOptions.top_k.offset))
        options.top_p = 0
        assert (
            older
            == first_finish(model, options)
            == first_finish(model, resized(options, whole + 8, bytes(8)))
        )
        with pytest.raises(nibble.Error, match=r"sets a field that Nibble .* lacks"):
            first_finish(model, resized(options, whole + 8, bytes(7) + b"\1"))
        for size in (8, whole - 4):
            with pytest.raises(nibble.Error, match=f"size is {size}"):
                first_finish(model, resized(options, size))


def check_abi(tmp_path, *edits):
    if not shutil.which("abidiff"):
        pytest.skip("needs abidiff, from abigail-tools")
    (tmp_path / "nibble").mkdir()
    assert all(old in ALL_HEADERS for old, _ in edits)
    for name, text in HEADERS.items():
        for old, new in edits:
            text = text.replace(old, new)
        (tmp_path / "nibble" / name).write_text(text)
    command = [sys.executable, ROOT / "scripts/abi.py", "--headers", tmp_path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def field_added_to(struct):
    return f"}} {struct};", f"uint64_t more; }} {struct};"


def test_the_abi_check_allows_additions(tmp_path):
    call = "NB_API void nb_free(", "NB_API int nb_more(nb_memory memory);\nNB_API void nb_free("
    value = "} nb_status;", "NB_ERROR_MORE = 99 } nb_status;"
    done = check_abi(tmp_path, call, value, field_added_to("nb_prompt"), field_added_to("nb_piece"))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("edits", "named"),
    [
        ([("NB_API void nb_free(", "void nb_free(")], "nb_free"),
        ([("uint32_t from, uint32_t to)", "uint32_t from, uint64_t to)")], "nb_session_fork"),
        ([("NB_TOKENIZE_PARSE_SPECIAL = 2", "NB_TOKENIZE_PARSE_SPECIAL = 4")], "NB_TOKENIZE_PARSE_SPECIAL"),
        ([("NB_ERROR_LIMIT =", "NB_ERROR_TOO_BIG =")], "NB_ERROR_LIMIT"),
        ([("float min_p;", "float least_p;")], "min_p"),
        ([("uint32_t batch;", "uint32_t batch, in_padding;")], "nb_session_options"),
        ([("float min_p;", "uint32_t min_p;"), field_added_to("nb_generate_options")], "min_p"),
        ([field_added_to("nb_message")], "nb_message"),  # it comes in arrays
        ([("const char *stage, uint64_t done", "uint64_t done")], "nb_progress"),
    ],
)
def test_the_abi_check_fails_on_a_break(tmp_path, edits, named):
    done = check_abi(tmp_path, *edits)
    assert done.returncode == 1 and "break the recorded interface" in done.stderr and named in done.stdout


def python_names(instances):
    def described(name, thing):
        if not callable(thing) or thing is nibble.Error:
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
            if inspect.isclass(thing) and thing is not nibble.Error:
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
