"""Choosing, against the definition worked out with transformers."""

import functools
import random

import pytest

import llamas
from likelihoods import CHAT, VERY, check, defined
from nibble import Error, Model, _native


@pytest.fixture(scope="module")
def model(tiny, device):
    with Model(tiny, device, type="keep") as model:
        yield model


@pytest.mark.parametrize(
    ("prompt", "choices"),
    [
        ("Answer:", [" yes", " no"]),
        ("Answer:", [" very good", " very bad"]),
        ("Answer:", ["only one"]),
        ("Answer:", [" very", " very good", " very good!", " very good?!", " no way"]),
        ("Answer:", [" very good", " very good day"]),
        ("It is ver", ["y", "y good", "b"]),
        ("a long prompt, " * 30 + "ver", ["y", "y good", "b"]),
        ("é" * 200 + "ye", ["s", "t"]),
    ],
)
def test_raw_prompts(tiny, model, prompt, choices):
    check(model, prompt, choices, defined(tiny, prompt, choices))


@functools.cache
def large_tree(folder):
    rng = random.Random(0)
    choices = {
        "".join(rng.choices("abc", k=rng.randint(1, 6))) + "d" * rng.choice([0, 0, 40]) for _ in range(150)
    }
    return sorted(choices), defined(folder, CHAT, sorted(choices))


@pytest.mark.parametrize("options", [{}, {"sequences": 1}, {"sequences": 3, "batch": 5}, {"context": 72}])
def test_more_branches_than_sequences_or_pages(tiny, device, options):
    with Model(tiny, device, type="keep") as model:
        model._session_options = _native.SessionOptions(**options)
        check(model, "hi", *large_tree(tiny), raw=False)


def test_a_choice_that_starts_another_in_any_order(model):
    values = dict(zip(VERY, model.choose("hi", VERY), strict=True))
    assert len(set(values.values())) == 3
    assert sum(values.values()) == pytest.approx(1)
    for order in (VERY[::-1], VERY[1:] + VERY[:1]):
        model.logits([0])  # a GPU repeats its bits only from the same state of the cache
        cold = model.choose("hi", order)
        model.logits([0])
        assert dict(zip(order, cold, strict=True)) == dict(zip(VERY, model.choose("hi", VERY), strict=True))


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("choices", [["yes", "no"], ["1", "2"]])
def test_a_space_may_end_the_prompt_or_start_the_choices(tmp_path, sentencepiece, choices):
    folder = llamas.save(tmp_path, llamas.random_llama(), llamas.small_tokenizer(sentencepiece))
    spaced = [f" {choice}" for choice in choices]
    expected = defined(folder, "Answer:", spaced)
    with Model(folder, "cpu", type="keep") as model:
        check(model, "Answer:", spaced, expected)
        check(model, "Answer: ", choices, expected)
        assert (
            model.choose("Answer: ", choices, raw=True) == model.choose("Answer:", spaced, raw=True)
        ).all()


def test_a_sentencepiece_answer_starts_with_its_space(tmp_path):
    tokenizer = llamas.small_tokenizer(sentencepiece=True)
    folder = llamas.save(tmp_path, llamas.random_llama(), tokenizer, "[{{ messages[0].content }}]")
    with Model(folder, "cpu", type="keep") as model:
        check(model, "hi", ["yes", "no"], defined(folder, "[hi]", [" yes", " no"]), raw=False)


def test_no_reasoning_is_added_for_a_model_that_would_not_reason(tmp_path):
    tokenizer = llamas.small_tokenizer(added=["<think>", "</think>"])
    folder = llamas.save(tmp_path, llamas.random_llama(), tokenizer)
    with Model(folder, "cpu", type="keep") as model:
        check(model, "hi", VERY, defined(folder, CHAT, VERY), raw=False)


def test_a_logprob_is_the_choices_own_whatever_stands_beside_it(model):
    (alone,) = model.score("It is ver", [" good"], raw=True, exact=True)
    for other in (" good day", "y"):  # one extends it, and one merges with the prompt
        beside, _ = model.score("It is ver", [" good", other], raw=True, exact=True)
        assert beside.tokens == alone.tokens
        assert beside.logprob == pytest.approx(alone.logprob, abs=0.01)


def test_a_byte_order_mark_has_no_effect(model):
    def logprobs(prompt, choices=VERY, **options):
        model.logits([0])  # a GPU repeats its bits only from the same state of the cache
        return [score.logprob for score in model.score(prompt, choices, exact=True, **options)]

    def chat(start):
        return [{"role": "system", "content": start + "be good"}, {"role": "user", "content": start + "hi"}]

    assert logprobs("\ufeffhi", raw=True) == logprobs("hi", raw=True)
    assert logprobs(chat("\ufeff")) == logprobs(chat(""))
    assert logprobs("hi", ["\ufeffyes", "no"]) == logprobs("hi", ["yes", "no"])


@pytest.mark.parametrize("prompt", ["", " \n", "\ufeff", [{"role": "user", "content": "\u3000"}]])
def test_a_chat_about_nothing_is_refused(model, prompt):
    with pytest.raises(Error, match="the prompt is empty"):
        model.choose(prompt, VERY)


def test_a_blank_question_is_refused_whatever_comes_before_it(model):
    def chat(*turns):
        return [{"role": role, "content": content} for role, content in turns]

    system, blank, question, answer = ("system", "Be brief"), ("user", " "), ("user", "q"), ("assistant", "a")
    for turns in ([system, blank], [blank, system], [question, answer, blank]):
        with pytest.raises(Error, match="the prompt is empty"):
            model.choose(chat(*turns), VERY)
    for turns in ([system], [blank, answer, question], [question, blank], [blank, answer, ("tool", "")]):
        assert model.choose(chat(*turns), VERY).sum() == pytest.approx(1)


def test_a_choice_stays_text(model):
    score, _ = model.score("hi", [llamas.END, "no"])
    assert score.tokens == model.tokenize(llamas.END, parse_special=False)


@pytest.mark.parametrize(
    ("prompt", "choices", "message"),
    [
        ("hi", [], "no choices"),
        ("hi", "yes", "list"),
        ("hi", ["yes", ""], "choice 2: it is empty"),
        ("hi", ["yes", "no", "yes"], "choices 1 and 3 are the same"),
        ("hi", ["a"] * 65537, r"65537 .* 65536"),
        ("", ["yes", "no"], "empty"),
        ("1" * 1025, ["yes", "no"], r"1025 .* 1024"),
        ("1" * 1024, ["ab", "ac"], r"1025 .* 1024"),
    ],
    ids=range(8),
)
def test_bad_choices_are_named(model, prompt, choices, message):
    with pytest.raises(Error, match=message):
        model.choose(prompt, choices, raw=True)


@pytest.mark.unsanitized
def test_smollm_follows_the_definition(smollm, device):
    long = " very good" + ", and then it got even better" * 14  # more rows of logits than are held at once
    prompt, choices = "The film was", [" very good", " very bad", " very", " dull", long]
    with Model(smollm, device, type="keep") as model:
        check(model, prompt, choices, defined(smollm, prompt, choices), tolerance=0.05)


@pytest.mark.unsanitized
def test_smollm_ranks_sensibly_in_4_bits(smollm, device):
    cases = [
        ("What is the capital of France?", ["The Hague", "Paris"], False),
        ("What is the capital of France?", ["London", "Paris", "Rome", "a banana"], False),
        ("The capital of Japan is", [" New York", " Tokyo", " Paris"], True),
        ("On a clear day the sky is", [" green", " blue", " made of cheese"], True),
    ]
    with Model(smollm, device, threads=2, type="compact") as model:
        for prompt, choices, raw in cases:
            assert model.choose(prompt, choices, raw=raw).argmax() == 1
            assert model.choose(prompt, choices, raw=raw, exact=True).argmax() == 1
