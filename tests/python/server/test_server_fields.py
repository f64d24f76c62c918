"""Each field that asks for something is honoured, or is a 400 that names it."""

import json

import pytest

from serving import CHAT, TEXT, serving

HI = [{"role": "user", "content": "hi"}]
CHOOSE, EMBED, RERANK, TOKENIZE = "/v1/choose", "/v1/embeddings", "/v1/rerank", "/tokenize"
DETOKENIZE = "/detokenize"
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 4, "seed": 1},
    TEXT: {"prompt": "hi", "max_tokens": 4, "seed": 1},
    CHOOSE: {"messages": HI, "choices": ["a", "b"]},
    EMBED: {"input": "hi"},
    RERANK: {"query": "hi", "documents": ["a"]},
    TOKENIZE: {"content": "hi"},
    DETOKENIZE: {"tokens": [70]},
}
# With the tiny model, no route does what these ask.
REFUSED = {
    "think": True,
    "enable_thinking": True,
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "reasoning": {"effort": "high"},
    "reasoning_effort": "low",
    "chat_template_kwargs": {"enable_thinking": True},
    "format": "yaml",
    "options": {"num_predict": 1},
    "system": "Be brief.",
    "raw": True,
    "prompt_logprobs": 0,
    "grammar": 'root ::= "a"',
    "guided_grammar": 'root ::= "a"',
    "structured_outputs": {"grammar": 'root ::= "a"'},
    "truncate_prompt_tokens": -1,
    "skip_special_tokens": False,
    "add_generation_prompt": False,
    "repetition_penalty": 1.1,
    "n_probs": 3,
    "samplers": ["top_k"],
    "lora": [{"id": 0, "scale": 1}],
    "normalize": False,
    "embd_normalize": -1,
    "with_pieces": True,
    "max_tokens_per_doc": 5,
    "priority": 1,
    "detokenize": False,
    "stream_options": {"continuous_usage_stats": True},
    "user": 5,
    "maxTokens": 1,
    "Cache-Salt": "a",
}
NEUTRAL = {
    "tools": [],
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "logit_bias": {},
    "presence_penalty": 0.0,
    "frequency_penalty": 0,
    "repetition_penalty": 1.0,
    "n": 1,
    "n_predict": -1,
    "top_k": -1,
    "stream": False,
    "logprobs": False,
    "echo": False,
    "think": False,
    "format": "",
    "guided_choice": [],
    "structured_outputs": {},
    "reasoning_budget": -1,
    "options": {},
    "reasoning": {},
    "skip_special_tokens": True,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "truncate": False,
}
METADATA = {"model": "any", "user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto"}
METADATA |= {
    "keep_alive": "5m",
    "parallel_tool_calls": True,
    "request_id": "r",
    "chat_id": [1],
    "prompt_id": 1,
}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--pooling", "last", "-c", 256, "-t", 1) as running:
        yield running


def result(server, path, fields):
    reply = server.ask(path, **BODIES[path] | fields)
    return reply.get("choices", reply)


def assert_named(error, field):
    assert error["param"] == field and field in error["message"], error


@pytest.mark.parametrize("path", BODIES)
def test_what_is_not_done_is_refused_by_name(server, path):
    for field, value in REFUSED.items():
        assert_named(server.refusal(path, BODIES[path] | {field: value}), field)


@pytest.mark.parametrize("path", BODIES)
def test_what_asks_for_nothing_is_accepted(server, path):
    expected = result(server, path, {})
    for fields in (dict.fromkeys(REFUSED), NEUTRAL, METADATA):
        assert result(server, path, fields) == expected


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "prompt", "a"),
        (CHAT, "echo", True),
        (CHAT, "documents", [{"text": "a"}]),
        (CHAT, "add_special_tokens", True),
        (CHAT, "truncate", True),
        (CHAT, "think", "medium"),
        (CHAT, "reasoning", {"effort": "medium"}),
        (CHAT, "reasoning", {"max_tokens": -2}),
        (CHAT, "reasoning", {"hide": True}),
        (CHAT, "stop_sequences", ["a"]),
        (CHAT, "top_k", 1.5),
        (TEXT, "tools", [{"type": "function", "function": {"name": "f"}}]),
        (CHOOSE, "response_format", {"type": "json_object"}),
        (CHAT, "temprature", 0),
        (CHAT, "max_token", 1),
        (CHAT, "stream_options", True),
        (CHAT, "seed", 2**63),
        (TEXT, "messages", HI),
        (TEXT, "top_logprobs", 2),
        (TEXT, "reasoning_effort", "medium"),
        (TEXT, "add_special_tokens", False),
        (CHOOSE, "temperature", 2),
        (CHOOSE, "logit_bias", {"5": 100}),
        (CHOOSE, "stream", True),
        (EMBED, "instruction", "a"),
        (EMBED, "input", [{"text": "a", "image": "b"}]),
        (RERANK, "dimensions", 2),
        (RERANK, "top_k", 1),
        (TOKENIZE, "messages", HI),
    ],
    ids=lambda value: json.dumps(value)[:24],
)
def test_a_field_of_another_route_or_a_slip_is_refused_by_name(server, path, field, value):
    assert_named(server.refusal(path, BODIES[path] | {field: value}), field)


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"images": ["abc"]}, "images"),
        ({"tool_call_id": "1"}, "tool_call_id"),
        ({"refusal": "No."}, "refusal"),
        ({"prefix": True}, "prefix"),
        ({"content": None}, "content"),
        ({"tool_calls": [{"function": {"name": "f"}}]}, "tool_calls"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "tool_calls[0].function.name"),
        ({"role": "assistant", "tool_calls": [{"type": "custom"}]}, "tool_calls[0].type"),
        ({"role": "user\0"}, "role"),
        ({"content": [{"type": "image_url", "text": "a"}]}, "content[0].type"),
        ({"content": [{"type": "text", "text": "a", "image_url": {"url": "b"}}]}, "content[0].image_url"),
    ],
)
def test_what_a_message_cannot_carry_is_refused_by_name(server, fields, place):
    error = server.refusal(CHAT, {"messages": [*HI, HI[0] | fields]})
    assert error["message"].startswith(f"messages[1].{place} ")


def test_a_reply_may_be_sent_back_as_clients_keep_it(server):
    said = {"role": "assistant", "content": "a"}
    kept = said | dict.fromkeys(["refusal", "audio", "function_call"]) | {"tool_calls": [], "annotations": []}
    assert result(server, CHAT, {"messages": [*HI, kept, *HI]}) == result(
        server, CHAT, {"messages": [*HI, said, *HI]}
    )


def test_what_is_valid_but_unusual_is_answered_as_its_usual_form(server):
    def after(message):
        return {"messages": [*HI, message, *HI]}

    def asking(content):
        return {"messages": [{"role": "user", "content": content}]}

    declined = {"role": "assistant", "content": "No."}
    system, blank = {"role": "system", "content": "Joke."}, {"role": "user", "content": " "}
    assert "empty" in server.refusal(CHAT, {"messages": [system | {"content": ""}, blank]})["message"]
    for unusual, usual in (
        (after({"role": "assistant", "content": None}), after({"role": "assistant", "content": ""})),
        (after({"role": "assistant"}), after({"role": "assistant", "content": []})),
        (after({"role": "assistant", "refusal": "No."}), after(declined)),
        (after({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}), after(declined)),
        ({"messages": [system, blank]}, {"messages": [system]}),
        (
            {"messages": [*HI, declined, blank]},
            {"messages": [*HI, declined], "continue_final_message": False},
        ),
        (asking(["a", {"type": "text", "text": "b"}]), asking("a\nb")),
        (asking("a\ud83d"), asking("a\ufffd")),
        (asking("\ude00\ud83d\U0001f600\\ud83d"), asking("\ufffd\ufffd\U0001f600\\ud83d")),
        ({"max_tokens": 3.0, "top_k": 5.0, "seed": 2.0}, {"max_tokens": 3, "top_k": 5, "seed": 2}),
        ({"max_completion_tokens": 2**63 - 1}, {}),
    ):
        replies = [server.ask(CHAT, **BODIES[CHAT] | {"logprobs": True} | each) for each in (unusual, usual)]
        assert replies[0]["choices"] == replies[1]["choices"], unusual
    assert result(server, TOKENIZE, {"content": "\\ud83d"}) != result(
        server, TOKENIZE, {"content": "\\ufffd"}
    )


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_every_name_for_the_limit_on_tokens_counts(server, path):
    body = BODIES[path] | {"max_tokens": None, "ignore_eos": True}
    for name in ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict", "num_predict"):
        for limits, expected in (
            ({name: 3}, 3),
            ({name: 3, "max_tokens": 2}, 2),
            ({name: -1, "max_tokens": 5}, 5),
        ):
            assert server.ask(path, **body | limits)["usage"]["completion_tokens"] == expected
    unlimited = server.ask(path, **body | {"max_tokens": -1})
    assert (unlimited["usage"]["total_tokens"], unlimited["choices"][0]["finish_reason"]) == (257, "length")


def test_openais_default_effort_suits_a_model_that_does_not_think(server):
    assert result(server, CHAT, {"reasoning_effort": "medium"}) == result(server, CHAT, {})


def test_a_byte_order_mark_has_no_effect(server):
    def replies(mark):
        parts = [{"type": "text", "text": mark + text} for text in ("a", "b")]
        return [
            result(server, TEXT, {"prompt": mark + "hi you", "echo": True, "logprobs": 0}),
            result(server, CHAT, {"messages": [{"role": "user", "content": parts}], "logprobs": True}),
            result(server, TOKENIZE, {"content": mark + "hi"}),
        ]

    assert replies("\ufeff") == replies("")


def test_do_sample_and_truncate_are_honoured(server):
    greedy = result(server, TEXT, {"temperature": 0})
    assert result(server, TEXT, {"do_sample": False}) == greedy != result(server, TEXT, {"do_sample": True})
    assert server.ask(EMBED, input="b" * 999, truncate=True)["usage"]["prompt_tokens"] == 256


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ('"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "max_tokens": 2', "max_tokens"),
        ('"messages": [{"role": "user", "content": "a"}], "grammar": "a", "grammar": null', "grammar"),
        ('"messages": [{"role": "user", "content": "a"}], "user": "a", "\\u0075ser": "b"', "user"),
        ('"messages": [{"role": "user", "content": "a", "content": "b"}]', "messages[0].content"),
    ],
)
def test_a_field_with_two_values_is_refused(server, body, place):
    assert server.refusal(CHAT, "{" + body + "}")["message"] == f"{place} is given twice"


def test_a_field_may_be_repeated_with_one_value(server):
    assert server.send(TEXT, '{"prompt": "a", "n": 1, "n": 1, "note": 1, "note": 2}')[0] == 200


def test_a_refusal_is_json_whatever_it_quotes(server):
    for key in ("\x01" * 999, "é" * 999, "a" + "é" * 999):
        error = server.refusal(CHAT, BODIES[CHAT] | {"reasoning": {key: 1}})
        assert error["message"].startswith("reasoning." + key[:40])
