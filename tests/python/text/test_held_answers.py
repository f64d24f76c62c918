"""Where a schema or a pattern takes hold of a reply, and how reasoning is kept to its budget."""

import json
import re

import pytest

from call_families import (
    END_OF_TURN,
    FAMILIES,
    QUESTION,
    reply,
    with_template,
    write_tokenizer,
)
from text_probe import Probe, Refused

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
# What comes before the reasoning, and between it and the answer.
REASONERS = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3.5": ("", "\n</think>\n\n"),
    "ministral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


@pytest.fixture
def ender(probe, published, tmp_path):
    """Opens a family's tokenizer, and gives the token that ends a turn."""

    def open_family(name):
        probe.open(write_tokenizer(tmp_path, FAMILIES[name], FAMILIES[name].source(published)))
        return FAMILIES[name].controls.split()[0]

    return open_family


def thinking_of(name):
    return True if name == "gemma4" else None


@pytest.mark.parametrize("name", REASONERS)
def test_the_answer_is_held_after_the_reasoning(probe, ender, name):
    end, (opening, closing) = ender(name), REASONERS[name]

    def say(text, **options):
        return reply(probe, opening + text, thinking=thinking_of(name), json_schema=SCHEMA, **options)

    said = say(f'Not {{JSON{closing}{{"a": true}}{end}', ignore_eos=True)
    assert (said.reasoning.strip(), said.text, said.finish) == ("Not {JSON", '{"a": true}', END_OF_TURN)
    for early in ("Hm", f"Hm{closing}", f'Hm{closing}{{"a": true'):
        assert [say(early + end).refused] == probe.encode(end)
    assert say(f"Hm{closing}Sure").refused is not None


@pytest.mark.parametrize("thinking", [None, False])
@pytest.mark.parametrize("name", [*REASONERS, "generic"])
def test_whatever_the_masks_allow_matches(probe, ender, name, thinking):
    """The pattern allows the line breaks and the space that are dropped from the start of a free answer."""
    ender(name)
    pattern = r"[\n a]{3}é?"
    texts = set()
    for seed in range(12):
        said = reply(probe, thinking=thinking, regex=pattern, reasoning_budget=5, walk=True, seed=seed)
        assert said.finish == END_OF_TURN and re.fullmatch(pattern, said.text)
        assert thinking is None or not said.reasoning
        texts.add(said.text[0])
    assert "\n" in texts


def test_sentencepieces_first_space_is_no_part_of_the_answer(probe, published, tmp_path):
    probe.open(
        with_template(published / "ggml-vocab-llama-spm.gguf", FAMILIES["generic"].template, tmp_path / "a")
    )
    assert reply(probe, "yes</s>", regex="yes").text == "yes"
    assert reply(probe, " yes</s>", regex=" yes").text == " yes"
    assert reply(probe, "yes</s>", regex=" yes").refused is not None
    assert reply(probe, "yes</s>", regex=" yes", raw="Well?").text == " yes"
    for seed in range(6):
        assert re.fullmatch("[ a]{2}", reply(probe, regex="[ a]{2}", walk=True, seed=seed).text)


@pytest.mark.parametrize("name", REASONERS)
def test_the_budget_closes_the_reasoning(probe, ender, name):
    ender(name)
    opening, closing = REASONERS[name]
    start = probe.encode(opening) + probe.encode("a") * 20
    cut = reply(probe, start, thinking=thinking_of(name), reasoning_budget=8)
    header = len(probe.encode(opening)) - 1 if name in ("qwen3", "gemma4") else 0  # what follows the marker
    assert cut.reasoning == "a" * (8 - header) and cut.refused is not None
    rest = reply(
        probe, cut.tokens + probe.encode(closing + "So"), thinking=thinking_of(name), reasoning_budget=8
    )
    assert rest.text == "So" and rest.pieces[len(cut.tokens)]["forced"] >= 0
    assert not rest.pieces[-1]["masked"]


def test_a_raw_prompt_is_held_at_once_unless_it_opens_reasoning(probe, ender):
    end = ender("qwen3")
    assert reply(probe, "<think>", raw="Well?", json_schema=SCHEMA).refused is not None
    assert reply(probe, "\nyes" + end, raw="Well?", regex="\nyes").text == "\nyes"
    said = reply(probe, "Hm</think>\n\nyes" + end, raw="Well?<think>\n", regex="yes")
    assert (said.reasoning, said.text, said.finish) == ("Hm", "yes", END_OF_TURN)


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "generic"])
def test_a_continued_message(probe, ender, name):
    ender(name)

    def continuing(start, say=(), **options):
        messages = [*QUESTION, {"role": "assistant", "content": start}]
        return reply(probe, say, messages=messages, continue_last=True, **options).text

    assert json.loads('{"a":' + continuing('{"a":', json_schema=SCHEMA, walk=True)).keys() == {"a"}
    assert json.loads(continuing("Here it is:", json_schema=SCHEMA, walk=True)).keys() == {"a"}
    assert continuing("A list:", "\n\n- a") == "\n\n- a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "stop": "b"}, "leave out the stop strings"),
        ({"raw": "Well?", "reasoning_budget": 1}, "needs a prompt of messages"),
    ],
)
def test_refusals(probe, ender, options, message):
    ender("generic")
    with pytest.raises(Refused, match=message):
        reply(probe, **options)


def test_offsets_count_the_bytes_of_the_repaired_text(probe, ender):
    ender("generic")
    euro = probe.encode("€")
    said = reply(probe, probe.encode("a") + euro + euro[:1] + probe.encode("b"))
    assert said.text == "a€\ufffdb"
    assert [piece["offset"] for piece in said.pieces] == [0, 1, 1, 1, 4, 7]
