"""Describes models' files, and writes them as smaller ones."""

from __future__ import annotations

import json
import os
from ctypes import POINTER, c_char_p
from dataclasses import dataclass
from typing import Any

from . import _native as native
from ._interrupts import Interrupts
from ._native import c_path, c_string, library, result
from .hub import download


@dataclass(frozen=True)
class Quantized:
    type: str  # that was written
    bytes: int
    weight_bytes: int
    parameters: int
    relative_error: float  # the root of the summed squared changes over the summed squared weights
    caveat: str | None  # why llama.cpp will not run the file as Nibble does


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The metadata and tensors of a GGUF, safetensors or LiteRT file, a checkpoint folder or a hub name."""
    with result(c_char_p) as text:
        library.nb_inspect(c_path(download(path, force=True)), text)
        description: dict[str, Any] = json.loads(text.value)
    return description


def quantize(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "auto",
    *,
    threads: int = 0,
    force: bool = False,
    lora: str | os.PathLike[str] | None = None,
) -> Quantized:
    """Writes a checkpoint or an unquantized GGUF file, by path or hub name, as the GGUF file `out`.

    `type` is "compact", "q4_k_m", "q8_0" or "f16". "auto" is q8_0 under 3 billion parameters, and else
    compact. `force` replaces an `out` that exists. `lora` is an adapter to merge into the weights.
    """
    interrupts, target = Interrupts(), c_path(out)
    options = native.QuantizeOptions(
        type=c_string(type, "type"), threads=threads, progress=interrupts.progress, force=force
    )
    if lora is not None:
        options.lora = c_path(download(lora, purpose="lora"))
    source = c_path(download(path))
    with result(POINTER(native.QuantizeResult)) as pointer, interrupts:
        library.nb_quantize(source, target, options, pointer)
        written = pointer.contents
        return Quantized(
            written.type.decode(),
            written.file_bytes,
            written.weight_bytes,
            written.parameters,
            written.relative_error,
            written.caveat.decode() if written.caveat else None,
        )
