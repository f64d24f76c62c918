"""Where tokens lie in a text. The library counts bytes, and Python characters."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native as native
from ._native import Handle, c_text, library


class Span(NamedTuple):
    """A token that came from `text[start:end]`. Tokens that share a character each get all of it."""

    token: int
    start: int
    end: int


def character_indices(encoded: bytes, offsets: Sequence[int]) -> list[int]:
    """For each offset, the index of the character that has that byte. The text's end counts as one."""
    starts_character = np.frombuffer(encoded + b"\0", np.uint8) & 0xC0 != 0x80
    indices: list[int] = (starts_character.cumsum() - 1)[np.array(offsets, np.intp)].tolist()
    return indices


def tokenize_spans(tokenizer: Handle, text: Any, flags: int) -> list[Span]:
    count = ctypes.c_size_t()
    with native.result(ctypes.POINTER(native.TokenSpan)) as found:
        library.nb_tokenize_spans(tokenizer, c_text(text, "text"), flags, found, count)
        spans = found[: count.value]
        edges = character_indices(text.encode(), [edge for each in spans for edge in (each.start, each.end)])
        return list(map(Span, [each.token for each in spans], edges[::2], edges[1::2]))
