"""Lets Ctrl-C end a long call into the library."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Generator

from . import _native as native


def _poll(caught: list[BaseException]) -> Generator[bool, None, None]:
    """Python runs signal handlers as soon as a callback starts, and ctypes drops what they raise. A function
    would start outside its `try`; a generator resumes inside it."""
    while True:
        try:
            while True:
                yield not caught
        except GeneratorExit:
            return
        except BaseException as error:
            caught.append(error)


class Interrupts:
    """A call that reports to `progress` is cancelled when a signal handler raises. The `with` block around
    it then raises the same. For one call at a time."""

    def __init__(self) -> None:
        self._caught: list[BaseException] = []
        polls = self._polls = _poll(self._caught)
        next(polls)
        self._report = ctypes.CFUNCTYPE(ctypes.c_bool)(polls.__next__)  # it needs none of its arguments
        self.progress = native.Progress(report=ctypes.cast(self._report, ctypes.c_void_p))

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
