"""Lets Ctrl-C, or another thread, end a long call into the library."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Generator

from . import _native as native


class Flag:
    """Unlike threading.Event it has no lock, so a signal handler may set it."""

    is_set = False


def _poll(caught: list[BaseException], watched: list[Flag]) -> Generator[bool, None, None]:
    """Python runs signal handlers as soon as a callback starts, and ctypes drops what they raise. A function
    would start outside its `try`; a generator resumes inside it."""
    while True:
        try:
            while True:
                yield not caught and not watched[0].is_set
        except GeneratorExit:
            return
        except BaseException as error:
            caught.append(error)


class Interrupts:
    """A call that reports to `progress` is cancelled when a signal handler raises. The `with` block around
    it then raises the same. It is also cancelled once the flag that is watched is set.
    For one call at a time."""

    def __init__(self) -> None:
        self._caught: list[BaseException] = []
        self._watched = [Flag()]
        polls = self._polls = _poll(self._caught, self._watched)
        next(polls)
        self._report = ctypes.CFUNCTYPE(ctypes.c_bool)(polls.__next__)  # it needs none of its arguments
        self.progress = native.Progress(report=ctypes.cast(self._report, ctypes.c_void_p))

    def watch(self, cancelled: Flag) -> None:
        self._watched[0] = cancelled

    @property
    def is_cancelled(self) -> bool:
        return self._watched[0].is_set

    @property
    def is_listening(self) -> bool:
        """A second handler that raises while the first is being caught ends the generator."""
        return inspect.getgeneratorstate(self._polls) != inspect.GEN_CLOSED

    def __enter__(self) -> Interrupts:
        return self

    def __exit__(self, *_: object) -> None:
        if self._caught:
            error = self._caught.pop()
            self._caught.clear()
            raise error from None
