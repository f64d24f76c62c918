"""Texts, messages and choices, as the library takes them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native as native
from ._arrays import integers, require_axes
from ._native import Error, c_string

Messages = Sequence[Mapping[str, str]]
Prompt = str | Messages | Sequence[int] | NDArray[np.integer[Any]]


def c_array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def c_text(text: str, name: str) -> Any:
    encoded = native.utf8(text, name)
    return native.Text(data=ctypes.create_string_buffer(encoded), length=len(encoded))


def c_ids(ids: ArrayLike, name: str) -> Any:
    array = integers(ids, name)
    require_axes(array, name, "a list of token ids", 1)
    narrow = array.astype(np.int32)
    if (narrow != array).any():
        raise Error(f"{name} holds {array[narrow != array][0]}, which is not a token id")
    return (ctypes.c_int32 * len(narrow)).from_buffer_copy(narrow.data)


def c_messages(messages: Messages) -> Any:
    if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
        raise Error('each message must be a dict with "role" and "content"')
    for index, message in enumerate(messages):
        for key, value in message.items():
            if key not in ("role", "content") and value:
                raise Error(
                    f'message {index} has {key!r}, which would not reach the model; put it in "content"'
                )
    described = [
        native.Message(role=c_string(each["role"], "a role"), content=c_text(each["content"], "a message"))
        for each in messages
    ]
    return c_array(native.Message, described)


def from_c_text(text: Any) -> str:
    return ctypes.string_at(text.data, text.length).decode()


def c_thinking(thinking: bool | None) -> int:
    if thinking not in (None, True, False):
        raise Error(f"thinking must be True, False or None, not {thinking!r}")
    return (None, True, False).index(thinking)


def c_prompt(prompt: Any, raw: bool, thinking: bool | None) -> Any:
    mode = c_thinking(thinking)
    if isinstance(prompt, str):
        if raw:
            return native.Prompt(text=c_text(prompt, "the prompt"), thinking=mode)
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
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
