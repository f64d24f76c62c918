"""Language models: logits, text, choices, and scores for many rows."""

from __future__ import annotations

import ctypes
import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_char, c_char_p, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native as native
from ._arrays import host_output
from ._interrupts import Interrupts
from ._native import ContextError, Error, Handle, Resource, c_path, c_string, library, result
from ._prompts import (
    Messages,
    Prompt,
    c_array,
    c_choices,
    c_ids,
    c_messages,
    c_prompt,
    c_text,
    c_thinking,
    from_c_text,
)
from ._tables import OnMass, OnNote, Row, score_rows, split_prompt
from .hub import download
from .planning import Plan, c_model_options, from_c_plan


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
        self._idle: dict[int, list[tuple[Handle, Interrupts]]] = {}  # by their sequences
        located = c_path(download(path))
        with interrupts:
            handle = Handle.create(library.nb_model_open, library.nb_model_close, located, options)
        self._handle = handle
        info = library.nb_model_get_info(handle).contents
        self._table_sequences: int = info.table_sequences
        self.plan: Plan = from_c_plan(library.nb_model_get_plan(handle).contents)
        self.vocabulary_size: int = info.vocabulary
        self.type: str | None = info.type.decode() if info.type else None
        self.device_description: str = library.nb_device_description(
            library.nb_model_get_device(handle)
        ).decode()

    def close(self) -> None:
        super().close()
        self._idle = {}

    def _create_session(self, options: Any) -> Handle:
        create = partial(
            Handle.create, library.nb_session_create, library.nb_session_free, self._open_handle(), options
        )
        try:
            return create()
        except Error as error:
            if error._status != native.ERROR_MEMORY:
                raise
        for idle in list(self._idle.values()):  # the plan has room for one session, of either size
            idle.clear()
        return create()

    @contextmanager
    def _session(self, sequences: int = 0) -> Iterator[Handle]:
        """Each call under way has a session to itself. The last one used is first to be used again, since it
        is the likeliest to hold the start of the next prompt."""
        self._open_handle()
        idle = self._idle.setdefault(sequences, [])
        session = None
        with suppress(IndexError):  # another thread may take the last one at any moment
            session, interrupts = idle.pop()
        if session is None:
            interrupts, options = Interrupts(), native.SessionOptions.from_buffer_copy(self._session_options)
            options.progress, options.sequences = interrupts.progress, options.sequences or sequences
            session = self._create_session(options)
        try:
            with interrupts:
                yield session
        finally:
            if interrupts.is_listening:
                idle.append((session, interrupts))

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

    def tokenize(
        self,
        text: str | Messages,
        *,
        add_special: bool = False,
        parse_special: bool = True,
        thinking: bool | None = None,
    ) -> list[int]:
        """The ids of a text, or those of messages in the chat template.

        For a text, `add_special` starts with BOS if the model wants it, and `parse_special` reads
        "<|im_end|>" and the like as control tokens. For messages, `thinking` is that of `generate`.
        """
        count = c_size_t()
        with result(native.Ids) as ids:
            if isinstance(text, list | tuple):
                prompt = native.Prompt(
                    messages=c_messages(text), message_count=len(text), thinking=c_thinking(thinking)
                )
                library.nb_tokenize_prompt(self._tokenizer(), prompt, ids, count)
            elif thinking is not None:
                raise Error("thinking is set through the chat template, so it needs messages")
            else:
                flags = bool(add_special) | bool(parse_special) << 1
                library.nb_tokenize(self._tokenizer(), c_text(text, "text"), flags, ids, count)  # type: ignore[arg-type]
            return list(ids[: count.value])

    def detokenize(self, ids: ArrayLike) -> str:
        """The text of `ids`, without control tokens."""
        tokens, length = c_ids(ids, "ids"), c_size_t()
        with result(POINTER(c_char)) as text:
            library.nb_detokenize(self._tokenizer(), tokens, len(tokens), text, length)
            return ctypes.string_at(text, length.value).decode(errors="replace")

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
    ) -> Iterator[str]:
        """The answer, piece by piece. The prompt is read before this returns.

        `prompt` is a user's message (with `raw`, text to continue), a list of {"role", "content"}, or ids.
        `thinking` turns a model's reasoning on or off. Its pieces go to `on_reasoning`, and a reply that ends
        among them gives a RuntimeWarning. A sampling setting that is None is the one that the model
        publishes, or else the command's. If the context cuts the answer short, `ContextError` follows its
        last piece.
        """
        given = [stop] if isinstance(stop, str) else () if stop is None else stop
        stops = [c_string(each, "a stop string") for each in given]
        options = native.GenerateOptions(
            max_tokens=max_tokens or 0,
            top_k=40,
            top_p=0.95,
            min_p=0.05,
            seed=secrets.randbits(64) if seed is None else seed,
            stop=c_array(c_char_p, stops),
            stop_count=len(stops),
        )
        library.nb_model_get_sampling(self._open_handle(), options)
        asked = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": None if top_p is None else library.nb_given_top_p(top_p),
            "min_p": min_p,
            "repeat_penalty": repeat_penalty,
        }
        options.update(**{name: value for name, value in asked.items() if value is not None})
        pieces = self._pieces(
            c_prompt(prompt, raw, thinking), options, on_reasoning, finished=max_tokens == 0
        )
        next(pieces)
        return pieces

    def _pieces(
        self, prompt: Any, options: Any, on_reasoning: Callable[[str], object] | None, finished: bool
    ) -> Iterator[str]:
        with self._session() as session:
            generation = Handle.create(
                library.nb_generation_create, library.nb_generation_free, session, prompt, options
            )
            try:
                yield ""  # `generate` runs this far, so that a bad prompt fails at once
                piece = POINTER(native.Piece)()
                while not finished:
                    self._open_handle()
                    library.nb_generation_next(generation, piece)
                    text, finished = piece.contents.text, piece.contents.finish != 0
                    if on_reasoning and piece.contents.reasoning.length:
                        on_reasoning(from_c_text(piece.contents.reasoning))
                    if text.length:
                        yield from_c_text(text)
                    if piece.contents.finish == native.FINISH_CONTEXT:
                        raise ContextError(
                            "the context is full, which cut the answer short; "
                            "open the model with a larger context, or give max_tokens"
                        )
                    if finished and piece.contents.still_reasoning:
                        warnings.warn("the reply ended while still reasoning", RuntimeWarning, stacklevel=2)
            finally:
                generation.free()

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
