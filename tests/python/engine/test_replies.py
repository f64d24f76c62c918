"""Python's `chat`, `generate_many` and `cancel`, and the settings that they share with `generate`."""

import itertools
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pydantic
import pytest
from tokenizers import Tokenizer

import llamas
from nibble import CancelledError, ContextError, Error, Model, _generation
from nibble._native import library
from reasoning_models import HI, PENALTY, REPLIES, replying

EMOJI = ["ð", "Ł", "ĺ", "Ģ"]  # the bytes of U+1F600


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    is_asleep: bool


FEED = {"type": "function", "function": {"name": "feed", "description": "Feeds a pet", "parameters": Pet}}
WAIT = {"type": "function", "function": {"name": "wait"}}


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Answers "very😀 good", and continues "4" for ever."""
    tokenizer, chain = llamas.small_tokenizer(), ["Ċ", "very", *EMOJI, "Ġgood"]
    llama = llamas.scripted_llama(tokenizer, dict(itertools.pairwise(chain)) | {"4": "4"})
    folder = llamas.save(tmp_path_factory.mktemp("scripted"), llama, tokenizer)
    with Model(folder, "cpu", threads=1, context=128) as model:
        yield model


def answer(model, *arguments, **settings):
    return "".join(model.generate(*arguments, **settings))


# ---- Replies ----


def test_a_reply_has_its_counts_and_offsets(scripted):
    reply = scripted.chat("hi")
    assert (str(reply), reply.finish, reply.error) == ("very😀 good", "end_of_turn", None)
    assert (reply.prompt_tokens, reply.generated_tokens) == (len(scripted.tokenize(HI)), 7)
    assert (reply.tokens, reply.offsets) == (scripted.tokenize(reply.text), [0, 4, 4, 4, 4, 5])
    stopped = scripted.chat("hi", stop=" go")
    assert (stopped.text, stopped.finish, stopped.offsets) == ("very😀", "stop", [0, 4, 4, 4, 4])
    assert scripted.chat("hi", 1).finish == "max_tokens"


def test_a_stream_adds_up_to_the_reply(tmp_path):
    with Model(replying(tmp_path, "think", REPLIES["think"]), "cpu") as model:
        reply = model.chat(HI, repeat_penalty=PENALTY)
        *pieces, last = model.chat(HI, repeat_penalty=PENALTY, stream=True)
        assert (reply.reasoning, reply.text, last.reply) == ("hm", "yes", reply)
        assert [piece.reply for piece in pieces] == [None] * (reply.generated_tokens - 1)
        assert "".join(piece.reasoning + piece.text for piece in pieces) == "hmyes"
        assert reply.message == {"role": "assistant", "content": "yes", "reasoning_content": "hm"}
        assert model.chat(HI, 3, repeat_penalty=PENALTY).still_reasoning
        off = model.chat(HI, 1, reasoning_budget=0)
        assert off.prompt_tokens == len(model.tokenize(HI, thinking=False)) > reply.prompt_tokens


def test_a_full_context_is_an_error_that_has_the_reply(scripted):
    assert scripted.context == 128
    unfinished = [*HI, {"role": "assistant", "content": "4"}]
    with pytest.raises(ContextError, match="cut the answer short") as raised:
        scripted.chat(unfinished, continue_last=True)
    reply = raised.value.reply
    assert (reply.finish, reply.text) == ("context", "4" * (129 - reply.prompt_tokens))
    with pytest.raises(ContextError, match="128"):
        scripted.chat("x" * 128)


def test_offsets_are_those_of_tokenizers(tiny, model):
    text = "very good 😀 naïve<|im_end|> no"
    expected = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(text)
    spans = model.tokenize(text, offsets=True)
    assert [(token, (start, end)) for token, start, end in spans] == list(
        zip(expected.ids, expected.offsets, strict=True)
    )
    assert model.tokenize("", offsets=True) == []
    assert model.detokenize(expected.ids, special=True) == text


# ---- Settings ----


def test_penalties_and_biases(scripted):
    (four,), (no,) = scripted.tokenize("4"), scripted.tokenize("no")
    logits = scripted.logits([four])[0]
    lead = logits[four] - logits[1]
    assert answer(scripted, "4", 9, raw=True, presence_penalty=lead * 0.4) == "4" * 9
    assert answer(scripted, "4", 9, raw=True, presence_penalty=lead * 1.1) == "4"
    assert answer(scripted, "4", 9, raw=True, frequency_penalty=lead * 0.4) == "444"
    assert answer(scripted, "4", 9, raw=True, logit_bias={four: -np.inf}) == ""
    assert answer(scripted, "4", 2, raw=True, logit_bias={str(no): 100}) == "nono"


def test_the_template_gets_its_variables(tmp_path):
    template = "{{ reasoning_effort }} {{ mood }} " + llamas.CHATML
    with Model(llamas.save(tmp_path, llamas.random_llama(), llamas.small_tokenizer(), template)) as model:
        settings = {"reasoning_effort": "high", "chat_template_kwargs": {"mood": "glad"}}
        ids = model.tokenize(HI, **settings)
        assert model.detokenize(ids).startswith("high glad user")
        assert answer(model, HI, 8, **settings) == answer(model, ids, 8) != answer(model, HI, 8)


@pytest.mark.parametrize(
    "schema",
    [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema()), pydantic.TypeAdapter(Pet)],
    ids=["class", "dict", "text", "adapter"],
)
def test_what_serves_as_a_schema(model, schema):
    Pet.model_validate_json(answer(model, "hi", json_schema=schema, temperature=1, seed=1))


def test_a_class_gets_no_keys_but_its_fields(model):
    class Collar(pydantic.BaseModel):
        is_red: bool

    class Dog(pydantic.BaseModel):
        collar: Collar

    wants_more = dict.fromkeys(model.tokenize(","), 100)
    text = answer(model, "hi", 200, json_schema=Dog, logit_bias=wants_more)
    assert json.loads(text) == Dog.model_validate_json(text).model_dump()


def test_a_constrained_answer_that_is_cut_short_is_an_error(model):
    pattern = r"\d{3}-\d{4}"
    assert re.fullmatch(pattern, answer(model, "hi", regex=pattern))
    pieces = []
    with pytest.raises(Error, match=r"cut short.*max_tokens"):
        pieces.extend(model.generate("hi", 4, regex=pattern))
    assert re.fullmatch(r"\d{3}-", "".join(pieces))
    with pytest.raises(Error, match="cut short") as raised:
        model.chat("hi", 3, json_schema=Pet)
    assert raised.value.reply.finish == "max_tokens"


# ---- Tools ----


@pytest.mark.parametrize("choice", ["feed", {"type": "function", "function": {"name": "feed"}}])
def test_a_call_goes_back_as_a_message(model, choice):
    settings = {"tools": [WAIT, FEED], "tool_choice": choice, "parallel_tool_calls": False}
    pieces = list(model.chat(HI, stream=True, **settings))
    reply = pieces[-1].reply
    (call,) = reply.tool_calls
    assert (reply.finish, call.name) == ("tool_calls", "feed")
    Pet(**call.arguments)
    parts = [part for piece in pieces for part in piece.tool_calls]
    assert (parts[0].id, "".join(part.arguments_json for part in parts)) == (call.id, call.arguments_json)

    result = {"role": "tool", "tool_call_id": call.id, "name": "feed", "content": "It purrs."}
    function = {"name": "feed", "arguments": call.arguments}
    by_hand = {"role": "assistant", "content": None, "tool_calls": [{"id": call.id, "function": function}]}
    stored = json.loads(json.dumps(reply.message))
    ids, *others = (
        model.tokenize([*HI, each, result], tools=[WAIT, FEED]) for each in (reply, stored, by_hand)
    )
    assert others == [ids, ids]
    assert re.search(f"(?s)Feeds a pet.*{call.arguments['kind']}.*It purrs", model.detokenize(ids))


def test_a_call_that_is_cut_short_is_left_out(model):
    settings = {"tools": [FEED], "tool_choice": "required", "parallel_tool_calls": False}
    pieces = list(model.chat(HI, stream=True, **settings))
    begun = next(index for index, piece in enumerate(pieces) if piece.tool_calls)
    reply = model.chat(HI, begun + 2, **settings)
    assert (reply.finish, reply.tool_calls) == ("max_tokens", [])


@pytest.mark.parametrize(
    ("messages", "settings", "cause"),
    [
        ([1, 2], {}, "each message"),
        ([], {}, "no messages"),
        ([{"role": "user", "content": None}], {}, "message 0 must be a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "not text"),
        ([{"role": "tool", "content": {"a": 1}}], {}, "json.dumps"),
        (HI, {"max_tokens": 0}, "max_tokens"),
        (HI, {"tools": FEED}, "tools must be a list"),
        (HI, {"tools": [print]}, "tool 0"),
        (HI, {"tools": [{"type": "web_search", "name": "web"}]}, "web_search"),
        (HI, {"tools": [FEED], "tool_choice": "fly"}, "fly"),
        (HI, {"json_schema": int}, "Pydantic"),
        (HI, {"json_schema": ""}, "json_schema"),
        (HI, {"json_schema": {"const": {1, 2}}}, "JSON"),
        (HI, {"regex": ""}, "empty"),
        (HI, {"logit_bias": {"very": 1}}, "not a token id"),
        (HI, {"logit_bias": {2**32: 1}}, "not a token id"),
        (HI, {"logit_bias": {331: 1}}, "331"),
        (HI, {"reasoning_budget": -2}, "reasoning_budget"),
        (HI, {"reasoning_budget": 0, "thinking": True}, "no room"),
    ],
)
def test_bad_arguments_are_named(model, messages, settings, cause):
    with pytest.raises(Error, match=cause):
        model.chat(messages, **settings)


def test_a_mistyped_setting_is_not_ignored(model):
    for call in (model.chat, model.generate_many, model.tokenize):
        with pytest.raises(TypeError, match="temprature"):
            call(HI, temprature=1)


# ---- Batches ----


def test_a_batch_gives_what_each_prompt_would_alone(model, monkeypatch):
    monkeypatch.setattr(_generation, "QUEUED_PROMPTS", 35)
    prompts = [f"prompt {'1' * index}" for index in range(40)] + [HI]
    settings = {"temperature": 1.5, "seed": 3, "stop": iter(["e"])}
    replies = model.generate_many(iter(prompts), 10, **settings)
    assert replies == [model.chat(prompt, 10, **settings | {"stop": "e"}) for prompt in prompts]
    assert len({reply.text for reply in model.generate_many(["hi"] * 3, 10, temperature=2)}) == 3
    assert model.generate_many([]) == []


def test_a_bad_prompt_fails_alone(scripted):
    with pytest.warns(RuntimeWarning, match="4 of 6 .* prompt 1 is: .*empty"):
        replies = scripted.generate_many(["very", "", None, "x" * 200, "4", [5]], raw=True)
    assert [reply.finish for reply in replies] == ["end_of_turn", *["error"] * 3, "context", "end_of_turn"]
    kinds = [None, Error, Error, ContextError, ContextError, None]
    assert [reply.error and type(reply.error) for reply in replies] == kinds
    assert replies[0].text == "😀 good"
    with pytest.raises(Error, match="temperature"):
        scripted.generate_many(["a", "b"], temperature=-1)
    with pytest.raises(Error, match="not one str"):
        scripted.generate_many("one prompt")


def test_a_batch_and_a_session_take_turns_at_one_cache(tiny, monkeypatch):
    events = []

    def noting(name):
        call = getattr(library, name)
        monkeypatch.setattr(library, name, lambda *given: (events.append(name[3:]), call(*given))[1])

    for kind in ("session", "batcher"):
        noting(f"nb_{kind}_create")
        noting(f"nb_{kind}_free")
    with Model(tiny, "cpu") as model:
        for call in (model.chat, model.generate_many, model.generate_many, model.chat):
            call([HI] if call == model.generate_many else HI, 1)
    assert events == [
        f"{kind}_{what}" for kind in ("session", "batcher", "session") for what in ("create", "free")
    ]


# ---- Cancelling ----

LONG = np.full(60_000, 5)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(LONG),
        lambda model: model.logits(LONG, select=[1]),
        lambda model: model.choose(LONG, ["yes", "no"]),
        lambda model: model.classify(["1" * 50_000], ["yes", "no"], min_mass=0),
        lambda model: model.generate_many([LONG, "hi"]),
    ],
    ids=["generate", "logits", "choose", "classify", "generate_many"],
)
def test_another_thread_cancels_a_call(endless, call):
    """Each would take minutes. It is cancelled until it ends, since this thread cannot see it start."""
    with (
        Model(endless, "cpu", threads=1, context=len(LONG) + 9, batch=16) as model,
        ThreadPoolExecutor() as pool,
    ):
        before = model.generate_many(["hi"], 5), answer(model, "hi", 5)
        ended = threading.Event()
        running = pool.submit(call, model)
        running.add_done_callback(lambda _: ended.set())
        while not ended.wait(0.02):
            model.cancel()
        assert isinstance(running.exception(), CancelledError)
        assert (model.generate_many(["hi"], 5), answer(model, "hi", 5)) == before


def test_cancelling_ends_unfinished_generations_and_no_later_one(scripted):
    first, second = scripted.generate("4", raw=True), scripted.chat("hi", stream=True)
    assert next(first) == "4"
    scripted.cancel()
    later = scripted.generate("4", 3, raw=True)
    for pieces in (first, second):
        with pytest.raises(CancelledError):
            next(pieces)
    assert list(later) == ["4"] * 3


def test_ctrl_c_ends_a_batch(endless, monkeypatch):
    take, sent = _generation.Gatherer.take, []

    def interrupting(gatherer, piece):
        if not sent:
            sent.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        return take(gatherer, piece)

    monkeypatch.setattr(_generation.Gatherer, "take", interrupting)
    with Model(endless, "cpu", threads=1, context=100_000) as model:
        with pytest.raises(KeyboardInterrupt):
            model.generate_many(["a", "b"], logit_bias={1: -np.inf})
        assert model.generate_many(["hi"], 5) == [model.chat("hi", 5)]
