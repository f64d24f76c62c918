"""OpenAI's Responses and Anthropic's Messages, over plain HTTP. test_server_sdks.py has their clients."""

import itertools
import json

import jsonschema
import pytest

from agent_model import ANSWER, ARGUMENTS, POISON, REASONING, SCHEMA, TOOL, chat_call, typed_events
from serving import CHAT, TEXT, encoded, serving, strict_json

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
QUESTIONS = {RESPONSES: {"input": "hi"}, MESSAGES: {"messages": HI, "max_tokens": 500}}
FUNCTION = TOOL | {"type": "function", "parameters": SCHEMA}
CLOCK = {"type": "function", "name": "clock"}
ANTHROPIC_TOOL = TOOL | {"input_schema": SCHEMA}
CHAT_TOOL = {"type": "function", "function": TOOL | {"parameters": SCHEMA}}
THINKS = {RESPONSES: {"reasoning": {"effort": "xhigh"}}, MESSAGES: {"thinking": {"type": "adaptive"}}}
CONTEXT = 1536
SALTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def server(agent):
    with serving(agent, "-t", 1, "-c", CONTEXT) as running:
        yield running


def ask(server, path, **body):
    return server.ask(path, **QUESTIONS[path] | body)


def stream(server, path, **body):
    status, _, data = server.send(path, QUESTIONS[path] | body | {"stream": True})
    assert status == 200, data
    return typed_events(data)


def counts(reply):
    """A prompt's tokens, and how many of them were cached."""
    usage = reply["usage"]
    if "input_tokens_details" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


def assert_same_prompt(server, chat, path, body):
    """Only the same tokens come from the cache, up to the last."""
    common = {"cache_salt": next(SALTS), "max_tokens": 1}
    tokens = server.ask(CHAT, **chat | common)["usage"]["prompt_tokens"]
    assert counts(server.ask(path, **body | common)) == (tokens, tokens - 1)
    counter = "input_tokens" if path == RESPONSES else "count_tokens"
    assert server.ask(f"{path}/{counter}", **body)["input_tokens"] == tokens


def said(role, content, **more):
    return {"role": role, "content": content} | more


def texts(kind, *words):
    return [{"type": kind, "text": word} for word in words]


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key not in ("id", "call_id")}
    return value


# ---- Responses ----


def text_of(response):
    return "".join(part["text"] for item in response["output"] if "role" in item for part in item["content"])


def test_a_request_like_codexs_is_that_chat(server):
    default = {"type": "namespace", "name": "functions", "tools": [CLOCK]}
    patch = {"type": "custom", "name": "patch", "description": "Edit."}
    patch["format"] = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    body = {
        "instructions": "Be brief.",
        "input": [
            said("developer", texts("input_text", "One.", "Two."), type="message", id="msg_1"),
            {"type": "additional_tools", "role": "developer", "tools": [default]},
            said("user", "Where?"),
            said("user", texts("input_text", "Oslo")),
            {"type": "reasoning", "summary": texts("summary_text", "Look."), "encrypted_content": "gAAAAB"},
            said("assistant", texts("output_text", "Wait."), phase="commentary", status="completed"),
            {"type": "function_call", "call_id": "a", "namespace": "sky", "name": "get_weather"}
            | {"arguments": '{"city":"Oslo"}'},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": 'é"\n'},
            {"type": "function_call", "call_id": "c", "name": "clock", "arguments": '{"cut": "sh'},
            {"type": "function_call_output", "call_id": "a", "output": texts("input_text", "rain", "wind")},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
            {"type": "function_call_output", "call_id": "c", "output": ""},
            said("developer", "Go on."),
        ],
        "tools": [
            {"type": "namespace", "name": "sky", "description": "Above.", "tools": [FUNCTION]},
            {"type": "web_search", "external_web_access": False},
            {"type": "local_shell"},
            patch,
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "client_metadata": {"turn_id": "1"},
    }
    free_text = SCHEMA | {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    functions = [
        {"name": "sky.get_weather", "description": f"Above.\n{TOOL['description']}", "parameters": SCHEMA},
        {"name": "patch", "description": 'Edit.\nThe input follows this grammar:\nstart: "a"'}
        | {"parameters": free_text},
        {"name": "clock"},
    ]
    calls = [
        chat_call("a", "sky.get_weather", {"city": "Oslo"}),
        chat_call("b", "patch", {"input": 'é"\n'}),
        chat_call("c", "clock", {}),
    ]
    messages = [
        said("system", "Be brief.\nOne.\nTwo."),
        said("user", "Where?"),
        said("user", "Oslo"),
        said("assistant", "Wait.", reasoning_content="Look.", tool_calls=calls),
        said("tool", "rain\nwind", tool_call_id="a"),
        said("tool", "done", tool_call_id="b"),
        said("tool", "", tool_call_id="c"),
        said("system", "Go on."),
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    assert_same_prompt(server, {"messages": messages, "tools": tools}, RESPONSES, body)
    assert [tool["type"] for tool in ask(server, RESPONSES, **body)["tools"]] == ["namespace", "custom"]


def rebuild_output(events):
    """Follows a stream as a client does, and checks each `done` against the deltas before it."""
    output = []
    for event in events:
        subject, _, stage = event["type"].removeprefix("response.").rpartition(".")
        if subject == "output_item" and stage == "added":
            assert event["item"]["status"] == "in_progress"
            output.append(event["item"])
        item, pieces = output[-1], "summary" if "summary" in subject else "content"
        assert event["output_index"] == len(output) - 1 and event.get("item_id", item["id"]) == item["id"]
        if subject.endswith("_part"):
            item[pieces] += [event["part"]] if stage == "added" else []
            assert item[pieces] == [event["part"]]
        elif subject != "output_item":
            field = subject.rpartition("_")[2]
            holder = item[pieces][event[f"{pieces}_index"]] if field == "text" else item
            if stage == "delta":
                holder[field] += event["delta"]
                holder.get("logprobs", []).extend(event.get("logprobs", []))
            else:
                assert event[field] == holder[field] and event.get("logprobs") == holder.get("logprobs")
        elif stage == "done":
            item |= {
                key: event["item"][key] for key in event["item"].keys() & {"status", "encrypted_content"}
            }
            assert item == event["item"]
    return output


def respond(server, **body):
    """The response, which must be the same whole and streamed."""
    created, progress, *events, last = every = stream(server, RESPONSES, **body)
    assert [event["sequence_number"] for event in every] == list(range(len(every)))
    assert (created["type"], progress["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == "response." + last["response"]["status"] and not created["response"]["output"]
    assert rebuild_output(events) == last["response"]["output"]
    whole = ask(server, RESPONSES, **body)
    assert without_ids(whole["output"]) == without_ids(last["response"]["output"])
    assert whole["usage"]["total_tokens"] == last["response"]["usage"]["total_tokens"]
    return whole


def test_a_response_has_text_usage_and_log_probabilities(server):
    response = respond(server, include=["message.output_text.logprobs"], top_logprobs=2, metadata={"a": "b"})
    assert (text_of(response), response["status"], response["metadata"]) == (ANSWER, "completed", {"a": "b"})
    chat = server.ask(CHAT, messages=HI, logprobs=True, top_logprobs=2)
    assert response["output"][0]["content"][0]["logprobs"] == chat["choices"][0]["logprobs"]["content"]
    assert response["usage"]["output_tokens"] == chat["usage"]["completion_tokens"] == 3


def test_an_incomplete_response_can_be_continued(server):
    response = respond(server, max_output_tokens=1)
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert text_of(response) + text_of(respond(server, input=HI + response["output"])) == ANSWER


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_any_form_of_reasoning_keeps_the_cache_through_a_call(server, kept):
    reasoning = {"effort": "high", "summary": "auto" if kept == "summary" else None}
    body = {"tools": [FUNCTION], "reasoning": reasoning, "prompt_cache_key": kept}
    first = respond(server, **body, tool_choice="required", include=["reasoning.encrypted_content"])
    thought, *rest = first["output"]
    assert thought["summary" if kept == "summary" else "content"][0]["text"] == REASONING
    assert first["usage"]["output_tokens_details"]["reasoning_tokens"] == 2
    assert json.loads(rest[-1]["arguments"]) == ARGUMENTS
    result = {"type": "function_call_output", "call_id": rest[-1]["call_id"], "output": "rain"}
    history = [*HI, {"type": "reasoning", kept: thought[kept]}, *rest, result]
    second = ask(server, RESPONSES, **body, input=history)
    assert text_of(second) == ANSWER and counts(second)[1] >= first["usage"]["total_tokens"] - 1


def test_each_choice_of_tool_in_responses(server):
    digits = {"type": "grammar", "syntax": "regex", "definition": r"\d{3}\\"}
    custom = {"type": "custom", "name": "dial", "format": digits}
    tools = [FUNCTION, {"type": "namespace", "name": "home", "description": "", "tools": [CLOCK, custom]}]

    def last_item(choice, **more):
        return without_ids(respond(server, tools=tools, tool_choice=choice, seed=1, **more)["output"][-1])

    called = {"type": "function_call", "status": "completed", "name": "clock", "namespace": "home"}
    clock = CLOCK | {"namespace": "home"}
    assert last_item(clock) == called | {"arguments": "{}"}
    assert last_item({"type": "allowed_tools", "mode": "required", "tools": [clock]}) == last_item(clock)
    dial = {"type": "custom", "name": "dial", "namespace": "home"}
    assert last_item(dial) == called | {"type": "custom_tool_call", "name": "dial", "input": "111\\"}
    assert last_item("auto")["type"].endswith("_call")
    assert not respond(server, tools=tools, tool_choice="none")["output"]
    cut = ask(server, RESPONSES, tools=tools, tool_choice=dial)["usage"]["output_tokens"] - 7
    assert last_item(dial, max_output_tokens=cut).items() >= {"status": "incomplete", "input": ""}.items()


# ---- Messages ----


def test_a_request_like_claude_codes_is_that_chat(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = "x-anthropic-billing-header: cc_version=2.1.3; cch=81a2f;"
    deferred = [{"name": name, "defer_loading": True} for name in ("found", "added", "unused")]
    document = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Bring a coat."}}
    found = {"type": "search_result", "title": "T", "source": "S", "content": texts("text", "C")}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "added"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "removed"}},
    ]
    answer = [
        {"type": "thinking", "thinking": "Look.", "signature": "EqQBCg"},
        {"type": "redacted_thinking", "data": "EmwKAh"},
        *texts("text", "Wait."),
        {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "id": "b", "name": "get_weather", "input": {}},
    ]
    loaded = [*texts("text", "rain"), {"type": "tool_reference", "tool_name": "found"}]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": loaded},
        {"type": "tool_result", "tool_use_id": "b", "content": "no city", "is_error": True} | cached,
        *texts("text", "Go on."),
    ]
    body = {
        "system": [block | cached for block in texts("text", billing, "One.", "Two.")],
        "messages": [
            said("user", [document, found]),
            said("user", "Where?"),
            said("system", [], output_config={"effort": "max"}),
            said("system", "For this turn only.", clear_at="next_user_message"),
            said("assistant", answer),
            said("user", results),
            said("system", texts("text", "It is late.") + changes, clear_at="next_user_message"),
        ],
        "tools": [
            ANTHROPIC_TOOL | cached,
            *deferred,
            {"name": "removed"},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "low"},
    }
    calls = [chat_call("a", arguments={"city": "Oslo"}), chat_call("b", arguments={})]
    messages = [
        said("system", "One.\nTwo."),
        said("user", "Note\nBring a coat.\nT\nS\nC\nWhere?"),
        said("assistant", "Wait.", reasoning_content="Look.", tool_calls=calls),
        said("tool", "rain\nYou can now call found.", tool_call_id="a"),
        said("tool", "Error:\nno city", tool_call_id="b"),
        said("user", "Go on."),
        said("system", "It is late."),
    ]
    tools = [CHAT_TOOL, *({"type": "function", "function": {"name": n}} for n in ("found", "added", "new"))]
    chat = {"messages": messages, "tools": tools, "reasoning_effort": "high"}
    assert_same_prompt(server, chat, MESSAGES, body)
    assert server.ask(f"{MESSAGES}?beta=true", **body, max_tokens=128_000)["stop_reason"] == "end_turn"


def test_no_tool_waits_for_a_hosted_search(server):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [ANTHROPIC_TOOL | {"defer_loading": True, "input_examples": [ARGUMENTS]}, search]
    described = CHAT_TOOL["function"] | {
        "description": TOOL["description"] + '\nExamples of its input: [{"city":"yes"}]'
    }
    chat = {"messages": HI, "tools": [CHAT_TOOL | {"function": described}], "reasoning_effort": "none"}
    assert_same_prompt(server, chat, MESSAGES, {"messages": HI, "tools": tools})


def rebuild_message(events):
    start, *blocks, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    assert counts(start["message"]) == counts(ending) and start["message"]["stop_reason"] is None
    content, stops = start["message"]["content"], 0
    for event in blocks:
        content += [event["content_block"]] if event["type"] == "content_block_start" else []
        assert event["index"] == len(content) - 1 == stops
        stops += event["type"] == "content_block_stop"
        for field in event.get("delta", {}).keys() - {"type"}:
            content[-1][field] = content[-1].get(field, "") + event["delta"][field]
    assert stops == len(content)
    for block in content:
        arguments = block.pop("partial_json", None)
        if arguments and ending["delta"]["stop_reason"] == "tool_use":
            block["input"] = json.loads(arguments)
    return start["message"] | ending["delta"] | {"usage": ending["usage"]}


def converse(server, **body):
    """The message, which must be the same whole and streamed."""
    rebuilt, whole = rebuild_message(stream(server, MESSAGES, **body)), ask(server, MESSAGES, **body)
    assert without_ids(rebuilt | {"usage": 0}) == without_ids(whole | {"usage": 0})
    assert rebuilt["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    return whole


@pytest.mark.parametrize(
    ("body", "text", "reason", "sequence"),
    [
        ({}, ANSWER, "end_turn", None),
        ({"max_tokens": 1}, "very", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
        ({"stop_sequences": ["never", "goo"]}, "very ", "stop_sequence", "goo"),
        ({"messages": [*HI, said("assistant", "very")]}, " good", "end_turn", None),
        ({"messages": [*HI, said("assistant", "")]}, ANSWER, "end_turn", None),
        ({"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "none"}}, "", "end_turn", None),
    ],
)
def test_how_a_message_ends(server, body, text, reason, sequence):
    message = converse(server, **body)
    assert message["content"] == texts("text", *filter(None, [text]))
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


def test_a_message_that_fills_the_context_says_so(server):
    empty = server.ask(f"{MESSAGES}/count_tokens", messages=[said("user", "a")])["input_tokens"] - 1
    message = ask(server, MESSAGES, messages=[said("user", "a" * (CONTEXT - 1 - empty))])
    assert message["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_keeps_the_cache_through_a_call(server, display):
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": display}
    body = {"tools": [ANTHROPIC_TOOL], "thinking": thinking, "metadata": {"user_id": display}}
    first = converse(server, **body, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    thought, *_, call = first["content"]
    assert thought["thinking"] == ("" if display == "omitted" else REASONING)
    assert (first["stop_reason"], call["name"], call["input"]) == ("tool_use", TOOL["name"], ARGUMENTS)
    result = said("user", [{"type": "tool_result", "tool_use_id": call["id"], "content": "rain"}])
    second = ask(server, MESSAGES, **body, messages=[*HI, said("assistant", first["content"]), result])
    assert second["content"][-1]["text"] == ANSWER
    assert counts(second)[1] >= counts(first)[0] + first["usage"]["output_tokens"] - 1


def test_a_budget_ends_the_thinking(server):
    thought, *_ = converse(server, thinking={"type": "enabled", "budget_tokens": 1})["content"]
    assert thought["thinking"].strip() == "no"


def test_a_named_tool_is_called_and_half_a_call_has_no_input(server):
    body = {
        "tools": [{"name": "clock"}, ANTHROPIC_TOOL],
        "tool_choice": {"type": "tool", "name": TOOL["name"]},
    }
    whole = converse(server, **body)
    assert [block["input"] for block in whole["content"]] == [ARGUMENTS]
    cut = converse(server, **body, max_tokens=whole["usage"]["output_tokens"] - 7)
    assert (cut["stop_reason"], cut["content"][0]["input"]) == ("max_tokens", {})


# ---- Both ----


def test_structured_output(server):
    format = {"type": "json_schema", "schema": SCHEMA}
    answers = [
        text_of(respond(server, text={"format": format | {"name": "place", "strict": True}})),
        text_of(respond(server, text={"format": format}, **THINKS[RESPONSES])),
        converse(server, output_config={"format": format})["content"][0]["text"],
        converse(server, output_format=format, **THINKS[MESSAGES])["content"][1]["text"],
    ]
    assert list(map(json.loads, answers)) == [ARGUMENTS] * 4
    assert isinstance(json.loads(text_of(respond(server, text={"format": {"type": "json_object"}}))), dict)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (RESPONSES, "user"),
        (RESPONSES, "prompt_cache_key"),
        (RESPONSES, "Authorization"),
        (MESSAGES, "metadata"),
        (MESSAGES, "x-api-key"),
    ],
)
def test_scopes_keep_caches_apart(server, path, field):
    def cached(who):
        value = f"Bearer {field} {who}"
        headers = {field: value} if field in ("Authorization", "x-api-key") else {}
        body = {} if headers else {field: {"user_id": value} if field == "metadata" else value}
        return counts(strict_json(server.send(path, QUESTIONS[path] | body, headers)[2]))[1]

    assert [cached(who) > 0 for who in "aba"] == [False, False, True]


def test_a_random_models_calls_are_valid_and_the_same_in_a_stream(tiny):
    short = {"type": "string", "maxLength": 4}
    schema = SCHEMA | {
        "properties": {"city": short, "days": {"type": "integer", "minimum": 0, "maximum": 99}}
    }
    dial = {"type": "custom", "name": "dial"}
    dial["format"] = {"type": "grammar", "syntax": "regex", "definition": ".{1,4}"}
    counts_of_calls = set()
    with serving(tiny, "-t", 1) as server:
        for seed in range(10):
            settings = {"seed": seed, "max_tokens": 250}
            tools = [FUNCTION | {"parameters": schema}, dial]
            output = respond(server, tools=tools, tool_choice="required", **settings)["output"]
            for call in (item for item in output if item["status"] == "completed"):
                if call["name"] == "dial":
                    assert 1 <= len(call["input"]) <= 4
                else:
                    jsonschema.validate(json.loads(call["arguments"]), schema)
            tools = [TOOL | {"input_schema": schema}]
            choice = {"type": "any", "disable_parallel_tool_use": True}
            (call,) = converse(server, tools=tools, tool_choice=choice, **settings)["content"]
            jsonschema.validate(call["input"], schema)
            counts_of_calls.add(len(output))
    assert max(counts_of_calls) > 1


def test_a_compressed_body_is_refused_as_such(server):
    error = server.refusal(RESPONSES, b"\x28\xb5\x2f\xfd", 415, headers={"Content-Encoding": "zstd"})
    assert "send it uncompressed" in error["message"]


def anthropic_error(data):
    body = strict_json(data)
    assert body.keys() == {"type", "error"} and body["type"] == "error"
    return body["error"]["type"], body["error"]["message"]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
CITED = {"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}
HOSTED = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported; Nibble stores no"),
        ({"conversation": {"id": "conv_1"}}, "send the whole history"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id refers to a stored item"),
        ({"background": True}, "background is not supported"),
        ({"input": None}, "input is missing"),
        ({"input": None, "messages": HI}, "input is missing"),
        ({"input": 3}, "input must be a string"),
        ({"input": ["hi"]}, "input[0] must be an object"),
        ({"input": [{"content": "hi"}]}, "input[0].role is missing"),
        ({"input": [said("user", [{"type": "input_image"}])]}, "input[0].content[0].type is 'input_image'"),
        ({"input": [*HI, {"type": "compaction"}]}, "input[1].type is 'compaction'"),
        ({"input": "a" * CONTEXT}, "prompt is too long"),
        ({"tools": [CHAT_TOOL]}, "tools[0].function is for chat completions"),
        ({"tools": [CLOCK, CLOCK]}, "two tools are named 'clock'"),
        ({"tools": [{"type": "namespace", "name": "a" * 257}]}, "tools[0].name is longer than 256"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            "no hosted tools such as web_search",
        ),
        ({"tools": [FUNCTION], "tool_choice": {"type": "file_search"}}, "no hosted tools"),
        ({"tools": [FUNCTION], "tool_choice": CLOCK}, "'clock', which is not among the tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is missing"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported on this route"),
    ],
)
def test_what_responses_refuses(server, body, words):
    assert words in server.refusal(RESPONSES, QUESTIONS[RESPONSES] | body | {"stream": True})["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": [said("user", [])]}, "messages has no content"),
        ({"messages": [said("tool", "a")]}, "messages[0].role must be user, assistant or system"),
        ({"messages": [said("user", [IMAGE])]}, "messages[0].content[0].type is 'image'"),
        (
            {"messages": [said("user", [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])]},
            "messages[0].content[0].content[0].type is 'image'",
        ),
        ({"messages": [said("user", [PDF])]}, "PDFs are not supported"),
        ({"messages": [said("user", [CITED])]}, "citations.enabled is not supported"),
        ({"messages": [*HI, said("assistant", "", tool_calls=[chat_call("a")])]}, "a tool_use block"),
        ({"messages": [said("user", "a" * CONTEXT)]}, "prompt is too long"),
        ({"tools": [CHAT_TOOL]}, "tools[0].type is OpenAI's"),
        ({"tools": [HOSTED], "tool_choice": {"type": "tool", "name": "web_search"}}, "no hosted tools"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"thread": {"type": "create"}}, "Nibble stores no messages"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        (
            {"output_config": {"format": {"type": "text"}}, "output_format": {"type": "text"}},
            "cannot go with",
        ),
        ({"max_tokens": "many"}, "max_tokens must be a whole number"),
    ],
)
def test_what_messages_refuses(server, body, words):
    status, _, data = server.send(MESSAGES, QUESTIONS[MESSAGES] | body)
    kind, message = anthropic_error(data)
    assert (status, kind) == (400, "invalid_request_error") and words in message


def test_a_failure_ends_a_stream_with_each_apis_error(server):
    question = [*HI, said("assistant", POISON, status="incomplete")]
    *_, error, failed = stream(server, RESPONSES, input=question)
    assert (error["type"], error["error"]["type"]) == ("error", "server_error")
    assert failed["response"]["status"] == "failed"
    assert failed["response"]["error"] == {"code": "server_error", "message": error["message"]}
    *_, last = stream(server, MESSAGES, messages=question)
    assert anthropic_error(json.dumps(last)) == ("api_error", error["message"])


def test_streams_that_wait_are_kept_alive(endless):
    with serving(endless, "-t", 1, "-np", 1, "--sse-ping-interval", 1, "--api-key", "k") as server:
        key = "x-api-key: k\r\n"
        assert anthropic_error(server.send(MESSAGES, QUESTIONS[MESSAGES])[2])[0] == "authentication_error"
        forever = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True}
        with server.connect(encoded(TEXT, forever, key)) as busy:
            assert any(line.startswith(b"data: ") for line in busy.makefile("rb"))
            waiting = [
                server.connect(encoded(path, body | {"stream": True}, key))
                for path, body in QUESTIONS.items()
            ]
            wanted = [[b"keep-alive", b"response.created"], [b"keep-alive", b"keep-alive"]]
            for connection, words in zip(waiting, wanted, strict=True):
                with connection, connection.makefile("rb") as lines:
                    heard = (line.split()[1] for line in lines if line.startswith((b"event: ", b": ")))
                    assert list(itertools.islice(heard, 2)) == words
