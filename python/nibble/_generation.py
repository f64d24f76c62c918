"""Runs generations, one at a time or in a batch, and gathers their pieces into replies."""

from __future__ import annotations

import copy
import ctypes
import json
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from . import _native as native
from ._native import CancelledError, ContextError, Error, Handle, from_c_text, library
from ._sessions import Lease
from ._spans import character_indices
from .replies import CallPiece, Finish, Piece, Reply, ToolCall

FINISHES: dict[int, Finish] = {1: "end_of_turn", 2: "stop", 3: "max_tokens", 4: "context", 5: "tool_calls"}
QUEUED_PROMPTS = 256  # enough to keep every sequence busy; each holds its tokens and its grammar


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


class Gatherer:
    """Makes a reply of the library's pieces."""

    def __init__(self, options: Any) -> None:
        self._constraint = "schema" if options.json_schema.length else "regex" if options.regex.length else ""
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, list[CallPiece]] = {}
        self._tokens: list[tuple[int, int]] = []  # each with its first byte
        self._counts = (0, 0)
        self._still_reasoning = False

    def take(self, given: Any) -> Piece:
        calls = [
            CallPiece(each.index, *map(from_c_text, (each.call.id, each.call.name, each.call.arguments)))
            for each in given.calls[: given.call_count]
        ]
        piece = Piece(from_c_text(given.text), from_c_text(given.reasoning), calls, given.token)
        self._text.append(piece.text)
        self._reasoning.append(piece.reasoning)
        for call in calls:
            self._calls.setdefault(call.index, []).append(call)
        if given.in_answer:
            self._tokens.append((given.token, given.offset))
        self._counts = (given.prompt_tokens, given.generated_tokens)
        if not given.finish:
            return piece
        self._still_reasoning = given.still_reasoning
        finish = FINISHES[given.finish]
        return replace(piece, reply=self.reply(finish, self._fault(finish)))

    def _fault(self, finish: Finish) -> Error | None:
        if finish == "context":
            return ContextError(
                "the context is full, which cut the answer short; "
                "open the model with a larger context, or give max_tokens"
            )
        if not self._constraint or (finish in ("end_of_turn", "tool_calls") and not self._still_reasoning):
            return None
        advice = "; raise max_tokens" if finish == "max_tokens" else ""
        return Error(f"the answer was cut short, so it may not match the {self._constraint}{advice}")

    def reply(self, finish: Finish, error: Error | None) -> Reply:
        text = "".join(self._text)
        encoded = text.encode()
        tokens = [(token, start) for token, start in self._tokens if start < len(encoded)]  # before any stop
        calls = [
            ToolCall(pieces[0].id, pieces[0].name, "".join(each.arguments_json for each in pieces))
            for pieces in self._calls.values()
        ]
        return Reply(
            text,
            "".join(self._reasoning),
            [call for call in calls if _is_json(call.arguments_json)],
            finish,
            *self._counts,
            [token for token, _ in tokens],
            character_indices(encoded, [start for _, start in tokens]),
            self._still_reasoning,
            error,
        )


def _error_with(reply: Reply) -> Error:
    """A new one: the reply's own would be in a cycle with its traceback, which keeps a KV cache."""
    error = copy.copy(reply.error) or Error()
    error.reply = reply
    return error


# ---- One at a time ----


def _run(
    lending: AbstractContextManager[Lease], prompt: Any, options: Any, check_open: Callable[[], object]
) -> Generator[Piece, None, None]:
    gatherer, given = Gatherer(options), ctypes.POINTER(native.Piece)()
    with lending as lease:
        generation = Handle.create(
            library.nb_generation_create, library.nb_generation_free, lease.handle, prompt, options
        )
        try:
            piece = Piece("", "", [], -1)  # `start` runs this far
            while piece.reply is None:
                yield piece
                check_open()
                lease.check()
                library.nb_generation_next(generation, given)
                piece = gatherer.take(given.contents)
        finally:
            generation.free()
    yield piece  # only now, so that a caller who stops here has given the session back
    if piece.reply.error:
        raise _error_with(piece.reply)


def start(
    lending: AbstractContextManager[Lease], prompt: Any, options: Any, check_open: Callable[[], object]
) -> Generator[Piece, None, None]:
    """Reads the prompt before it returns, so that a bad one fails at once."""
    pieces = _run(lending, prompt, options, check_open)
    next(pieces)
    return pieces


def texts_of(
    pieces: Generator[Piece, None, None], on_reasoning: Callable[[str], object] | None
) -> Iterator[str]:
    try:
        for piece in pieces:
            if on_reasoning and piece.reasoning:
                on_reasoning(piece.reasoning)
            if piece.text:
                yield piece.text
            if piece.reply and piece.reply.still_reasoning and not piece.reply.error:
                warnings.warn("the reply ended while still reasoning", RuntimeWarning, stacklevel=2)
    finally:
        pieces.close()


def reply_of(pieces: Iterator[Piece]) -> Reply:
    (reply,) = (piece.reply for piece in pieces if piece.reply)
    return reply


# ---- In a batch ----

Describe = Callable[[Any], tuple[Any, Any]]  # gives a prompt, and its options, as the library takes them


class Batch:
    def __init__(self, lease: Lease, prompts: Sequence[Any], describe: Describe) -> None:
        self._lease, self._prompts, self._describe = lease, prompts, describe
        self._running: dict[int, Gatherer] = {}
        self._failure: BaseException | None = None
        self.replies: dict[int, Reply] = {}

    def _hear(self, user: int | None, given: Any) -> None:
        try:
            index, event = user or 0, given.contents
            if event.status:
                reply: Reply | None = self._running[index].reply("error", native.last_error(event.status))
            else:
                reply = self._running[index].take(event.piece.contents).reply
            if reply:
                self.replies[index] = reply
                del self._running[index]
        except BaseException as error:  # ctypes would drop it
            self._failure = error

    def _add(self, index: int, on_event: Any) -> None:
        try:
            prompt, options = self._describe(self._prompts[index])
            request = native.Request(on_event=on_event, user=index)
            library.nb_batcher_add(self._lease.handle, prompt, options, request)
            self._running[index] = Gatherer(options)
        except Error as error:  # its traceback would keep the batcher's cache
            error.__context__ = None
            self.replies[index] = Gatherer(native.GenerateOptions()).reply(
                "error", error.with_traceback(None)
            )

    def _run(self, check_open: Callable[[], object]) -> None:
        on_event = native.OnEvent(self._hear)
        added = 0
        try:
            while len(self.replies) < len(self._prompts):
                check_open()
                self._lease.check()
                if self._failure:
                    raise self._failure
                if added < len(self._prompts) and len(self._running) < QUEUED_PROMPTS:
                    self._add(added, on_event)
                    added += 1
                else:
                    library.nb_batcher_step(self._lease.handle)
        except BaseException:
            self._lease.handle.free()  # with its requests, and before the next call makes another cache
            raise

    def run(self, check_open: Callable[[], object]) -> None:
        """On the main thread a signal handler would raise as a callback starts, where ctypes drops both the
        exception and the event. So that thread only waits."""
        if threading.current_thread() is not threading.main_thread():
            return self._run(check_open)
        with ThreadPoolExecutor(1) as worker:
            try:
                worker.submit(self._run, check_open).result()
            finally:
                self._failure = CancelledError("the call was cancelled")  # if it is still running


def run_batch(
    lending: AbstractContextManager[Lease],
    prompts: Sequence[Any],
    describe: Describe,
    check_open: Callable[[], object],
) -> list[Reply]:
    with lending as lease:
        batch = Batch(lease, prompts, describe)
        batch.run(check_open)
    replies = [batch.replies[index] for index in range(len(prompts))]
    errors = [(index, reply.error) for index, reply in enumerate(replies) if reply.error]
    if errors and not any(reply.generated_tokens for reply in replies):
        raise _error_with(replies[0])
    if errors:
        first, error = errors[0]
        message = (
            f"{len(errors)} of {len(replies)} replies have an `error`; that of prompt {first} is: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return replies
