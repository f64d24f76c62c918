"""Tools, calls, results and settings in a prompt. Published templates are compared with transformers."""

import json
import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from text_probe import Probe, Refused, conversation
from vocabularies import write_gguf

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Phi-4-mini's and SmolLM3's do, these read tools in a place of their own, and no calls.
PHI = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}<|assistant|>"
)
SMOLLM3 = '{{ xml_tools | map(attribute="function.name") | join }} <tool_call>{"name": } </think>' + CHATML

QWEN3, QWEN35, LLAMA = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "meta-llama-Llama-3.1-8B-Instruct"
HARMONY, GEMMA4, GEMMA2 = "openai-gpt-oss-120b", "google-gemma-4-31B-it", "google-gemma-2-2b-it"
NEMO, MINISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"
SMALL, GRANITE3 = "Mistral-Small-3.2-24B-Instruct-2506", "ibm-granite-granite-3.3-2B-Instruct"
# These show text beside calls, and several calls in a message.
COMPLETE = [QWEN3, QWEN35, MINISTRAL, "Qwen-Qwen2.5-7B-Instruct", "Qwen-QwQ-32B", "Qwen3-Coder"]
COMPLETE += ["ibm-granite-granite-4.0", "ibm-granite-granite-4.1"]
SINGLE = [LLAMA, HARMONY, "meta-llama-Llama-3.2-3B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"]
NATIVE = [*COMPLETE, *SINGLE, GEMMA4, NEMO, SMALL, "google-gemma-4-31B-it-interleaved"]
NATIVE += ["unsloth-mistral-Devstral-Small-2507"]
HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"

PLACE = {"type": "object", "description": "Where", "properties": {"lat": {"type": "number", "minimum": -9e1}}}
PROPERTIES = {
    "city": {"type": "string", "description": 'Its "name", as in Zürich', "enum": ["Oslo", "Zürich"]},
    "days": {"type": "integer", "description": "How many", "default": 1, "maximum": 2**64},
    "tags": {"type": "array", "description": "Any", "items": {"type": "string", "maxLength": 2**63}},
    "place": PLACE,
}
WEATHER = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"name": "weather", "description": "The weather.\nAll of it. ", "parameters": json.dumps(WEATHER)},
    {"name": "now", "description": "The time", "parameters": '{"type": "object", "properties": {}}'},
]
ARGUMENTS = {"days": 2, "city": 'Zü"rich\n', "tags": ["a", None, True], "place": {"lat": -0.5}}
FIRST = {"id": "abc123XYZ", "name": "weather", "arguments": json.dumps(ARGUMENTS)}
SECOND = {"id": "000000002", "name": "now", "arguments": "{}"}
QUESTION = conversation(("user", "Question"))


def calling(*calls, content="", **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def result(call, content):
    return {"role": "tool", "content": content, "tool_call_id": call["id"]}


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


@pytest.fixture
def use(probe, published, tmp_path):
    """Opens a tokenizer of bytes with a template, whose tags are user-defined tokens. Gives the template."""

    def use(name, **settings):
        source = name if "{" in name else (published / "templates" / f"{name}.jinja").read_text()
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens([AddedToken(tag, normalized=True) for tag in [*tags_of(source), "<table>"]])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        settings = {**TOKENS, "chat_template": source, **settings}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        probe.open(tmp_path)
        return source

    return use


def tags_of(source):
    return sorted({*re.findall(r'<[|/\w"]{3,}>|\[/?[A-Z_]{4,}\]', source), "<tool_call>", "</think>"})


def by_transformers(source, messages, tools=None, **settings):
    """Gives transformers what its documentation asks for."""
    names = {call["id"]: call["name"] for message in messages for call in message.get("tool_calls", [])}
    chat = []
    for message in map(dict, messages):
        if "tool_calls" in message:
            message["tool_calls"] = [as_documented(call) for call in message["tool_calls"]]
        if "tool_call_id" in message:
            message["name"] = names[message["tool_call_id"]]
        if "reasoning" in message and "block['thinking']" in source:
            blocks = {"thinking": message["reasoning"], "text": message["content"]}
            message["content"] = [{"type": kind, kind: text} for kind, text in blocks.items()]
        elif "reasoning" in message:
            message["thinking"] = message["reasoning_content"] = message["reasoning"]
        chat.append(message)
    tools = tools and [
        {"type": "function", "function": tool | {"parameters": json.loads(tool["parameters"])}}
        for tool in tools
    ]
    settings = {"add_generation_prompt": True, **TOKENS, **settings}
    return render_jinja_template([chat], tools=tools, chat_template=source, **settings)[0][0]


def as_documented(call):
    function = {"name": call["name"], "arguments": json.loads(call["arguments"])}
    return {"id": call["id"], "type": "function", "function": function}


@pytest.mark.parametrize("name", [*NATIVE, HERMES])
def test_the_model_sees_what_a_reference_or_a_choice_holds(probe, use, name):
    use(name)
    inner = {"type": "object", "properties": {"street": {"type": ["string", "null"]}}}
    for schema in (
        {"type": "object", "properties": {"home": {"$ref": "#/$defs/Home"}}, "$defs": {"Home": inner}},
        {"type": "object", "properties": {"home": {"anyOf": [inner, {"type": "null"}]}}},
        {"$ref": "#/$defs/Home", "$defs": {"Home": inner}},
        {"anyOf": [inner]},
        inner,
    ):
        tool = {"name": "visit", "description": "Goes there", "parameters": json.dumps(schema)}
        text = probe.chat_text(QUESTION, tools=[tool])
        assert "street" in text and "Goes there" in text


@pytest.mark.parametrize("name", [*NATIVE, HERMES])
def test_a_loop_of_calls_renders_as_in_transformers(probe, use, name):
    source = use(name)
    loop = [
        *QUESTION,
        calling(FIRST, reasoning="Why"),
        result(FIRST, '{"sky": "grey"}\n'),
        calling(SECOND),
        result(SECOND, ""),
        {"role": "assistant", "content": "Answer", "reasoning": "So"},
        {"role": "user", "content": "Thanks"},
    ]
    system = conversation(("system", "Be brief."))
    chats = [loop[:1], loop[:3], loop[:5], loop, system + loop]
    if name not in SINGLE:
        both = calling(FIRST, SECOND, content="Let me see." if name in COMPLETE else "")
        chats.append([*QUESTION, both, result(FIRST, "1"), result(SECOND, "2")])
    for chat in chats:
        assert probe.chat_text(chat, tools=TOOLS) == by_transformers(source, chat, TOOLS)


@pytest.mark.unsanitized
def test_no_published_template_loses_a_part(probe, use, published):
    """The chat is what coding agents send, and the schema has what templates stumble over."""
    odd = {"description": {"type": "string"}, "level": {"enum": [1, 2], "default": 1}, "any": {}, "yes": True}
    tools = [{"name": "first_tool", "parameters": json.dumps({"type": "object", "properties": odd})}]
    tools.append({"name": "other_tool"})
    calls = [{"id": f"call_{i}", "name": "first_tool", "arguments": f'{{"any": "part{i}"}}'} for i in (5, 7)]
    chat = [
        *conversation(("developer", "part0"), ("developer", "part1"), ("user", "part2"), ("user", "part3")),
        calling(*calls, content="part4", reasoning="Why"),
        result(calls[0], "part6"),
        result(calls[1], "part8"),
        *conversation(("user", "part9"), ("system", "partA"), ("assistant", "partB"), ("user", "partC")),
    ]
    refused = []
    for path in sorted((published / "templates").glob("*.jinja")):
        use(path.stem)
        try:
            text = probe.chat_text(chat, tools=tools)
        except Refused:
            refused.append(path.stem)
            continue
        assert set(re.findall(r"part([0-9A-C])", text)) == set("0123456789ABC"), path.stem
        assert text.index("part3") < text.index("part4") < text.index("part5") < text.index("part6"), (
            path.stem
        )
        assert "other_tool" in text and "level" in text, path.stem
    # These two need variables of their own.
    assert refused == ["CohereForAI-c4ai-command-r-plus-tool_use", "fireworks-ai-llama-3-firefunction-v2"]


def test_gemma_4_shows_a_parameter_with_the_name_of_a_keyword(probe, use):
    source = use(GEMMA4)
    schema = json.dumps(
        {"type": "object", "properties": {"NAME": {"type": "string"}, "z": {"type": "object"}}}
    )
    expected = by_transformers(source, QUESTION, [TOOLS[0] | {"parameters": schema}])
    tools = [TOOLS[0] | {"parameters": schema.replace("NAME", "description")}]
    assert probe.chat_text(QUESTION, tools=tools) == expected.replace("NAME", "description")


@pytest.mark.parametrize("name", SINGLE[:2])
def test_a_template_of_one_call_a_message_gets_each_with_its_result(probe, use, name):
    source = use(name)
    given = [*QUESTION, calling(FIRST, SECOND), result(SECOND, "2"), result(FIRST, "1")]
    apart = [*QUESTION, calling(FIRST), result(FIRST, "1"), calling(SECOND), result(SECOND, "2")]
    assert probe.chat_text(given, tools=TOOLS) == by_transformers(source, apart, TOOLS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (NEMO, '[/INST]Wait.[TOOL_CALLS][{"name": "now"'),
        (SMALL, "[/INST]Wait.[TOOL_CALLS]now"),
        (GEMMA4, "thought\nWhy\n<channel|>Wait.<|tool_call>call:now{}"),
        (LLAMA, "assistant<|end_header_id|>\n\nWait.<|eot_id|><|start_header_id|>assistant"),
        (
            HARMONY,
            "Why<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to",
        ),
    ],
)
def test_text_beside_calls_stands_where_the_model_writes_it(probe, use, name, expected):
    use(name)
    earlier = [
        *QUESTION,
        calling(FIRST, FIRST),
        result(FIRST, "0"),
        result(FIRST, "1"),
        *conversation(("user", "And?")),
    ]
    chat = [
        *earlier,
        calling(SECOND, content="Wait.", reasoning="Why\n" if name == GEMMA4 else "Why"),
        result(SECOND, "2"),
    ]
    text = probe.chat_text(chat, tools=TOOLS)
    assert expected in text and text.count("Wait.") == 1 and text.index("And?") < text.index("Wait.")


LIST = '[{"name": "now", "arguments": {"a": "é"}}, {"name": "now", "arguments": {}}]'
RESULTS = "Result of now: 1\nResult of now: 2\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (GRANITE3, f"So<|tool_call|>{LIST}<|end_of_text|>\n<|start_of_role|>tool<|end_of_role|>1<|end"),
        (PHI, f"<|assistant|>So<|tool_call|>{LIST}<|/tool_call|><|end|><|tool|>1<|end|><|tool|>2<|end|>"),
        (
            SMOLLM3,
            '<think>\nWhy\n</think>\nSo\n<tool_call>\n{"name": "now", "arguments": {"a": "é"}}\n</tool',
        ),
        (CHATML, f"assistant\nSo\n<tool_call>{LIST}</tool_call><|im_end|>\n<|im_start|>user\n{RESULTS}"),
        (GEMMA2, f"model\nSo\n<tool_call>{LIST}</tool_call><end_of_turn>\n<start_of_turn>user\n{RESULTS}"),
    ],
    ids=["granite", "phi", "smollm3", "generic", "gemma"],
)
def test_calls_are_written_out_for_a_template_that_reads_none(probe, use, name, expected):
    use(name)
    calls = [{"name": "now", "arguments": '{"a":"\\u00e9"}'}, {"name": "now"}]
    chat = [
        *QUESTION,
        calling(*calls, content="So", reasoning="Why"),
        *conversation(("tool", "1"), ("tool", "2")),
    ]
    text = probe.chat_text(chat, tools=TOOLS)
    assert expected in text and "weather" in text


def test_a_written_call_is_not_taken_for_reasoning(probe, use):
    use("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B")
    call = {"name": "now", "arguments": {"a": "</think>"}}
    text = probe.chat_text([*QUESTION, calling(call | {"arguments": json.dumps(call["arguments"])})])
    assert json.loads(re.search("<tool_call>(.*)</tool_call>", text)[1]) == [call]


def test_phi_gets_tools_in_its_system_message(probe, use):
    use(PHI)
    described = json.dumps([TOOLS[1] | {"parameters": json.loads(TOOLS[1]["parameters"])}])
    chat = conversation(("system", "Be brief."), ("user", "Question"))
    expected = by_transformers(PHI, [chat[0] | {"tools": described}, chat[1]])
    assert probe.chat_text(chat, tools=TOOLS[1:]) == expected


def test_the_template_named_tool_use_is_for_chats_with_tools(probe, use, published, tmp_path):
    source = (published / "templates" / f"{QWEN3}.jinja").read_text()
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": source}]
    use(CHATML, chat_template=named)
    for step in range(2):
        probe.open_through_gguf(tmp_path)
        assert probe.chat_text(QUESTION, tools=TOOLS) == by_transformers(source, QUESTION, TOOLS)
        assert probe.chat_text(QUESTION, False) == by_transformers(CHATML, QUESTION)
        assert b"tokenizer.chat_template.tool_use" in (tmp_path / "cached.gguf").read_bytes()
        if step == 0:
            use(CHATML)
            (tmp_path / "additional_chat_templates").mkdir()
            (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(source)


def test_mistral_gets_the_same_short_id_each_time(probe, use):
    use(SMALL)
    calls = [SECOND | {"id": name} for name in ("call_1", "call_2", "toolu_01é", "")]
    chat = [*QUESTION, calling(*calls), *(result(call, "x") for call in calls)]
    text = probe.chat_text(chat, tools=TOOLS)
    ids = re.findall(r"\[CALL_ID\]([a-zA-Z0-9]{9})\[", text)
    assert len(set(ids)) == 4 and re.findall(r"\[TOOL_RESULTS\](\w+)", text) == ids
    assert probe.chat_text([*chat, calling(FIRST), result(FIRST, "y")], tools=TOOLS).startswith(text)


@pytest.mark.parametrize("name", [QWEN3, QWEN35, GEMMA4, NEMO, HARMONY, GEMMA2])
def test_arguments_keep_their_order_and_their_numbers(probe, use, name):
    use(name)
    numbers = ["1.50", "1e3", "-0", "1E+400", "123456789012345678901234567890"]
    arguments = ", ".join(f'"{key}": {number}' for key, number in zip("edcba", numbers, strict=True))
    text = probe.chat_text([*QUESTION, calling(SECOND | {"arguments": f"{{{arguments}}}"})])
    found = re.findall("|".join(map(re.escape, numbers)) + r"(?!\d)", text[text.index("Question") :])
    assert found == (numbers[::-1] if name == GEMMA4 else numbers)  # it sorts the keys


@pytest.mark.parametrize("name", [*NATIVE, GRANITE3, GEMMA2, PHI, SMOLLM3], ids=lambda name: name[:32])
def test_what_a_caller_gives_stays_text(probe, use, name):
    def special_tokens(text):
        schema = {"type": "object", "required": [text], "properties": {text: {"type": text, "enum": [text]}}}
        tools = [{"name": text, "description": text, "parameters": json.dumps(schema | {text: text})}]
        call = {"id": text, "name": text, "arguments": json.dumps({text: text, "list": [{text: text}]})}
        chat = [*QUESTION, calling(call, reasoning=text), result(call, text)]
        variables = json.dumps({"date_string": text, "model_identity": text, "controls": {text: text}})
        ids = probe.chat(chat, tools=tools, template_arguments=variables)
        assert text[:9] in probe.decode(ids)
        return [token for token in ids if token > 255]

    tags = " ".join(tags_of(use(name)))
    assert special_tokens(tags) == special_tokens("plain") != []


def test_added_tokens_that_are_no_markers_are_read_anywhere(probe, use):
    use(QWEN3)
    table, marker = probe.encode("<table></think>")
    chat = [*conversation(("user", "</think>")), calling(SECOND), result(SECOND, "<table></think>")]
    ids = probe.chat(chat)
    assert (ids.count(table), ids.count(marker)) == (1, 1)


def test_sentencepiece_does_not_merge_its_way_to_a_marker(probe, tmp_path):
    tokens = ["<unk>", *"<>think", "<t", "<th", "<thi", "<thin", "<think", "<think>"]
    keys = {"token_type": [2] + [1] * 12 + [4], "scores": [0.0] * 14, "add_space_prefix": False}
    settings = {"tokenizer.chat_template": "{{ messages[0].content }}"}
    probe.open(write_gguf(tmp_path / "t.gguf", "llama", tokens, settings=settings, **keys))
    assert probe.chat(conversation(("user", "<think>"))) == [13]
    assert probe.chat(conversation(("tool", "<think>"))) == [12, 2]


@pytest.mark.parametrize("name", [QWEN3, QWEN35, LLAMA, HARMONY, GEMMA4, GEMMA2, MINISTRAL, GRANITE3])
def test_the_last_message_is_continued_as_in_transformers(probe, use, name):
    source = use(name)
    for content in "It is", " It is \n", "", "CONTINUE_FROM_HERE x":
        for reasoning in {}, {"reasoning": "Why"}:
            chat = [*QUESTION, {"role": "assistant", "content": content, **reasoning}]
            reply = probe.prompt(chat, as_text=True, continue_last=True)
            text = reply["text"]
            assert text == by_transformers(
                source, chat, add_generation_prompt=False, continue_final_message=True
            )
            assert text[len(text) - reply["continued"] :].strip() == content.strip()


def test_effort_and_arguments_reach_the_template(probe, use):
    source = use(HARMONY)
    variables = {"model_identity": "You are Bob.", "builtin_tools": ["python"]}
    for effort, level in ("high", "high"), ("minimal", "low"):
        text = probe.chat_text(QUESTION, reasoning_effort=effort, template_arguments=json.dumps(variables))
        assert text == by_transformers(source, QUESTION, reasoning_effort=level, **variables)
    assert "Reasoning: high" in probe.chat_text(
        QUESTION, False, template_arguments='{"reasoning_effort": "high"}'
    )
    source = use(QWEN3)
    text = probe.chat_text(QUESTION, reasoning_effort="low", template_arguments='{"enable_thinking": false}')
    assert text == by_transformers(source, QUESTION, enable_thinking=False)
    source = use(GRANITE3)
    documents = [{"doc_id": 1, "text": "Facts"}]
    text = probe.chat_text(QUESTION, template_arguments=json.dumps({"documents": documents}))
    assert text == by_transformers(source, QUESTION, documents=documents)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (
            {"tools": [{"name": "a", "parameters": "{\n,"}]},
            "tool 0: its parameters are not valid JSON: line 2",
        ),
        (
            {"tools": [TOOLS[0], {"name": "a", "parameters": "[]"}]},
            "tool 1: its parameters are not a JSON obj",
        ),
        ({"tools": [{"name": "a", "parameters": '{"a":' * 65 + "1" + "}" * 65}]}, "more than 64 deep"),
        ({"tools": [{"name": "a", "parameters": json.dumps({"a": [0] * 200_000})}] * 3}, "500000 values"),
        ({"tools": [{"name": "a"}] * 4097}, "more than 4096 tools"),
        ({"tools": [{}]}, "tool 0: it has no name"),
        (
            {"messages": [calling(FIRST, SECOND | {"arguments": "{"})]},
            "message 0: call 1: its arguments are not",
        ),
        ({"messages": [calling(*[SECOND] * 1025)]}, "more than 1024 calls"),
        ({"messages": [calling(FIRST, role="user")]}, "only an assistant's message can have tool calls"),
        ({"messages": [QUESTION[0] | {"reasoning": "a"}]}, "only an assistant's message can have reasoning"),
        ({"messages": [QUESTION[0] | {"tool_call_id": "a"}]}, "role 'tool' can have a tool_call_id"),
        ({"messages": [*QUESTION, result(FIRST, "")]}, "would leave out message 1, whose role is 'tool'"),
        ({"messages": [calling(FIRST)], "continue_last": True}, "without tool calls can be continued"),
        ({"continue_last": True}, "without tool calls can be continued"),
        ({"reasoning_effort": "some"}, "minimal, low, medium or high"),
        ({"template_arguments": "1"}, "the template's arguments are not a JSON object"),
        ({"template_arguments": '{"messages": []}'}, "cannot set 'messages'"),
        ({"template_arguments": '{"eos_token": ""}'}, "cannot set 'eos_token'"),
        ({"template_arguments": '{"a": 1, "a": 2}'}, "have 'a' twice"),
        ({"template_arguments": '{"enable_thinking": false}', "thinking": True}, "contradicts thinking"),
        (
            {"template_arguments": '{"reasoning_effort": "high"}', "reasoning_effort": "low"},
            "only one of them",
        ),
    ],
    ids=lambda each: each[:24] if isinstance(each, str) else "",
)
def test_refusals(probe, use, fields, complaint):
    use(GEMMA4)
    with pytest.raises(Refused, match=complaint):
        probe.chat(**{"messages": QUESTION, **fields})


def test_tools_or_calls_that_a_template_would_drop_are_refused(probe, use):
    use(NEMO)
    with pytest.raises(Refused, match="would leave out the tools"):
        probe.chat([calling(FIRST), result(FIRST, "1")], tools=TOOLS)
    use('<tool_call>{"name": {% for m in messages %}{{ m.content, (m.tool_calls or [])[:1] }}{% endfor %}')
    with pytest.raises(Refused, match="would leave out a tool call of message 1"):
        probe.chat([*QUESTION, calling(FIRST, SECOND)])


def test_repeated_roles_are_joined_where_roles_must_alternate(probe, use):
    source = use(GEMMA2)
    chat = conversation(("user", "a"), ("user", "b"), ("assistant", "c"), ("assistant", "d"), ("user", "e"))
    joined = conversation(("user", "a\n\nb"), ("assistant", "c\n\nd"), ("user", "e"))
    assert probe.chat_text(chat) == by_transformers(source, joined)
