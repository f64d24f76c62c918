"""Generating text, with scripted models whose next token is known."""

import ctypes
import gc
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import llamas
from nibble import ContextError, Error, Model
from nibble import _native as native
from nibble._prompts import c_prompt

EMOJI = ["ð", "Ł", "ĺ", "Ģ"]  # the bytes of U+1F600, as a byte-level vocabulary spells them
SCRIPT = {
    **dict(zip(["1", *EMOJI], [*EMOJI, "!"], strict=True)),
    "2": "EN",
    "EN": "D",
    "D": ".",
    "3": "?Ċ",
    "?Ċ": "x",
    "4": "4",
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory, device):
    tokenizer = llamas.small_tokenizer()
    folder = llamas.save(
        tmp_path_factory.mktemp("scripted"), llamas.scripted_llama(tokenizer, SCRIPT), tokenizer
    )
    with Model(folder, device, type="keep", context=64) as model:
        yield model


@pytest.fixture(scope="module")
def model(tiny, device):
    with Model(tiny, device, type="keep") as model:
        yield model


def test_a_prompt_of_text_or_ids_is_tokenized_as_generating_would(tiny):
    expected = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode("very good<|im_end|>").ids
    with Model(tiny, "cpu", type="keep") as model:
        for given in ("very good<|im_end|>", expected):
            count = ctypes.c_size_t()
            with native.result(native.Ids) as ids:
                native.library.nb_tokenize_prompt(model._tokenizer(), c_prompt(given, True, None), ids, count)
                assert ids[: count.value] == expected


def test_a_character_comes_whole_or_replaced(scripted):
    assert list(scripted.generate("1", raw=True)) == ["\U0001f600", "!"]
    assert list(scripted.generate("1", 2, raw=True)) == ["\ufffd"]


def test_stop_strings(scripted):
    assert list(scripted.generate("2", raw=True)) == ["EN", "D", "."]
    assert list(scripted.generate("2", raw=True, stop="END")) == []
    assert list(scripted.generate("3", raw=True, stop=["zz", "\n"])) == ["?"]
    assert list(scripted.generate("2", 1, raw=True, stop="END")) == ["EN"]
    assert list(scripted.generate("2", raw=True, stop="ENG")) == ["END", "."]


def test_the_context_is_filled_and_never_cut(scripted):
    for length, expected in ((63, ["4", "4"]), (64, ["4"])):
        pieces = []
        with pytest.raises(ContextError, match="cut the answer short"):
            pieces.extend(scripted.generate("4" * length, raw=True))
        assert pieces == expected
        assert list(scripted.generate("4" * length, len(expected), raw=True)) == expected
    with pytest.raises(ContextError, match=r"65 .* 64"):
        scripted.generate("4" * 65, raw=True)
    assert list(scripted.generate("4", 0, raw=True)) == []


def test_the_repeat_penalty_sees_the_prompt(scripted):
    assert list(scripted.generate("4", 3, raw=True, repeat_penalty=4)) == []


def test_sentencepiece_drops_its_space_only_in_a_chat(tmp_path):
    tokenizer = llamas.small_tokenizer(sentencepiece=True)
    llama = llamas.scripted_llama(tokenizer, {"<0x5D>": "▁very", "▁very": "▁good"})
    with Model(llamas.save(tmp_path, llama, tokenizer, "[{{ messages[0].content }}]"), type="keep") as model:
        assert "".join(model.generate("a")) == "very good"
        assert "".join(model.generate("[a]", raw=True)) == " very good"


def test_greedy_text_is_that_of_transformers(tiny, model):
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    ids = tokenizer.encode("<s>user\nhi<|im_end|>\n<s>assistant\n").ids
    answer = llamas.load(tiny).generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[
        0, len(ids) :
    ]
    for prompt in ("hi", [{"role": "user", "content": "hi"}], ids, np.array(ids)):
        assert "".join(model.generate(prompt, 20)) == tokenizer.decode(answer.tolist())


@pytest.mark.parametrize(("presence", "frequency", "repeat"), [(0.7, 0, 1), (0, 0.4, 1), (-0.5, 0.6, 1.3)])
def test_penalties_and_biases_follow_their_definitions(tiny, model, presence, frequency, repeat):
    reference, prompt, biases = llamas.load(tiny), [5, 6, 7], {1: -np.inf, 40: 2.5, 41: 2, 42: 1.5}
    answer = []
    for _ in range(25):
        logits = llamas.logits_of(reference, prompt + answer)[-1]
        logits[list(biases)] += list(biases.values())
        repeated = list(set(prompt + answer))
        logits[repeated] *= repeat ** -np.sign(logits[repeated])
        counts = np.bincount(np.array(answer, int), minlength=len(logits))
        answer.append(int(np.argmax(logits - counts * frequency - (counts > 0) * presence)))
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency, "repeat_penalty": repeat}
    text = "".join(model.generate(prompt, 25, logit_bias=biases, **penalties))
    assert text == model.detokenize(answer) != "".join(model.generate(prompt, 25, logit_bias=biases))


def test_bad_biases_and_bans_that_leave_no_token_are_refused(model):
    (letter,) = model.tokenize("a")
    for settings, cause in [
        ({"logit_bias": {331: 1}}, "outside the vocabulary of 331"),
        ({"logit_bias": {3: np.nan}}, "must be finite"),
        ({"presence_penalty": np.inf}, "presence_penalty must be"),
        ({"logit_bias": {letter: -np.inf, letter + 1: -np.inf}, "regex": "[ab]"}, "is banned"),
    ]:
        with pytest.raises(Error, match=cause):
            list(model.generate("hi", 3, **settings))


def sample(model, seed):
    return model.generate(f"prompt {seed % 2}", 24, temperature=1.5, seed=seed)


def test_generations_do_not_disturb_each_other(model):
    alone = [list(sample(model, seed)) for seed in range(6)]
    assert len(set(map(tuple, alone))) == 6
    first, second, abandoned = sample(model, 0), sample(model, 1), sample(model, 2)
    starts = [next(first), next(second), next(abandoned)]
    model.logits([1, 2, 3])
    model.choose("hi", ["very good", "very bad"])
    del abandoned
    assert [[starts[0], *first], [starts[1], *second]] == alone[:2]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda seed: list(sample(model, seed)), range(6))) == alone


def test_a_closed_model_refuses_and_a_dropped_one_lasts(tiny):
    orphan = sample(Model(tiny, "cpu"), 0)
    gc.collect()
    with Model(tiny, "cpu") as model:
        assert list(orphan) == list(sample(model, 0))
        pieces = sample(model, 0)
    for call in (lambda: list(pieces), lambda: model.logits([1]), lambda: model.tokenize("a")):
        with pytest.raises(Error, match="closed"):
            call()
    model.close()


@pytest.fixture
def ctrl_c():
    """Calls a function with what Ctrl-C does due in some seconds. Returns how long that took to arrive.
    Both are processor time, so that the call is as far along on a busy machine."""

    def interrupt(call, seconds):
        start = time.process_time()
        with pytest.raises(KeyboardInterrupt) as raised:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            call()
        assert "cancelled" in str(raised.value.__context__)  # by the library, not after it had finished
        return time.process_time() - start

    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield interrupt
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


def test_ctrl_c_cancels_a_long_prompt(endless, ctrl_c):
    ids = np.full(60000, 5)
    with Model(endless, "cpu", threads=1, type="keep", context=len(ids), batch=16) as model:
        before = list(model.generate("hi", 5))
        assert ctrl_c(lambda: model.generate(ids), 0.2) < 5
        assert list(model.generate("hi", 5)) == before


@pytest.mark.unsanitized
def test_ctrl_c_cancels_a_load(smollm, ctrl_c, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLE_CACHE", str(tmp_path))
    ctrl_c(lambda: Model(smollm, "cpu", threads=1, type="compact"), 0.2)
    assert not list(tmp_path.glob("*.gguf"))


def test_a_message_stays_text(model):
    end = model.tokenize(llamas.END)
    assert len(end) == 1
    assert model.tokenize([{"role": "user", "content": llamas.END}]).count(end[0]) == 1  # the template's own
    assert model.detokenize(model.tokenize(llamas.END, parse_special=False)) == llamas.END


def test_a_model_without_a_tokenizer_still_takes_ids(tmp_path):
    with Model(llamas.save(tmp_path, llamas.random_llama()), "cpu") as model:
        assert model.logits([1, 2]).shape == (2, 331)
        assert model.logits([]).shape == (0, 331)
        with pytest.raises(Error, match="tokenizer"):
            model.generate("hi")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([331]), "331"),
        (lambda model: model.logits([-1]), "-1"),
        (lambda model: model.logits([2**32]), "4294967296"),
        (lambda model: model.logits([1.0]), "integers"),
        (lambda model: model.logits([1], select=[331]), "331"),
        (lambda model: model.logits([1] * 1025), r"1025.*1024"),
        (lambda model: model.generate("", raw=True), "empty"),
        (lambda model: model.generate([{"role": "user", "content": "hi"}], raw=True), "not messages"),
        (lambda model: model.generate([331]), "331"),
        (lambda model: model.generate([{"role": "user"}]), "content"),
        (lambda model: model.generate(" "), "empty"),
        (lambda model: model.generate([{"role": "user", "content": "hi", "images": ["a.png"]}]), "'images'"),
        (
            lambda model: model.generate([{"role": "assistant", "content": "", "tool_calls": [{}]}]),
            "'tool_calls'",
        ),
        (lambda model: model.generate("\ud800"), "surrogate"),
        (lambda model: model.generate("hi", -1), "max_tokens"),
        (lambda model: model.generate("hi", temperature=-1), "temperature"),
        (lambda model: model.generate("hi", top_p=float("nan")), "top_p"),
        (lambda model: model.generate("hi", stop=""), "empty"),
        (pickle.dumps, "a Model cannot be pickled"),
    ],
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises(Error, match=message):
        call(model)


@pytest.mark.unsanitized
def test_smollm_knows_paris_in_4_bits(smollm, device):
    with Model(smollm, device, threads=2, type="compact") as model:
        assert "Paris" in "".join(model.generate("What is the capital of France?", 16))
