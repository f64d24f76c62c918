"""The sessions and batchers of one model. Each has a KV cache, and serves one call at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from . import _native as native
from ._interrupts import Flag, Interrupts
from ._native import CancelledError, Error, Handle, library


class Kind(NamedTuple):
    sequences: int = 0  # 0 for the model's default
    is_batcher: bool = False


class Lease(NamedTuple):
    handle: Handle
    interrupts: Interrupts

    def check(self) -> None:
        """For a call that is made of many calls into the library."""
        if self.interrupts.is_cancelled:
            raise CancelledError("the call was cancelled")


class Sessions:
    """It takes no lock, since signal handlers, finalizers and forked children all get here."""

    def __init__(self) -> None:
        self._idle: dict[Kind, list[Lease]] = {}
        self._cancelled = Flag()  # shared by the calls that have started since the last `cancel`

    def cancel(self) -> None:
        under_way, self._cancelled = self._cancelled, Flag()
        under_way.is_set = True

    def forget(self) -> None:
        self._idle = {}

    def _free_idle(self, batchers: bool) -> None:
        for kind, idle in list(self._idle.items()):
            if kind.is_batcher == batchers:
                idle.clear()

    def _create(self, model: Handle, given: Any, kind: Kind) -> Lease:
        """The model's plan has room for one cache, of any kind."""
        interrupts, options = Interrupts(), native.SessionOptions.from_buffer_copy(given)
        options.progress, options.sequences = interrupts.progress, options.sequences or kind.sequences
        if kind.is_batcher:
            create = partial(Handle.create, library.nb_batcher_create, library.nb_batcher_free)
        else:
            create = partial(Handle.create, library.nb_session_create, library.nb_session_free)
        self._free_idle(batchers=not kind.is_batcher)
        try:
            return Lease(create(model, options), interrupts)
        except Error as error:
            if error._status != native.ERROR_MEMORY:
                raise
        self._free_idle(batchers=kind.is_batcher)
        return Lease(create(model, options), interrupts)

    @contextmanager
    def lend(self, model: Handle, options: Any, kind: Kind) -> Iterator[Lease]:
        """The last one used is first to be used again, since it is the likeliest to hold the start of the
        next prompt."""
        cancelled, idle = self._cancelled, self._idle.setdefault(kind, [])
        lease = None
        with suppress(IndexError):  # another thread may take the last one at any moment
            lease = idle.pop()
        lease = lease or self._create(model, options, kind)
        lease.interrupts.watch(cancelled)
        is_sound = not kind.is_batcher  # one that is left early still has requests
        try:
            with lease.interrupts:
                yield lease
            is_sound = True
        finally:
            if is_sound and lease.interrupts.is_listening:
                idle.append(lease)
