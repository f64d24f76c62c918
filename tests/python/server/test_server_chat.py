"""Tools, constraints, penalties and the fields for the chat template, on tiny models."""

import json
import re
import string

import jsonschema
import pytest

import llamas
from reasoning_models import HI, PENALTY, REPLIES, replying
from serving import CHAT, TEXT, serving

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTIONS = [{"name": "weather", "parameters": SCHEMA}, {"name": "time", "parameters": NOTHING}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
# It shows all that it is given.
TEMPLATE = (
    "{{ greeting }}{{ reasoning_effort }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    return llamas.small_tokenizer(added=["<tool_call>", "</tool_call>"])


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer):
    folder = llamas.save(tmp_path_factory.mktemp("caller"), llamas.random_llama(), tokenizer, TEMPLATE)
    with serving(folder, "-t", 1) as running:
        yield running


def chat(server, **body):
    return server.ask(CHAT, **{"messages": HI, "seed": 1, "max_tokens": 400} | body)


def streamed(server, **body):
    """The choices, as OpenAI's client puts them together."""
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    state = ChatCompletionStreamState()
    for chunk in chat(server, stream=True, **body):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return state.current_completion_snapshot.choices


def calls_of(choice):
    return [call["function"] for call in choice["message"].get("tool_calls", [])]


def prompt_tokens(server, **body):
    return chat(server, max_tokens=1, **body)["usage"]["prompt_tokens"]


# ---- Tools ----


def test_required_calls_are_valid_and_the_same_when_streamed(server, tokenizer):
    more_calls = {tokenizer.token_to_id("<tool_call>"): 2}
    body = {"tools": TOOLS, "tool_choice": "required", "n": 12, "logit_bias": more_calls}
    choices = chat(server, **body)["choices"]
    for choice, joined in zip(choices, streamed(server, **body), strict=True):
        assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
        assert joined.finish_reason == "tool_calls"
        assert calls_of(choice) == [
            {"name": call.function.name, "arguments": call.function.arguments}
            for call in joined.message.tool_calls
        ]
        assert len({call.id for call in joined.message.tool_calls if call.id}) == len(calls_of(choice))
        for call in calls_of(choice):
            jsonschema.validate(
                json.loads(call["arguments"]), SCHEMA if call["name"] == "weather" else NOTHING
            )
    assert {call["name"] for choice in choices for call in calls_of(choice)} == {"weather", "time"}
    assert max(len(calls_of(choice)) for choice in choices) > 1
    single = chat(server, **body, parallel_tool_calls=False)["choices"]
    assert {len(calls_of(choice)) for choice in single} == {1}


def test_the_choice_of_tool_is_kept_to(server, tokenizer):
    eager = {"tools": TOOLS, "n": 6, "logit_bias": {tokenizer.token_to_id("<tool_call>"): 100}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    for choice, names in (
        ("auto", {"weather", "time"}),
        ("none", set()),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
        (allowed, {"time"}),
    ):
        reply = chat(server, **eager, tool_choice=choice, max_tokens=60)
        assert {call["name"] for each in reply["choices"] for call in calls_of(each)} == names


def test_text_that_was_held_back_comes_before_a_call(server, tokenizer):
    """Each letter may begin a stop string, and many other tokens begin a character."""
    stops = [letter + "\x01\x01" for letter in string.ascii_letters]
    body = {"tools": TOOLS[:1], "stop": stops, "logit_bias": {tokenizer.token_to_id("<tool_call>"): 4}}
    choices = chat(server, **body, n=16, parallel_tool_calls=False)["choices"]
    assert sum(bool(choice["message"]["content"] and calls_of(choice)) for choice in choices) > 4
    for call in (call for choice in choices for call in calls_of(choice)):
        jsonschema.validate(json.loads(call["arguments"]), SCHEMA)


def test_a_call_that_is_cut_short_says_so(server):
    body = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    whole = chat(server, **body)
    cut = chat(server, **body, max_tokens=whole["usage"]["completion_tokens"] - 8)["choices"][0]
    assert cut["finish_reason"] == "length"
    assert calls_of(whole["choices"][0])[0]["arguments"].startswith(calls_of(cut)[0]["arguments"])
    result = {"role": "tool", "tool_call_id": cut["message"]["tool_calls"][0]["id"], "content": "Not JSON."}
    assert prompt_tokens(server, messages=[*HI, cut["message"], result], **body)  # the chat can go on


def test_functions_are_the_older_form_of_tools(server):
    body = {"functions": FUNCTIONS, "function_call": {"name": "weather"}}
    choice = chat(server, **body)["choices"][0]
    newer = chat(server, tools=TOOLS, tool_choice=TOOLS[0])["choices"][0]
    assert [choice["message"]["function_call"]] == calls_of(newer) and choice[
        "finish_reason"
    ] == "function_call"
    assert streamed(server, **body)[0].message.function_call.model_dump() == calls_of(newer)[0]


def test_calls_results_and_reasoning_in_the_history_reach_the_model(server, tokenizer):
    function = {"name": "weather", "arguments": '{"unit": "C"}'}
    call = {"id": "a1", "type": "function", "function": function}
    said = {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "a1", "content": "warm"}
    text = (
        "<s>user\nhi<|im_end|>\n<s>assistant\nhm<tool_call>\n"
        '{"name": "weather", "arguments": {"unit": "C"}}\n'
        "</tool_call><|im_end|>\n<s>tool\nwarm<|im_end|>\n<s>assistant\n"
    )
    expected = server.ask(TEXT, prompt=text, seed=1, max_tokens=1, logprobs=0)
    as_ollama = {"thinking": "hm", "tool_calls": [{"function": function | {"arguments": {"unit": "C"}}}]}
    for history in (
        [said, result],
        [said | {"reasoning_content": None, "reasoning": "hm"}, result | {"content": [{"text": "warm"}]}],
        [{"role": "assistant"} | as_ollama, {"role": "tool", "tool_name": "weather", "content": "warm"}],
        [
            {"role": "assistant", "reasoning": "hm", "function_call": function},
            {"role": "function", "name": "weather", "content": "warm"},
        ],
    ):
        reply = chat(server, messages=HI + history, max_tokens=1, logprobs=True)
        assert reply["usage"]["prompt_tokens"] == len(tokenizer.encode(text).ids)
        (token,) = reply["choices"][0]["logprobs"]["content"]
        assert [token["logprob"]] == expected["choices"][0]["logprobs"]["token_logprobs"]


UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"tools": [{"type": "function"}]}, "tools", "tools[0].function is missing"),
        ({"tools": [{"function": {"name": "a", "parameters": 1}}]}, "tools", "parameters must be an object"),
        ({"tools": TOOLS * 2}, "tools", "two tools are named 'weather'"),
        ({"tools": TOOLS, "functions": FUNCTIONS}, "functions", "either"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice", "'other'"),
        ({"tools": TOOLS, "tool_choice": "some"}, "tool_choice", "auto, none, required"),
        ({"guided_regex": "a", "json_schema": SCHEMA}, "guided_regex", "beside that of json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "schema is missing"),
        ({"response_format": {"json_schema": {"schema": SCHEMA}}}, "response_format", "type is missing"),
        ({"json_schema": SCHEMA, "stop": "}"}, "stop", "stop string"),
        ({"guided_choice": ["a", 1]}, "guided_choice", "strings"),
        ({"guided_regex": "(a"}, "guided_regex", "guided_regex: "),
        ({"guided_json": "{"}, "guided_json", "guided_json: "),
        ({"format": UNENFORCEABLE}, "format", "uniqueItems"),
        (
            {"tools": [{"function": {"name": "a", "parameters": UNENFORCEABLE, "strict": True}}]},
            "tools",
            "uniqueItems",
        ),
        ({"continue_final_message": True}, "continue_final_message", "not an assistant's"),
        (
            {"continue_final_message": False, "add_generation_prompt": False},
            "add_generation_prompt",
            "opposite",
        ),
    ],
    ids=lambda value: json.dumps(value)[:24],
)
def test_what_cannot_be_kept_to_is_refused(server, body, field, words):
    for stream in (False, True):
        error = server.refusal(CHAT, {"messages": HI, "stream": stream} | body)
        assert error["param"] == field and words in error["message"], error


# ---- Constraints ----


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_every_spelling_of_a_schema_holds_the_answer_to_it(server, path):
    body = {"messages": HI} if path == CHAT else {"prompt": "hi"}
    replies = [
        server.ask(path, **body, **fields, seed=1, n=3, max_tokens=200)["choices"]
        for fields in (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "schema": SCHEMA}},
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"json_schema": SCHEMA},
            {"guided_json": json.dumps(SCHEMA)},
            {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": False}},
            {"format": SCHEMA},
        )
    ]
    assert all(reply == replies[0] for reply in replies)
    for choice in replies[0]:
        jsonschema.validate(
            json.loads(choice["message"]["content"] if path == CHAT else choice["text"]), SCHEMA
        )
        assert choice["finish_reason"] == "stop"


def answers(server, **body):
    return [choice["message"]["content"] for choice in chat(server, **body)["choices"]]


def test_json_mode_gives_an_object(server, tokenizer):
    brief = {tokenizer.token_to_id(token): 6 for token in '"}]'}
    for fields in (
        {"response_format": {"type": "json_object"}},
        {"format": "json"},
        {"structured_outputs": {"json_object": True}},
    ):
        assert all(
            type(json.loads(text)) is dict for text in answers(server, n=3, logit_bias=brief, **fields)
        )


def test_patterns_and_choices(server):
    pattern = r"[a-c]{2}-\d"
    for fields in ({"guided_regex": pattern}, {"regex": pattern}, {"structured_outputs": {"regex": pattern}}):
        assert all(re.fullmatch(pattern, text) for text in answers(server, n=4, **fields))
    choices = ["a.|b", "(c)*", "[é]\\d$", "^\n{2}?+"]
    for fields in ({"guided_choice": choices}, {"structured_outputs": {"choice": choices}}):
        assert set(answers(server, n=48, temperature=100, **fields)) == set(choices)


# ---- Sampling ----


def test_penalties_and_biases_change_the_logits_as_openai_describes(server, tokenizer):
    """The biases leave three tokens in the running. Their logprobs come from runs with no penalty."""
    ids = [tokenizer.token_to_id(letter) for letter in "abc"]
    biases = dict(zip(ids, (100, 99, 98), strict=True))

    def logprob(prompt, token):
        reply = server.complete([*prompt, token], echo=True, logprobs=0, max_tokens=0)
        return reply["choices"][0]["logprobs"]["token_logprobs"][-1]

    texts = set()
    for presence, frequency in ((0, 0), (2, 0), (0, 1.5), (-1, 2)):
        said = []
        for _ in range(6):
            logits = {
                token: logprob([70, *said], token)
                + bias
                - presence * (token in said)
                - frequency * said.count(token)
                for token, bias in biases.items()
            }
            said.append(max(logits, key=logits.get))
        for given in (biases, list(biases.items())):
            penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
            reply = server.complete([70], max_tokens=6, logit_bias=given, **penalties)
            assert reply["choices"][0]["text"] == tokenizer.decode(said)
        texts.add(tuple(said))
    assert len(texts) > 2
    banned = server.complete([70], max_tokens=3, logit_bias=[[ids[0], 100], [ids[0], False], [ids[1], 50]])
    assert banned["choices"][0]["text"] == "bbb"


# ---- The template ----


def test_template_arguments_reach_the_template(server):
    assert prompt_tokens(server, chat_template_kwargs={"greeting": "xxx"}) == prompt_tokens(server) + 3


def test_a_last_answer_is_continued_only_when_that_is_asked(server, tokenizer):
    start = {"role": "assistant", "content": "very"}
    text = "<s>user\nhi<|im_end|>\n<s>assistant\nvery"
    expected = server.complete(text, max_tokens=5)["choices"][0]["text"]
    as_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    for last, fields in (
        (start, {"continue_final_message": True}),
        (start, as_vllm),
        (start | {"prefix": True}, {}),
    ):
        assert answers(server, messages=[*HI, last], temperature=0, max_tokens=5, **fields) == [expected]
    closed = len(tokenizer.encode(text + "<|im_end|>\n<s>assistant\n").ids)
    for fields in (
        {"continue_final_message": False},
        {"add_generation_prompt": True},
        {},
    ):
        assert prompt_tokens(server, messages=[*HI, start], **fields) == closed


def test_each_spelling_of_an_effort_reaches_the_template(tmp_path):
    with serving(replying(tmp_path, "harmony", REPLIES["harmony"]), "-t", 1) as server:
        lengths = {
            level: {
                prompt_tokens(server, **fields)
                for fields in (
                    {"reasoning_effort": level},
                    {"think": level},
                    {"reasoning": {"effort": level}},
                    {"chat_template_kwargs": {"reasoning_effort": level}},
                )
            }
            for level in ("low", "high", "xhigh")
        }
        assert server.refusal(CHAT, {"messages": HI, "think": "low", "reasoning_effort": "high"})["param"]
    (low,) = lengths["low"]  # the template prints the level, a token a letter
    assert lengths["high"] == lengths["xhigh"] == {low + 1}


def test_reasoning_is_counted_limited_and_hidden(tmp_path):
    body = {"temperature": 0, "repeat_penalty": PENALTY, "max_tokens": 20}
    with serving(replying(tmp_path, "think", "<think> Ċ hm so json </think> \n\n yes"), "-t", 1) as server:
        free = chat(server, **body)
        assert free["choices"][0]["message"]["reasoning_content"] == "hmsojson"
        assert free["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5
        budgets = [
            {name: 3} for name in ("reasoning_budget", "thinking_budget_tokens", "thinking_token_budget")
        ]
        for fields in (*budgets, {"reasoning": {"max_tokens": 3}}, {"thinking": {"budget_tokens": 3}}):
            message = chat(server, **body, **fields)["choices"][0]["message"]
            assert message["reasoning_content"].strip() == "hmso"
        assert prompt_tokens(server, reasoning_budget=0) == prompt_tokens(server, think=False)
        for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
            assert chat(server, **body, **fields)["choices"][0]["message"] == {
                "role": "assistant",
                "content": "yes",
            }
