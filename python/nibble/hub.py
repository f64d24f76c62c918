"""Downloads models from the Hugging Face hub, and lists and removes what is cached."""

from __future__ import annotations

import builtins
import ctypes
import logging
import os
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

from . import _native as native
from ._bar import Bar
from ._native import Error, c_path, hub_library, result

_PURPOSES = ("model", "text", "tokenizer", "lora")  # in the order of nb_purpose
_Report = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_uint64, c_uint64)
_OnNote = CFUNCTYPE(None, c_void_p, c_char_p)
_OnPreview = CFUNCTYPE(c_bool, c_void_p, c_char_p)


@dataclass(frozen=True)
class CachedModel:
    name: str
    kind: str  # "checkpoint", "gguf", "adapter", "quantized", "unfinished" or "other"
    path: str
    bytes: int
    source_gone: bool  # a quantized copy of something that is no longer there


class _Download(threading.Thread):
    """Python runs signal handlers in the main thread, where ctypes would drop what they raise in a callback.
    So the call has a thread of its own, and whatever is raised in either cancels it."""

    def __init__(
        self,
        name: bytes,
        purpose: int,
        force: bool,
        on_progress: Callable[[str, int, int], object],
        on_note: Callable[[str], object],
        on_preview: Callable[[str], object] | None,
    ) -> None:
        super().__init__()
        self._arguments = name, purpose, force
        self._on_progress, self._on_note, self._on_preview = on_progress, on_note, on_preview
        self._errors: builtins.list[BaseException] = []
        self._ended = threading.Event()
        self._path = b""

    def _guarded(self, function: Callable[..., object], *arguments: object) -> bool:
        try:
            function(*arguments)
        except BaseException as error:
            self._errors.append(error)
        return not self._errors

    def _report(self, _: object, stage: bytes, done: int, total: int) -> bool:
        if stage == b"waiting":
            return not self._errors
        return self._guarded(self._on_progress, stage.decode(), done, total)

    def _note(self, _: object, note: bytes) -> None:
        self._guarded(self._on_note, note.decode(errors="replace"))

    def _preview(self, _: object, path: bytes) -> bool:
        return self._on_preview is None or self._guarded(self._on_preview, os.fsdecode(path))

    def _call(self) -> None:
        name, purpose, force = self._arguments
        report, note, preview = _Report(self._report), _OnNote(self._note), _OnPreview(self._preview)
        options = native.DownloadOptions(
            purpose=purpose,
            force=force,
            progress=native.Progress(report=ctypes.cast(report, c_void_p)),
            on_note=ctypes.cast(note, c_void_p),
            on_preview=ctypes.cast(preview, c_void_p),
        )
        with result(c_char_p) as path:
            hub_library().nb_download(name, options, path)
            self._path = path.value

    def run(self) -> None:
        self._guarded(self._call)
        self._ended.set()

    def finish(self) -> bytes:
        try:
            self.start()
            self._ended.wait()
        except BaseException as error:
            self._errors.append(error)
            if self.is_alive():
                self._ended.wait()
            raise
        if self._errors:
            raise self._errors[0]
        return self._path


def download(
    name: str | os.PathLike[str],
    *,
    purpose: str = "model",
    force: bool = False,
    on_progress: Callable[[str, int, int], object] | None = None,
    on_note: Callable[[str], object] | None = None,
    on_preview: Callable[[str], object] | None = None,
) -> str:
    """The local path of a hub name such as "owner/name:Q4_K_M", after downloading what the cache lacks. A
    path that exists comes back as it is.

    `purpose` is "model", "text" (a model whose tokenizer must be usable), "tokenizer" or "lora". A model that
    cannot run is refused before its weights, unless `force` is set.

    Another thread calls `on_progress(stage, done_bytes, total_bytes)` and `on_note(text)`, and what they
    raise ends the download. By default a terminal shows a bar, and notes go to the logger "nibble".
    Before the weights are fetched, `on_preview(path)` likewise gets a stand-in that has only their headers.
    """
    encoded = c_path(name)
    if purpose not in _PURPOSES:
        raise Error(f"unknown purpose {purpose!r}; use {', '.join(_PURPOSES)}")
    if os.path.exists(encoded):
        return os.fsdecode(encoded)
    bar = Bar()

    def log(note: str) -> None:
        bar.clear()
        logging.getLogger("nibble").warning("%s", note)

    call = _Download(
        encoded, _PURPOSES.index(purpose), force, on_progress or bar.show, on_note or log, on_preview
    )
    try:
        return os.fsdecode(call.finish())
    finally:
        bar.clear()


def list() -> builtins.list[CachedModel]:
    """The models in the Hugging Face cache, then the quantized copies."""
    count = c_size_t()
    with result(POINTER(native.CachedModel)) as models:
        hub_library().nb_list(models, count)
        return [
            CachedModel(
                os.fsdecode(each.name),
                each.kind.decode(),
                os.fsdecode(each.path),
                each.bytes,
                each.source_gone,
            )
            for each in models[: count.value]
        ]


def remove(name: str | os.PathLike[str]) -> int:
    """Deletes a download and its quantized copies, and returns the bytes that were freed. A tag or a revision
    narrows that to its own files. Of a model of your own, only the quantized copies are deleted."""
    freed = c_uint64()
    hub_library().nb_remove(c_path(name), freed)
    return freed.value
