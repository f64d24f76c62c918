"""Calls to tools in each family's format: what its template writes is read, and nothing else allowed."""

import json
import re

import jsonschema
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_template

from call_families import (
    END_OF_TURN,
    FAMILIES,
    MAX_TOKENS,
    NONE,
    QUESTION,
    REQUIRED,
    STOP,
    TOOL_CALLS,
    reply,
    tool,
    with_template,
    write_tokenizer,
)
from text_probe import Probe, Refused

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PLACE = {"type": "object", "properties": {"city": STRING, "zip": INTEGER}, "required": ["city"]}
TOOLS = [
    tool("get"),
    tool(
        "get_weather",
        {
            "days": {"type": "array", "items": INTEGER},
            "exact": {"type": "boolean"},
            "note": {"anyOf": [STRING, {"type": "null"}]},
            "place": PLACE,
            "scale": {"type": "number"},
            "text": STRING,
        },
        required=["text"],
    ),
    tool("pick", {"b": {"enum": ["1", "two words"]}, "A": {"type": ["string", "integer", "boolean"]}}),
]
WEATHER = {
    "days": [1, -20],
    "exact": True,
    "note": None,
    "place": {"city": 'naïve "🙂"', "zip": 7},
    "scale": 0.5,
    "text": "12\n\t<b>\\ {[,:</param",
}
CALLS = [("get_weather", WEATHER), ("get", {}), ("get_weather", {"note": "None at all", "text": "true"})]
FORMATS = [name for name in FAMILIES if name not in ("qwen2.5", "qwen3-coder", "granite4")]  # one of each
PUBLISHED = {"qwen2.5": "qwen2", "qwen3-coder": "qwen35", "gemma4": "gemma-4", "llama3": "llama-bpe"}


class Speaker:
    """A family's tokenizer, open in a probe."""

    def __init__(self, probe, name, source, path):
        self.probe, self.name, self.family, self.source = probe, name, FAMILIES[name], source
        self.enders = probe.open(path)["enders"]
        self.thinking = True if self.family.reasons else None
        self.start = None

    def reply(self, say=(), tools=TOOLS, **options):
        return reply(self.probe, say, tools, **{"thinking": self.thinking, **options})

    def render(self, messages, **variables):
        tools = [
            {"type": "function", "function": {**each, "parameters": json.loads(each["parameters"])}}
            for each in TOOLS
        ]
        names = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
        return compile_template(self.source).render(messages=messages, tools=tools, **names, **variables)

    def written(self, calls, **options):
        """The tokens of a turn with these calls, as Jinja and the published template write it."""
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        if self.family.written:
            text = (
                self.family.written % json.dumps(functions, ensure_ascii=False)
                + self.family.controls.split()[0]
            )
        else:
            ids = self.reply(**options).ids
            listed = [{"id": ids[index], "function": each} for index, each in enumerate(functions)]
            said = {"role": "assistant", "content": "", "tool_calls": listed}
            if self.family.reasons:
                said |= {"reasoning_content": "Hm.", "thinking": "Hm."}
            prompt = self.render(QUESTION, add_generation_prompt=True)
            text = self.render([*QUESTION, said]).removeprefix(prompt)
        tokens = self.probe.encode(text)
        return tokens[: next(place for place, token in enumerate(tokens) if token in self.enders) + 1]

    def walk(self, seed, **options):
        """A reply that starts as a call does, up to the tool's name, and goes on by chance."""
        if not self.start:
            tokens = self.written([("get", {})])
            self.start = tokens[
                : next(at for at in range(len(tokens)) if "get" in self.text(tokens[: at + 1]))
            ]
        closer = self.probe.encode('<|"|>' if self.name == "gemma4" else "\n</parameter>")
        return self.reply(self.start, walk=True, closer=closer, seed=seed, **options)

    def text(self, tokens):
        return self.probe.decode(tokens, special=True)

    def calls(self):
        return CALLS[:1] if self.family.single else CALLS

    def assert_cached(self, said):
        """The next turn's prompt starts with this one's and its reply. The last token is never run."""
        before = self.probe.chat(QUESTION, self.thinking, tools=TOOLS) + said.tokens[:-1]
        after = self.probe.chat(QUESTION + said.as_history(), self.thinking, tools=TOOLS)
        assert self.text(after[: len(before)]) == self.text(before)
        assert after[: len(before)] == before


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


@pytest.fixture
def speaker(probe, published, tmp_path):
    def open_family(name, markers="user-defined"):
        source = FAMILIES[name].source(published)
        if markers == "published":
            path = with_template(
                published / f"ggml-vocab-{PUBLISHED[name]}.gguf", source, tmp_path / "a.gguf"
            )
        else:
            path = write_tokenizer(tmp_path, FAMILIES[name], source, markers)
        return Speaker(probe, name, source, path)

    return open_family


VOCABULARIES = [
    *((name, "user-defined") for name in FAMILIES),
    *((name, markers) for name in FORMATS for markers in ("control", "text")),
    *(pytest.param(name, "published", marks=pytest.mark.unsanitized) for name in PUBLISHED),
]


@pytest.mark.parametrize(("name", "markers"), VOCABULARIES)
def test_what_the_template_writes_is_read_and_written_again(speaker, name, markers):
    model = speaker(name, markers)
    for choice in (0, REQUIRED):
        tokens = model.written(model.calls())
        said = model.reply(tokens, tool_choice=choice)
        assert (said.refused, said.finish, said.text) == (None, TOOL_CALLS, "")
        assert said.made() == model.calls()
        assert said.reasoning.strip() == ("Hm." if model.family.reasons else "")
        if (name, markers) != ("gemma4", "text"):  # there a run can start inside a word
            assert all(piece["forced"] in (-1, piece["token"]) for piece in said.pieces)
        assert sum(bool(piece["calls"]) for piece in said.pieces) > 20
        model.assert_cached(said)


@pytest.mark.unsanitized  # the fuzzer takes such walks
@pytest.mark.parametrize("markers", ["user-defined", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_masks_allow_is_a_valid_call(speaker, name, markers):
    model = speaker(name, markers)
    schemas = {
        each["name"]: {**json.loads(each["parameters"]), "additionalProperties": False} for each in TOOLS
    }
    names, ids = set(), []
    for seed in range(10):
        said = model.walk(seed, tool_choice=REQUIRED if seed % 2 else 0)
        assert said.refused is None and said.text == ""
        if said.finish == MAX_TOKENS:
            continue
        assert said.finish == TOOL_CALLS
        for called, arguments in said.made():
            jsonschema.validate(arguments, schemas[called])
            names.add(called)
        ids += [call["id"] for call in said.calls]
    assert len(names) > 1 and len(set(ids)) == len(ids)


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_masks_allow_is_rendered_as_it_was_written(speaker, name):
    model = speaker(name)
    tools = [
        TOOLS[0],
        TOOLS[2],
        tool(
            "get_place",
            {"place": PLACE, "scale": {"type": "number"}, "Also": {"type": "array", "items": STRING}},
        ),
    ]
    for seed in range(5):
        said = model.walk(seed, tools=tools, tool_choice=REQUIRED, max_tokens=5000)
        before = model.probe.chat(QUESTION, model.thinking, tools=tools) + said.tokens[:-1]
        after = model.probe.chat(QUESTION + said.as_history(), model.thinking, tools=tools)
        assert model.text(after).startswith(model.text(before))


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_tool_choice(speaker, name, markers):
    model = speaker(name, markers)
    one = model.written([("get", {})])
    banned = model.reply(one, tool_choice=NONE)
    assert banned.refused is not None and not banned.calls
    assert banned.text == ""
    assert model.reply(one, tool_name="get").made() == [("get", {})]
    assert model.reply(one, tool_name="get_weather").refused is not None
    assert model.reply(one, single_call=True).finish == TOOL_CALLS
    assert model.reply(one, ignore_eos=True).finish == TOOL_CALLS
    assert model.reply(one, TOOLS[1:], tool_choice=REQUIRED).refused is not None
    assert model.reply(one[-1:], tool_choice=REQUIRED).refused is not None
    if not model.family.single:
        assert len(model.reply(model.written(CALLS), single_call=True).calls) == 1


@pytest.mark.unsanitized
@pytest.mark.parametrize("markers", ["user-defined", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_is_cut_short_shows_a_start_of_its_calls(speaker, name, markers):
    model = speaker(name, markers)
    tokens = model.written(model.calls())
    whole = model.reply(tokens)
    for count in range(1, len(tokens), 13):
        said = model.reply(tokens, max_tokens=count, tool_choice=REQUIRED)
        assert (said.finish, said.text) == (MAX_TOKENS, "")
        for call, full in zip(said.calls, whole.calls, strict=False):
            assert call["name"] == full["name"] and full["arguments"].startswith(call["arguments"])


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_is_calls_or_an_answer_in_the_schema(speaker, name, markers):
    model = speaker(name, markers)
    schema = {"type": "object"}
    assert model.reply(model.written(model.calls()), json_schema=schema).made() == model.calls()
    answer = '{"name": "getter", "call": "<tool_ca"}'
    header = "<|channel|>final<|message|>" if name == "gpt-oss" else ""
    start = "</think>\n\n" if name == "qwen3.5" else header
    said = model.reply(start + answer + model.family.controls.split()[0], json_schema=schema)
    assert (said.text, said.calls, said.finish) == (answer, [], END_OF_TURN)
    assert model.reply(start + "Sure", json_schema=schema).refused is not None


GET = '{"name": "get", "arguments": {}}'
WITH_TEXT = {
    "qwen2.5": f"So.\n<tool_call>\n{GET}\n</tool_call><|im_end|>",
    "qwen3": f"<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{GET}\n</tool_call><|im_end|>",
    "qwen3-coder": "So.\n\n<tool_call>\n<function=get>\n</function>\n</tool_call><|im_end|>",
    "gemma4": "<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:get{}<tool_call|><|tool_response>",
    "ministral": "So.[TOOL_CALLS]get[ARGS]{}</s>",
    "generic": f"So.\n<tool_call>[{GET}]</tool_call><|im_end|>",
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
    "<|start|>assistant to=functions.get<|channel|>commentary json<|message|>{}<|call|>",
}


@pytest.mark.parametrize("markers", ["control", "user-defined", "text"])
@pytest.mark.parametrize("name", WITH_TEXT)
def test_text_before_a_call(speaker, name, markers):
    model = speaker(name, markers)
    said = model.reply(WITH_TEXT[name])
    assert (said.text, said.made(), said.finish) == ("So.", [("get", {})], TOOL_CALLS)
    model.assert_cached(said)
    for stop in ("tool", "get", ".\n", "{"):
        assert model.reply(WITH_TEXT[name], stop=stop).pieces[-1]["finish"] == TOOL_CALLS
        assert model.reply(WITH_TEXT[name], stop=stop).text == "So."
    stopped = model.reply(WITH_TEXT[name], stop="o.")
    assert (stopped.text, stopped.calls, stopped.finish, stopped.pieces[-1]["stop"]) == ("S", [], STOP, "o.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", '<|python_tag|>{"name": "get", "parameters": {}}<|eom_id|>'),
        ("llama3", '{"type": "function", "name": "get", "parameters": {}}<|eot_id|>'),
        ("qwen3-coder", "<function=get>\n</function>\n</tool_call><|im_end|>"),
        ("phi", f"[{GET}]<|/tool_call|><|end|>"),
        ("gpt-oss", "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}<|call|>"),
        ("gpt-oss", "<|channel|>commentary to=functions.get<|constrain|>json<|message|>{}<|call|>"),
        ("gpt-oss", " to=functions.get<|channel|>commentary <|constrain|>json<|message|>{}<|call|>"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|><|channel|>commentary to=functions.get<|message|>{}<|call|>",
        ),
    ],
)
def test_other_ways_to_start_a_call(speaker, name, text):
    said = speaker(name, "control").reply(text)
    assert (said.text, said.reasoning, said.made(), said.finish) == ("", "", [("get", {})], TOOL_CALLS)


@pytest.mark.parametrize("name", ["generic", "llama3", "qwen3-coder"])
@pytest.mark.parametrize(
    "text",
    ["a <tool_cal> b <", "\n\na\n\n\nb\n", '[{"name": "Ann"}]', 'See {"name": "get", "parameters": {}}'],
)
def test_text_that_only_looks_like_a_call(speaker, name, text):
    model = speaker(name, "text")
    said = model.reply(text + model.family.controls.split()[0])
    assert (said.text, said.calls, said.finish) == (text, [], END_OF_TURN)
    for piece in said.pieces[:-1]:
        assert text.encode()[piece["offset"] :].startswith(model.probe.decode([piece["token"]]).encode())


def test_free_text_needs_no_mask(speaker):
    said = speaker("qwen3").reply(
        "<think>\nHm <tool_call>\n</think>\n\nIt is so.\n\nYes</tool_call><|im_end|>"
    )
    assert (said.reasoning, said.text) == ("Hm <tool_call>\n", "It is so.\n\nYes")
    assert not any(piece["masked"] for piece in said.pieces)


def test_a_token_that_completes_a_marker_brings_nothing_wrong_with_it(speaker, probe):
    model = speaker("generic", "text")
    (closed,) = probe.encode(">.")
    assert model.reply([*probe.encode("a <tool_call"), closed]).refused == closed
    assert model.reply([*probe.encode("a <tool_cal"), closed]).text == "a <tool_cal>."


def test_no_call_follows_text_where_none_may_come(speaker):
    said = speaker("generic", "text").reply("So <b> <tool_call>", tool_choice=NONE)
    assert said.text == "So <b> " and said.refused is not None


def test_markers_are_no_text_of_an_argument(speaker, probe):
    model = speaker("qwen3")
    start = '<tool_call>\n{"name": "get_weather", "arguments": {"text": "'
    for marker in ("</tool_call>", "<think>", "<|im_end|>"):
        assert [model.reply(start + marker).refused] == probe.encode(marker)


@pytest.mark.unsanitized
def test_every_published_template_writes_a_call_as_it_is_held_to(probe, published, tmp_path):
    """But for two that cannot be rendered without variables of their own."""
    tools = [tool("get", {"on": {"const": True}})]
    paths = [
        path for path in published.glob("templates/*.jinja") if not re.search("r-plus|firefunc", path.name)
    ]
    assert len(paths) > 50
    for path in paths:
        family = FAMILIES["gpt-oss" if "gpt-oss" in path.name else "generic"]
        probe.open(write_tokenizer(tmp_path, family, path.read_text(), "text"))
        said = reply(
            probe, tools=tools, tool_choice=REQUIRED, single_call=True, walk=True, reasoning_budget=1
        )
        assert said.made() == [("get", {"on": True})], path.name
        written = probe.decode(said.tokens[:-1], special=True).split("<|start|>assistant")[-1]
        assert written in probe.chat_text(QUESTION + said.as_history(), tools=tools), path.name


def test_mistral_7b_has_a_space_after_its_marker(probe, published, tmp_path):
    source = FAMILIES["nemo"].source(published).replace("[TOOL_CALLS][", "[TOOL_CALLS] [")
    model = Speaker(probe, "nemo", source, write_tokenizer(tmp_path, FAMILIES["nemo"], source))
    assert model.reply(model.written(CALLS)).made() == CALLS


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        (["string"], "12", "12"),
        (["string"], "", ""),
        (["string"], "\n{\n", "\n{\n"),
        (["string", "integer"], "12", 12),
        (["string", "integer"], "12 High St", "12 High St"),
        (["string", "integer"], "012", "012"),
        (["string", "integer"], "a" * 600 + " b", "a" * 600 + " b"),
        (["string", "null"], "None", None),
        (["string", "null"], "null", None),
        (["string", "null"], "True", "True"),
        (["string", "array"], '["\\n", null]', ["\n", None]),
        (["boolean"], "False", False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_schema_gives_an_xml_value_its_type(speaker, types, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    said = speaker("qwen3-coder").reply(call, [tool("f", {"a": {"type": types}})])
    assert said.made() == [("f", {"a": value})]


def test_a_required_call_cannot_skip_its_recipient(speaker, probe):
    said = speaker("gpt-oss").reply("<|channel|>analysis<|message|>Hm<|channel|>", tool_choice=REQUIRED)
    assert [said.refused] == probe.encode("<|channel|>")


def test_ids_differ_between_turns(speaker):
    model = speaker("qwen2.5")
    first = model.reply(model.written(CALLS))
    second = model.reply(first.tokens, messages=QUESTION + first.as_history())
    assert len({call["id"] for call in first.calls + second.calls}) == 6


def test_a_sentencepiece_vocabulary(probe, published, tmp_path):
    probe.open(
        with_template(published / "ggml-vocab-phi-3.gguf", FAMILIES["generic"].template, tmp_path / "a.gguf")
    )
    for choice in (0, REQUIRED):
        said = reply(probe, f"<tool_call>[{GET}]</tool_call><|end|>", TOOLS, tool_choice=choice)
        assert (said.text, said.made(), said.finish) == ("", [("get", {})], TOOL_CALLS)


def test_only_a_strict_tool_is_refused_for_a_keyword(speaker):
    model = speaker("qwen2.5")
    unique = tool("tag", {"tags": {"type": "array", "items": STRING, "uniqueItems": True, "maxItems": 3}})
    start = '<tool_call>\n{"name": "tag", "arguments": {"tags": ["a", "b", "c"'
    assert model.reply(start + "]", [unique]).refused is None
    assert model.reply(start + ', "d', [unique]).refused is not None
    with pytest.raises(Refused, match=r"tool 'tag'.*uniqueItems"):
        model.reply(tools=[{**unique, "strict": True}])


@pytest.mark.unsanitized
def test_tools_share_one_budget_of_work(speaker):
    model = speaker("qwen2.5")
    fields = {
        "s": STRING,
        "n": {"type": "number"},
        "i": {"type": "integer", "minimum": 1},
        "o": {"type": "object"},
    }
    ordinary = [tool(f"f{i}", {f"{key}{i}": field for key, field in fields.items()}) for i in range(1000)]
    levels = {"0": {"required": ["x", "y"]}}
    for i in range(8):
        below = {"$ref": f"#/$defs/{i}"}
        levels[str(i + 1)] = {"oneOf": [below, {"not": below}, {"required": [f"k{i}"]}]}
    hard = [
        {"name": f"g{i}", "parameters": json.dumps({"$ref": "#/$defs/8", "$defs": levels})}
        for i in range(100)
    ]
    assert model.reply(tools=hard[:1] + ordinary, max_tokens=1).refused is None
    with pytest.raises(Refused, match="too much work to compile, with any that came before"):
        model.reply(tools=hard, max_tokens=1)


def test_arguments_have_only_the_properties_that_are_asked_for(speaker):
    model = speaker("qwen2.5")
    start = '<tool_call>\n{"name": "f", "arguments": {"other": 1}'
    for nothing in ("", "{}", '{"type": "object", "title": "F", "required": []}'):
        assert model.reply(start, [{"name": "f", "parameters": nothing}]).refused is not None
    assert model.reply(start, [tool("f", {"a": STRING}, [])]).refused is not None
    assert model.reply(start, [tool("f", {"a": STRING}, [], additionalProperties=True)]).refused is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [], "tool_choice": REQUIRED}, "there are no tools"),
        ({"tool_name": "put"}, "'put', which is not among the tools"),
        ({"tool_name": "get", "tool_choice": NONE}, "allows no call"),
        ({"tool_choice": 3}, "unknown value 3"),
        ({"tools": [tool('a"b')]}, "name"),
        ({"tools": [tool("a" * 129)]}, "name"),
    ],
)
def test_refusals(speaker, options, message):
    with pytest.raises(Refused, match=message):
        speaker("qwen2.5").reply(**options)
