"""Prompts, ids and choices, as the library takes them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native as native
from ._arrays import integers, require_axes
from ._messages import Messages, c_messages, is_message
from ._native import Error, c_array, c_text

Prompt = str | Messages | Sequence[int] | NDArray[np.integer[Any]]


def c_ids(ids: ArrayLike, name: str) -> Any:
    array = integers(ids, name)
    require_axes(array, name, "a list of token ids", 1)
    narrow = array.astype(np.int32)
    if (narrow != array).any():
        raise Error(f"{name} holds {array[narrow != array][0]}, which is not a token id")
    return (ctypes.c_int32 * len(narrow)).from_buffer_copy(narrow.data)


def c_thinking(thinking: bool | None) -> int:
    if thinking not in (None, True, False):
        raise Error(f"thinking must be True, False or None, not {thinking!r}")
    return (None, True, False).index(thinking)


def as_chat(messages: Any) -> Any:
    """Refuses what `c_prompt` would take for ids."""
    if not isinstance(messages, Sequence) or not (
        isinstance(messages, str) or all(map(is_message, messages))
    ):
        raise Error('the messages must be a list, and each message a dict with "role" and "content"')
    if not messages and not isinstance(messages, str):
        raise Error("there are no messages")
    return messages


def c_prompt(prompt: Any, raw: bool, thinking: bool | None) -> Any:
    mode = c_thinking(thinking)
    if isinstance(prompt, str):
        if raw:
            return native.Prompt(text=c_text(prompt, "the prompt"), thinking=mode)
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and is_message(prompt[0]):
        if raw:
            raise Error("raw leaves out the chat template, so it needs text, not messages")
        return native.Prompt(messages=c_messages(prompt), message_count=len(prompt), thinking=mode)
    ids = c_ids(prompt, "a prompt that is not text or messages")
    return native.Prompt(ids=ids, id_count=len(ids), thinking=mode)


def c_choices(choices: Iterable[str], exact: bool) -> tuple[list[str], Any]:
    if isinstance(choices, str):
        raise Error("choices must be a list of strings, not one string")
    texts = list(choices)
    described = c_array(native.Text, [c_text(text, "a choice") for text in texts])
    return texts, native.Choices(texts=described, count=len(texts), exact=exact)
