#!/usr/bin/env python3
"""Fails if the public headers break the recorded C interface. Additions pass. See docs/compatibility.md.

abidw reads a stub made from the headers alone, so the record holds no private type and does not depend
on the back ends. tests/python/test_interface.py checks that the libraries export what the headers declare.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tests/interface/libnibble.abi"


def describe(headers, scratch):
    """Each call becomes an empty function. Each enum becomes a variable, as no call may mention it."""
    paths = sorted(headers.glob("nibble/*.h"))
    text = "".join(path.read_text() for path in paths)
    stub = [f"#include <nibble/{path.name}>" for path in paths]
    stub += [f"{call} {{}}" for call in re.findall(r"^NB_API [^;]*", text, re.M)]
    stub += [f"{name} enum_{name};" for name in re.findall(r"^typedef enum (\w+)", text, re.M)]
    (scratch / "stub.c").write_text("\n".join(stub))
    flags = ["-std=c11", "-w", "-gdwarf-4", "-shared", "-fPIC", "-nostdlib", f"-I{headers.resolve()}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, "stub.c", "-o", "stub.so"], cwd=scratch, check=True)
    left_out = ["architecture", "corpus-path", "comp-dir-path", "elf-needed", "show-locs", "parameter-names"]
    command = ["abidw", *(f"--no-{part}" for part in left_out), "--type-id-style", "hash", "stub.so"]
    return subprocess.check_output(command, cwd=scratch, text=True), text


def drop_additions(current, recorded, text):
    """Removes new enumerators, and new fields at the end of structs that may grow. A suppression file would
    instead hide every other change to a struct that has gained a field."""
    may_grow = re.findall(r"typedef struct (\w+) \{\s*size_t size;", text)
    may_grow += re.findall(r"may add fields at the end\. \*/\ntypedef struct (\w+)", text)
    known = {enumerator.get("name") for enumerator in recorded.iter("enumerator")}
    for enum in current.iter("enum-decl"):
        enum[:] = [child for child in enum if child.tag != "enumerator" or child.get("name") in known]
    for old in recorded.iter("class-decl"):
        new = current.find(f".//class-decl[@name='{old.get('name')}']")
        if old.get("name") in may_grow and new is not None and len(new) > len(old):
            del new[len(old) :]
            new.set("size-in-bits", old.get("size-in-bits"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--headers", type=Path, default=ROOT / "include", help="the folder that holds nibble/"
    )
    parser.add_argument("--record", action="store_true", help="record the interface as it is now")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        description, text = describe(arguments.headers, Path(scratch))
        if arguments.record:
            RECORD.write_text(description)
            return
        current, trimmed = ElementTree.fromstring(description), Path(scratch, "current.abi")
        drop_additions(current, ElementTree.parse(RECORD).getroot(), text)
        trimmed.write_bytes(ElementTree.tostring(current))
        # A renamed field is "harmless" to a binary, but not to its source.
        if subprocess.call(
            ["abidiff", "--no-default-suppression", "--no-added-syms", "--harmless", RECORD, trimmed]
        ):
            sys.exit("The headers break the recorded interface; see docs/compatibility.md.")
    print("The headers keep the recorded interface.")


if __name__ == "__main__":
    main()
