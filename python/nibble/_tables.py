"""Rows on their way to and from the calls that score tables."""

from __future__ import annotations

import ctypes
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from ctypes import POINTER
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native as native
from ._native import Error, c_text, from_c_text

CHUNK_ROWS = 4096
Row = str | bytes | Mapping[str, Any] | None


@dataclass(frozen=True)
class Note:
    """A row that failed, and so has NaN for its values, or that was cut."""

    row: int
    error: str | None
    cut_bytes: int


OnNote = Callable[[Note], object] | None
OnMass = Callable[[float], object] | None


def split_prompt(prompt: str) -> tuple[list[str], list[str]]:
    """The texts around each {column}, and the columns."""
    with native.result(POINTER(native.Placeholders)) as found:
        native.library.nb_split_placeholders(c_text(prompt, "the prompt"), found)
        count = found.contents.count
        parts = [from_c_text(part) for part in found.contents.parts[: count + 1]]
        return parts, [from_c_text(name) for name in found.contents.names[:count]]


def _is_missing(value: Any) -> bool:
    """None, and what numpy and pandas put for no value. NaN and NaT differ from themselves, and comparing
    pandas' NA or numpy's masked gives that same object."""
    if value is None:
        return True
    differs = value != value
    return bool(differs) if isinstance(differs, bool | np.bool_) else differs is value


def _has_no_items(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 0
    return isinstance(value, Collection) and len(value) == 0


def _cell(value: Any) -> bytes:
    """What is not UTF-8 goes through, so that it fails its own row only."""
    if isinstance(value, bytes):
        return value
    if _has_no_items(value) or _is_missing(value):
        return b""
    return str(value).encode(errors="surrogatepass")


def _cells(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[bytes]:
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns"):  # a data frame gives its names
        raise Error(f"the rows must be a list of strings or dicts, not a {type(rows).__name__}")
    one_column = len(set(columns)) == 1
    for index, row in enumerate(rows):
        if one_column and (isinstance(row, str | bytes) or _is_missing(row)):
            yield from [_cell(row)] * len(columns)
        elif not isinstance(row, Mapping):
            raise Error(f"row {index} must be a {'string or a ' * one_column}dict, not {type(row).__name__}")
        elif absent := [name for name in columns if name not in row]:
            raise Error(f"row {index} has no column {absent[0]!r}, only {', '.join(map(repr, row))}")
        else:
            yield from (_cell(row[name]) for name in columns)


def _score_chunk(
    call: Callable[[Any, Any], None], cells: list[bytes], columns: int, width: int, truncate: bool, first: int
) -> tuple[NDArray[np.float32], list[Note], list[float]]:
    """The rows' values, notes and masses."""
    joined = ctypes.create_string_buffer(b"".join(cells))
    lengths = np.array([len(cell) for cell in cells], np.uintp)
    texts = np.column_stack([ctypes.addressof(joined) + lengths.cumsum() - lengths, lengths]).astype(np.uintp)
    values, notes = np.empty((len(cells) // columns, width), np.float32), []
    table = native.Table(cells=texts.ctypes.data, rows=len(values), columns=columns, truncate=truncate)
    with native.result(POINTER(native.RowResult)) as results:
        call(table, results)
        address, stride = values.ctypes.data, width * values.itemsize
        for index, each in enumerate(results[: len(values)]):
            ctypes.memmove(address + index * stride, each.values, stride)
            if each.error or each.cut_bytes:
                error = each.error.decode(errors="replace") if each.error else None
                notes.append(Note(first + index, error, each.cut_bytes))
        return values, notes, [each.mass for each in results[: len(values)]]


def score_rows(
    call: Callable[[Any, Any], None],
    rows: Iterable[Row],
    columns: Sequence[str],
    width: int,
    truncate: bool,
    on_note: OnNote,
    on_mass: OnMass,
) -> NDArray[np.float32]:
    """`call(table, results)` scores a chunk."""
    cells, cut_rows = _cells(rows, columns), 0
    chunks: list[NDArray[np.float32]] = []
    while not chunks or len(chunks[-1]) == CHUNK_ROWS:
        chunk = list(itertools.islice(cells, CHUNK_ROWS * len(columns)))
        values, notes, masses = _score_chunk(
            call, chunk, len(columns), width, truncate, len(chunks) * CHUNK_ROWS
        )
        chunks.append(values)
        if on_mass is not None:
            for mass in masses:
                on_mass(mass)
        for note in notes:
            if on_note is not None:
                on_note(note)
            elif note.error:
                raise Error(f"row {note.row}: {note.error}")
            else:
                cut_rows += 1
    if cut_rows:
        warnings.warn(
            f"{cut_rows} of the rows had to be cut to fit the context", RuntimeWarning, stacklevel=4
        )
    return np.concatenate(chunks)
