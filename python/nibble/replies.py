"""What a model writes: whole replies, and their pieces."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from ._native import Error

Finish = Literal["end_of_turn", "stop", "max_tokens", "context", "tool_calls", "error"]


@dataclass(frozen=True)
class ToolCall:
    id: str  # which the message with its result repeats, as "tool_call_id"
    name: str
    arguments_json: str  # as the model wrote them

    @property
    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(self.arguments_json)
        return arguments


@dataclass(frozen=True)
class Reply:
    """It serves as the assistant's message in a later prompt. `str` gives its text."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]  # but for one that was cut short
    finish: Finish
    prompt_tokens: int
    generated_tokens: int  # with those of the reasoning, the calls and the turn's end
    tokens: list[int] = field(repr=False)  # those of `text`
    offsets: list[int] = field(repr=False)  # for each of them, the index in `text` at which it starts
    still_reasoning: bool = False  # it ended before its answer
    error: Error | None = None  # why it is no whole answer

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The same in OpenAI's shape, which `json.dump` can store."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments_json},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class CallPiece:
    """A call's first piece has its id and its name. Its `arguments_json` are those of its pieces, joined."""

    index: int  # of the call in its reply
    id: str
    name: str
    arguments_json: str


@dataclass(frozen=True)
class Piece:
    """What one token adds to a reply. That may be nothing yet, as for part of a character."""

    text: str
    reasoning: str
    tool_calls: list[CallPiece]
    token: int
    reply: Reply | None = None  # in the last piece
