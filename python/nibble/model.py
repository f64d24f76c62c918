"""Language models: logits, text, chat, choices, and scores for many rows."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import POINTER, c_char, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _generation as generation
from . import _native as native
from ._arrays import host_output
from ._interrupts import Interrupts
from ._messages import Messages, Schema
from ._native import Error, Handle, Resource, c_array, c_path, c_text, library, result
from ._prompts import Prompt, as_chat, c_choices, c_ids, c_prompt
from ._sessions import Kind, Lease, Sessions
from ._settings import (
    Settings,
    TemplateSettings,
    c_options,
    c_templated_prompt,
    check_limit,
    check_names,
    choose_seed,
)
from ._spans import Span, tokenize_spans
from ._tables import OnMass, OnNote, Row, score_rows, split_prompt
from .hub import download
from .planning import Plan, c_model_options, from_c_plan
from .replies import Piece, Reply

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Score:
    text: str
    tokens: list[int]
    probability: float
    logprob: float | None  # with `exact`
    mass: float | None = None  # with `exact`: its likelihood, less that of the nearest choices that extend it


class Model(Resource):
    """A GGUF file, a checkpoint folder or a hub name. Threads may share it.

    A checkpoint runs as stored with the `type` "keep", and is quantized once and cached with "q8_0" or
    "compact". "auto" chooses by the model's size, and the attribute `type` says which it took. With 0,
    `threads` is the usable cores, `context` the model's own up to 8192 tokens, and `batch` 512 tokens a step
    (2048 on a GPU). `pooling="last"` lets a model embed whose files give no pooling. `lora` is a PEFT
    folder or a GGUF adapter, by path or hub name, to merge into the weights. `snapshot_memory` is the GB that
    a model with recurrent layers or sliding windows may use for going back, and 0 is the default.
    The other settings are the command's flags of those names. The attribute `plan` says what went where.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "auto",
        threads: int = 0,
        type: str = "auto",
        *,
        context: int = 0,
        batch: int = 0,
        pooling: str | None = None,
        lora: str | os.PathLike[str] | None = None,
        snapshot_memory: float = 0,
        cache_type: str = "f16",
        gpu_memory: float | None = None,
        host_memory: float | None = None,
        gpu_layers: int | None = None,
        n_cpu_moe: int = 0,
    ) -> None:
        interrupts = Interrupts()
        options = c_model_options(  # first, so that a slip in a setting does not cost a long download
            device,
            threads,
            type,
            context=context,
            batch=batch,
            pooling=pooling,
            lora=lora,
            snapshot_memory=snapshot_memory,
            cache_type=cache_type,
            gpu_memory=gpu_memory,
            host_memory=host_memory,
            gpu_layers=gpu_layers,
            n_cpu_moe=n_cpu_moe,
        )
        options.progress = interrupts.progress
        self._session_options = native.SessionOptions()  # the plan fills them in
        self._sessions = Sessions()
        located = c_path(download(path))
        with interrupts:
            handle = Handle.create(library.nb_model_open, library.nb_model_close, located, options)
        self._handle = handle
        info = library.nb_model_get_info(handle).contents
        self._table_sequences: int = info.table_sequences
        self.plan: Plan = from_c_plan(library.nb_model_get_plan(handle).contents)
        self.context: int = self.plan.context
        self.vocabulary_size: int = info.vocabulary
        self.type: str | None = info.type.decode() if info.type else None
        self.device_description: str = library.nb_device_description(
            library.nb_model_get_device(handle)
        ).decode()

    def close(self) -> None:
        super().close()
        self._sessions.forget()

    def cancel(self) -> None:
        """Any thread may call this. Each call under way, and each unfinished generation, raises
        `CancelledError` within a step. Later calls are not affected."""
        self._sessions.cancel()

    def _lend(self, sequences: int = 0, is_batcher: bool = False) -> AbstractContextManager[Lease]:
        return self._sessions.lend(self._open_handle(), self._session_options, Kind(sequences, is_batcher))

    @contextmanager
    def _session(self, sequences: int = 0) -> Iterator[Handle]:
        with self._lend(sequences) as lease:
            yield lease.handle

    def _tokenizer(self) -> Handle:
        model, tokenizer = self._open_handle(), c_void_p()
        library.nb_model_get_tokenizer(model, tokenizer)
        return Handle(tokenizer, lambda _: None, model)

    def logits(self, ids: ArrayLike, select: ArrayLike | None = None) -> NDArray[np.float32]:
        """[len(ids), vocabulary], or the columns in `select`. Earlier calls have no effect on it."""
        tokens = c_ids(ids, "ids")
        columns = None if select is None else c_ids(select, "select")
        logits = host_output(
            (len(tokens), self.vocabulary_size if columns is None else len(columns)), np.float32
        )
        batch = native.Batch(
            inputs=ctypes.pointer(native.Input(tokens=tokens, count=len(tokens), outputs=len(tokens))),
            input_count=1,
            select=columns,
            select_count=len(columns or ()),
            logits=logits.ctypes.data,
            logits_capacity=logits.size,
        )
        with self._session() as session:
            if logits.size:
                library.nb_session_truncate(session, 0, 0)
                library.nb_session_run(session, batch)
        return logits

    @overload
    def tokenize(
        self,
        text: str | Messages,
        *,
        add_special: bool = False,
        parse_special: bool = True,
        offsets: Literal[False] = False,
        **settings: Unpack[TemplateSettings],
    ) -> list[int]: ...

    @overload
    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = True, offsets: Literal[True]
    ) -> list[Span]: ...

    def tokenize(
        self,
        text: str | Messages,
        *,
        add_special: bool = False,
        parse_special: bool = True,
        thinking: bool | None = None,
        offsets: bool = False,
        **settings: Any,
    ) -> list[int] | list[Span]:
        """The ids of a text, or those of messages in the chat template.

        For a text, `add_special` starts with BOS if the model wants it, `parse_special` reads "<|im_end|>"
        and the like as control tokens, and `offsets` gives each id as a `Span`. For messages, `thinking`,
        `tools` and the template's other settings are those of `chat`.
        """
        check_names("tokenize", settings, TemplateSettings)
        settings["thinking"] = thinking
        count, flags = c_size_t(), bool(add_special) | bool(parse_special) << 1
        with result(native.Ids) as ids:
            if isinstance(text, list | tuple) and not offsets:
                prompt = c_templated_prompt(as_chat(text), False, settings)
                library.nb_tokenize_prompt(self._tokenizer(), prompt, ids, count)
            elif given := [
                name for name, value in settings.items() if value or (name, value) == ("thinking", False)
            ]:
                raise Error(f"{given[0]} is set through the chat template, so it needs messages")
            elif offsets:
                return tokenize_spans(self._tokenizer(), text, flags)
            else:
                library.nb_tokenize(self._tokenizer(), c_text(text, "text"), flags, ids, count)
            return list(ids[: count.value])

    def detokenize(self, ids: ArrayLike, *, special: bool = False) -> str:
        """The text of `ids`. Control tokens are left out, or with `special` given by their names."""
        tokens, length = c_ids(ids, "ids"), c_size_t()
        decode = library.nb_detokenize_special if special else library.nb_detokenize
        with result(POINTER(c_char)) as text:
            decode(self._tokenizer(), tokens, len(tokens), text, length)
            return ctypes.string_at(text, length.value).decode(errors="replace")

    def _start(
        self, prompt: Prompt, raw: bool, max_tokens: int | None, settings: Settings
    ) -> Generator[Piece, None, None]:
        options = c_options(self._open_handle(), max_tokens, settings)
        return generation.start(
            self._lend(), c_templated_prompt(prompt, raw, settings), options, self._open_handle
        )

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        raw: bool = False,
        thinking: bool | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        json_schema: Schema | None = None,
        regex: str | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_last: bool = False,
    ) -> Iterator[str]:
        """The answer, piece by piece. The prompt is read before this returns.

        `prompt` is a user's message (with `raw`, text to continue), a list of messages, or ids. `thinking`
        turns a model's reasoning on or off. Its pieces go to `on_reasoning`, and a reply that ends among them
        gives a RuntimeWarning. A sampling setting that is None is the one that the model publishes, or else
        the command's. The answer is held to `json_schema` (a dict, JSON text or a Pydantic class) or to
        `regex`. If such an answer is cut short, `Error` follows its last piece. If the context cuts any
        answer short, `ContextError` does.
        """
        settings = Settings(
            thinking=thinking, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
            repeat_penalty=repeat_penalty, seed=seed, stop=stop, json_schema=json_schema, regex=regex,
            presence_penalty=presence_penalty, frequency_penalty=frequency_penalty, logit_bias=logit_bias,
            reasoning_effort=reasoning_effort, reasoning_budget=reasoning_budget,
            chat_template_kwargs=chat_template_kwargs, continue_last=continue_last,
        )  # fmt: skip
        pieces = self._start(prompt, raw, max_tokens, settings)
        if max_tokens == 0:
            pieces.close()
        return generation.texts_of(pieces, on_reasoning)

    @overload
    def chat(
        self,
        messages: str | Messages,
        max_tokens: int | None = None,
        *,
        stream: Literal[False] = False,
        **settings: Unpack[Settings],
    ) -> Reply: ...

    @overload
    def chat(
        self,
        messages: str | Messages,
        max_tokens: int | None = None,
        *,
        stream: Literal[True],
        **settings: Unpack[Settings],
    ) -> Iterator[Piece]: ...

    def chat(
        self,
        messages: str | Messages,
        max_tokens: int | None = None,
        *,
        stream: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply | Iterator[Piece]:
        """The assistant's next `Reply`, or with `stream` its pieces, the last of which has the reply.

        Messages, `tools`, `tool_choice` and `parallel_tool_calls` are as in OpenAI's API, and a `Reply`
        serves as a message. The other settings and the errors are those of `generate`. The error of an answer
        that was cut short has it as `reply`.
        """
        check_names("chat", settings)
        pieces = self._start(as_chat(messages), False, check_limit(max_tokens), settings)
        return pieces if stream else generation.reply_of(pieces)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = None,
        *,
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> list[Reply]:
        """A `Reply` for each prompt, in the order given. They are generated together, which is faster.

        A prompt is as for `generate`, and the settings are those of `chat`. Where that would raise, the reply
        has an `error`, and there is one RuntimeWarning. Only if no prompt gets a token is the first raised.
        """
        check_names("generate_many", settings)
        if isinstance(prompts, str | bytes | Mapping):
            raise Error(f"prompts must be a list of prompts, not one {type(prompts).__name__}")
        options = c_options(self._open_handle(), check_limit(max_tokens), settings)

        def describe(prompt: Prompt) -> tuple[Any, Any]:
            options.seed = choose_seed(settings)
            return c_templated_prompt(prompt, raw, settings), options

        return generation.run_batch(self._lend(is_batcher=True), list(prompts), describe, self._open_handle)

    def choose(
        self,
        prompt: Prompt,
        choices: Iterable[str],
        *,
        raw: bool = False,
        exact: bool = False,
        thinking: bool | None = None,
    ) -> NDArray[np.float64]:
        """Each choice's probability, in the order given: its share of the choices' whole likelihoods."""
        scores = self.score(prompt, choices, raw=raw, exact=exact, thinking=thinking)
        return np.array([each.probability for each in scores])

    def score(
        self,
        prompt: Prompt,
        choices: Iterable[str],
        *,
        raw: bool = False,
        exact: bool = False,
        thinking: bool | None = None,
    ) -> list[Score]:
        """As `choose`, with each choice's tokens and, with `exact`, its log-likelihood and mass."""
        texts, described = c_choices(choices, exact)
        with self._session() as session, result(POINTER(native.Score)) as scores:
            library.nb_choose(session, c_prompt(prompt, raw, thinking), described, scores)
            return [
                Score(
                    text,
                    each.tokens[: each.token_count],
                    each.probability,
                    each.logprob if exact else None,
                    each.mass if exact else None,
                )
                for text, each in zip(texts, scores[: len(texts)], strict=True)
            ]

    def _score_rows(
        self,
        call: Callable[..., None],
        rows: Iterable[Row],
        width: int,
        truncate: bool,
        on_note: OnNote,
        *arguments: Any,
        columns: Sequence[str] = ("text",),
        on_mass: OnMass = None,
    ) -> NDArray[np.float32]:
        with self._session(self._table_sequences) as session:
            return score_rows(
                partial(call, session, *arguments), rows, columns, width, truncate, on_note, on_mass
            )

    def classify(
        self,
        texts: Iterable[Row],
        labels: Iterable[str],
        prompt: str = "{text}",
        *,
        system: str | None = None,
        raw: bool = False,
        exact: bool = False,
        truncate: bool = False,
        on_note: OnNote = None,
        min_mass: float = 0.001,
        on_mass: OnMass = None,
    ) -> NDArray[np.float32]:
        """[len(texts), len(labels)]: each label's probability after the prompt with the row's cells in. It is
        that of `choose`, summed over the label's spellings: either case of its first letter, a space or none.

        A row is a dict with each {column} of the prompt or, if there is only one, a string. One that is
        empty, too long or not UTF-8 raises `Error`; `truncate` shortens long ones instead, with a
        RuntimeWarning. If `on_note` is given it hears of both, and a row that failed is NaN.

        If the labels have less than `min_mass` of the model's probability on the first 32 rows, `Error` says
        what the model would answer instead. `on_mass` is given that share for each row, in order, and implies
        `exact`.
        """
        if not 0 <= native.real(min_mass, "min_mass") <= 1:
            raise Error(f"min_mass must be from 0 to 1, not {min_mass}")
        parts, columns = split_prompt(prompt)
        task = native.Task(
            parts=c_array(native.Text, [c_text(part, "the prompt") for part in parts]),
            raw=raw,
            min_mass=min_mass or -1,  # to the library, 0 is the default
        )
        if system is not None:
            task.system = c_text(system, "system")
        names, choices = c_choices(labels, exact or on_mass is not None)
        return self._score_rows(
            library.nb_classify,
            texts,
            len(names),
            truncate,
            on_note,
            task,
            choices,
            columns=columns,
            on_mass=on_mass,
        )

    def rerank(
        self,
        query: str,
        passages: Iterable[Row],
        *,
        instruction: str | None = None,
        truncate: bool = False,
        on_note: OnNote = None,
    ) -> NDArray[np.float32]:
        """For each passage, in the order given, the probability that it suits the query. `instruction` says
        what suits; the default is web search. `truncate` and `on_note` are those of `classify`."""
        asked = c_text(query, "the query"), c_text(instruction or "", "the instruction")
        return self._score_rows(library.nb_rerank, passages, 1, truncate, on_note, *asked)[:, 0]

    def embed(
        self, texts: Iterable[Row], *, truncate: bool = False, on_note: OnNote = None
    ) -> NDArray[np.float32]:
        """[len(texts), width]: vectors, of length 1 unless the model's files say not to scale them. The model
        needs a pooling, from its files or from `Model`. `truncate` and `on_note` are those of
        `classify`."""
        width = library.nb_model_get_info(self._open_handle()).contents.width
        return self._score_rows(library.nb_embed, texts, width, truncate, on_note)
