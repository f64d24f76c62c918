"""How a reply is generated: the keywords that `generate`, `chat` and `generate_many` share."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_char_p
from typing import Any, TypedDict

from . import _native as native
from ._messages import Schema, Tool, ToolChoice, c_json, c_schema, c_tools, set_tool_choice
from ._native import Error, Handle, c_array, c_string, c_text, library
from ._prompts import c_prompt


class TemplateSettings(TypedDict, total=False):
    """What goes into the chat template beside the messages."""

    thinking: bool | None
    reasoning_effort: str | None  # "minimal", "low", "medium" or "high"
    chat_template_kwargs: Mapping[str, Any] | None
    continue_last: bool  # the reply goes on from the last message, which is an assistant's
    tools: Sequence[Tool] | None


class Settings(TemplateSettings, total=False):
    """One that is None or left out is the one that the model publishes, or else the command's."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None  # by token id
    seed: int | None  # random if None
    stop: str | Iterable[str] | None
    reasoning_budget: int | None  # in tokens; 0 turns thinking off
    json_schema: Schema | None
    regex: str | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool | None


NUMBERS = ("temperature", "top_k", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")


def check_names(call: str, settings: Mapping[str, Any], known: Any = Settings) -> None:
    for name in settings:
        if name not in known.__optional_keys__:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")


def check_limit(max_tokens: int | None) -> int | None:
    if isinstance(max_tokens, int) and max_tokens < 1:
        raise Error("max_tokens must be 1 or more, or None")
    return max_tokens


def c_templated_prompt(given: Any, raw: bool, settings: Mapping[str, Any]) -> Any:
    thinking = settings.get("thinking")
    if settings.get("reasoning_budget") == 0:
        if thinking:
            raise Error("reasoning_budget=0 leaves no room for thinking=True")
        thinking = False
    prompt = c_prompt(given, raw, thinking)
    prompt.continue_last = bool(settings.get("continue_last"))
    if (effort := settings.get("reasoning_effort")) is not None:
        prompt.reasoning_effort = c_string(effort, "reasoning_effort")
    if (variables := settings.get("chat_template_kwargs")) is not None:
        prompt.template_arguments = c_json(variables, "chat_template_kwargs")
    if (tools := settings.get("tools")) is not None:
        prompt.update(tools=c_tools(tools), tool_count=len(tools))
    return prompt


def _c_biases(biases: Any) -> Any:
    if not isinstance(biases, Mapping):
        raise Error(f"logit_bias must be a dict of token ids and numbers, not {type(biases).__name__}")
    described = []
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # as JSON has it
        if not hasattr(token, "__index__") or not 0 <= token < 2**31:
            raise Error(f"logit_bias has the key {key!r}, which is not a token id")
        described.append(native.LogitBias(token=token, bias=native.real(bias, "logit_bias")))
    return c_array(native.LogitBias, described)


def _set_constraints(options: Any, settings: Settings) -> None:
    if (schema := settings.get("json_schema")) is not None:
        options.json_schema = c_schema(schema, "json_schema")
    if (regex := settings.get("regex")) == "":
        raise Error("regex is empty")
    if regex is not None:
        options.regex = c_text(regex, "regex")
    if (choice := settings.get("tool_choice")) is not None:
        set_tool_choice(options, choice)
    options.single_call = settings.get("parallel_tool_calls") not in (None, True)


def choose_seed(settings: Settings) -> int:
    seed = settings.get("seed")
    return secrets.randbits(64) if seed is None else seed


def c_options(model: Handle, max_tokens: int | None, settings: Settings) -> Any:
    stop = settings.get("stop")
    given = [stop] if isinstance(stop, str) else () if stop is None else stop
    stops = [c_string(each, "a stop string") for each in given]
    options = native.GenerateOptions(
        max_tokens=max_tokens or 0,
        top_k=40,
        top_p=0.95,
        min_p=0.05,
        seed=choose_seed(settings),
        stop=c_array(c_char_p, stops),
        stop_count=len(stops),
    )
    library.nb_model_get_sampling(model, options)
    options.update(**{name: value for name in NUMBERS if (value := settings.get(name)) is not None})
    if (top_p := settings.get("top_p")) is not None:
        options.top_p = library.nb_given_top_p(native.real(top_p, "top_p"))
    if (budget := settings.get("reasoning_budget")) not in (None, -1):
        options.update(reasoning_budget=budget)
    if (biases := settings.get("logit_bias")) is not None:
        options.update(logit_biases=_c_biases(biases), logit_bias_count=len(biases))
    _set_constraints(options, settings)
    return options
