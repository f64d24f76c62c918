"""Messages, tools and schemas in OpenAI's shapes, as the library takes them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native as native
from ._native import Error, c_array, c_string, c_text
from .replies import Reply

Message = Mapping[str, Any] | Reply
Messages = Sequence[Message]
Schema = Mapping[str, Any] | str | bool | type
Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
KEYS = ("role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS)
TOOL_CHOICES = ("auto", "none", "required")  # in the order of nb_tool_choice


def c_json(value: Any, name: str) -> Any:
    """A string is JSON already."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"{name} cannot be written as JSON: {error}") from None
    return c_text(text, name)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic drops the keys that a class does not name, so the model should not invent any. Each class is
    at the root or in "$defs"."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def c_schema(schema: Any, name: str) -> Any:
    if hasattr(schema, "model_json_schema"):  # a Pydantic class
        schema = _closed(schema.model_json_schema())
    elif callable(getattr(schema, "json_schema", None)):  # its TypeAdapter
        schema = _closed(schema.json_schema())
    if not isinstance(schema, Mapping | str | bool) or schema == "":
        raise Error(f"{name} must be a dict, JSON text or a Pydantic class, not {schema!r:.60}")
    return c_json(dict(schema) if isinstance(schema, Mapping) else schema, name)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping | Reply) or hasattr(value, "model_dump")


def _listed(values: Any, name: str) -> Sequence[Any]:
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise Error(f"{name} must be a list, not {type(values).__name__}")
    return values


def _function_of(described: Any, name: str) -> Mapping[str, Any]:
    """A tool, a call or a tool choice has its fields in "function", or beside "type"."""
    function = described.get("function", described) if isinstance(described, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise Error(f'{name} must be a dict such as {{"type": "function", "function": {{"name": ...}}}}')
    if described.get("type", "function") != "function":
        raise Error(f'{name} has the type {described["type"]!r}; only "function" is supported')
    return function


def _content(content: Any, name: str) -> Any:
    if not isinstance(content, list | tuple):
        if not isinstance(content, str | None):
            raise Error(
                f"the content of {name} must be a string, not {type(content).__name__}; try json.dumps"
            )
        return content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise Error(f"{name} has a part that is not text, which would not reach the model")
    return "\n".join(part["text"] for part in content)


def _c_call(call: Any, name: str) -> Any:
    function = _function_of(call, name)
    return native.ToolCall(
        id=c_text(call.get("id") or "", f"the id of {name}"),
        name=c_text(function["name"], f"the name of {name}"),
        arguments=c_json(function.get("arguments") or {}, f"the arguments of {name}"),
    )


def _c_message(given: Any, name: str) -> Any:
    message = given.message if isinstance(given, Reply) else given
    if hasattr(message, "model_dump"):  # as OpenAI's client gives it
        message = message.model_dump()
    is_whole = isinstance(message, Mapping) and "role" in message
    if not is_whole or ("content" not in message and not message.get("tool_calls")):
        raise Error('each message must be a dict with "role" and "content"')
    for key, value in message.items():
        repeats_the_call = key == "name" and message["role"] == "tool"
        if key not in KEYS and value and not repeats_the_call:
            raise Error(f'{name} has {key!r}, which would not reach the model; put it in "content"')
    content = _content(message.get("content"), name)
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    calls = _listed(message.get("tool_calls") or (), f"'tool_calls' of {name}")
    return native.Message(
        role=c_string(message["role"], "a role"),
        content=c_text(
            "" if content is None and message["role"] == "assistant" else content, f"the content of {name}"
        ),
        reasoning=c_text(reasoning, f"the reasoning of {name}"),
        tool_calls=c_array(
            native.ToolCall, [_c_call(each, f"each of 'tool_calls' in {name}") for each in calls]
        ),
        tool_call_count=len(calls),
        tool_call_id=c_text(message.get("tool_call_id") or "", f"'tool_call_id' of {name}"),
    )


def c_messages(messages: Messages) -> Any:
    described = [_c_message(each, f"message {index}") for index, each in enumerate(messages)]
    return c_array(native.Message, described)


def _c_tool(tool: Any, name: str) -> Any:
    function = _function_of(tool, name)
    described = native.Tool(
        name=c_text(function["name"], f"the name of {name}"),
        description=c_text(function.get("description") or "", f"the description of {name}"),
        strict=bool(function.get("strict")),
    )
    parameters = function.get("parameters", function.get("input_schema"))  # the second is Anthropic's
    if parameters is not None:
        described.parameters = c_schema(parameters, f"the parameters of {name}")
    return described


def c_tools(tools: Sequence[Tool]) -> Any:
    described = [_c_tool(each, f"tool {index}") for index, each in enumerate(_listed(tools, "tools"))]
    return c_array(native.Tool, described)


def set_tool_choice(options: Any, choice: ToolChoice) -> None:
    """Any string but OpenAI's three is a tool's name."""
    if choice in TOOL_CHOICES:
        options.tool_choice = TOOL_CHOICES.index(choice)
    else:
        name = choice if isinstance(choice, str) else _function_of(choice, "tool_choice")["name"]
        options.tool_choice = TOOL_CHOICES.index("required")
        options.tool_name = c_string(name, "tool_choice")
