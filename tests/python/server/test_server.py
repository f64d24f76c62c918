"""What the server's routes answer, on tiny models."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

import llamas
from nibble import Model
from reasoning_models import HI, PENALTY, REPLIES, replying
from serving import CHAT, TEXT, serving


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--alias", "tiny", "--pooling", "last") as running:
        yield running


@pytest.fixture(scope="module")
def on_device(tiny, device):
    with serving(tiny, device=device) as running:
        yield running


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu", type="keep", pooling="last") as opened:
        yield opened


def text_of(reply):
    return reply["choices"][0]["text"]


def logprobs_of(folder, ids):
    return torch.tensor(llamas.logits_of(llamas.load(folder), ids)).log_softmax(-1).numpy()


@pytest.mark.parametrize("ids", [[0, 70, 80, 90], [60, 70, 80, 90], [(7 * i) % 250 for i in range(700)]])
def test_an_echo_has_each_tokens_logprob_from_the_position_before(on_device, tiny, ids):
    first, second = (on_device.complete(ids, echo=True, logprobs=3, max_tokens=1) for _ in range(2))
    assert first["choices"] == second["choices"]
    got, exact = first["choices"][0]["logprobs"], logprobs_of(tiny, ids)
    assert got["token_logprobs"][0] is None and got["top_logprobs"][0] is None
    expected = [*exact[range(len(ids) - 1), ids[1:]], exact[-1].max()]
    np.testing.assert_allclose(got["token_logprobs"][1:], expected, atol=0.02)
    best = [max(top.values()) for top in got["top_logprobs"][1:]]
    np.testing.assert_allclose(best, exact.max(1), atol=0.02)
    for name, value, top in list(zip(*(got[key] for key in list(got)[:3]), strict=True))[1:]:
        assert top[name] >= value
    alone = on_device.complete(ids, echo=True, logprobs=3, max_tokens=0)
    assert alone["choices"][0]["logprobs"] == {key: values[:-1] for key, values in got.items()}
    assert alone["usage"]["completion_tokens"] == 0


def test_logprobs_are_those_before_filters_and_penalties(server, tiny):
    ids = [60, 70, 80, 90]
    settings = {"top_k": 1, "temperature": 0.5, "repeat_penalty": 1.0001, "max_tokens": 1}
    got = server.complete(ids, echo=True, logprobs=5, **settings)["choices"][0]["logprobs"]
    assert got == server.complete(ids, echo=True, logprobs=5, max_tokens=1)["choices"][0]["logprobs"]
    exact = np.sort(logprobs_of(tiny, ids)[-1])[::-1]
    np.testing.assert_allclose(list(got["top_logprobs"][-1].values())[:2], exact[:2], atol=0.02)


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_extreme_penalty_is_obeyed(server, temperature):
    ids = list(range(40, 100))
    reply = server.complete(ids, repeat_penalty=1e-40, temperature=temperature, seed=1)
    assert len(text_of(reply)) > 4
    assert set(text_of(reply)) <= set(llamas.small_tokenizer().decode(ids))


def test_logprobs_have_the_tokens_that_end_an_answer(tmp_path):
    tokenizer = llamas.small_tokenizer()
    model = llamas.scripted_llama(tokenizer, {"Ċ": "yes", "yes": "no", "no": "very"})
    with serving(llamas.save(tmp_path, model, tokenizer)) as server:
        for stop, text, tokens, ending in (
            ("ov", "yesn", ["yes", "no", "very"], []),
            ("n", "yes", ["yes", "no"], []),
            (None, "yesnovery", ["yes", "no", "very"], [llamas.END]),
        ):
            plain = server.complete("\n", stop=stop, logprobs=0)["choices"][0]
            assert (plain["text"], plain["logprobs"]["tokens"]) == (text, tokens + ending)
            chat = server.ask(CHAT, messages=HI, temperature=0, stop=stop, logprobs=True)["choices"][0]
            assert chat["message"]["content"] == text
            assert [entry["token"] for entry in chat["logprobs"]["content"]] == tokens


def test_an_echo_gives_the_text_and_each_tokens_place(server):
    choice = server.complete("é very\0 good", echo=True, logprobs=0, max_tokens=0)["choices"][0]
    assert choice["text"] == "é very\0 good"
    assert choice["logprobs"]["tokens"] == [r"bytes:\xc3", r"bytes:\xa9", " very", r"bytes:\x00", " good"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 6, 7]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.9, "top_k": 40},
        {"temperature": 1.2, "top_p": 0.9, "repeat_penalty": 1.3},
        {"temperature": 1.2, "top_p": 0.9},
        {"temperature": 1, "top_k": 5, "min_p": 0.1, "stop": ["e", "no"]},
    ],
)
def test_answers_are_the_librarys_streamed_or_not(server, model, settings):
    settings = {"top_k": 0, "top_p": 1, "min_p": 0, "seed": 5, "max_tokens": 30} | settings
    expected = "".join(model.generate(HI, **settings))
    assert server.ask(CHAT, messages=HI, **settings)["choices"][0]["message"]["content"] == expected
    events = server.ask(CHAT, messages=HI, stream=True, **settings)
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == expected
    assert [bool(event["choices"][0]["finish_reason"]) for event in events] == [0] * (len(events) - 1) + [1]
    assert text_of(server.complete("hi", **settings)) == "".join(model.generate("hi", raw=True, **settings))


def test_lists_of_prompts_and_copies_keep_their_order(server, model):
    prompts, settings = ["yes", "very good", "no"], {"temperature": 1, "max_tokens": 8, "ignore_eos": True}
    expected = [text_of(server.complete(p, seed=seed, **settings)) for p in prompts for seed in (3, 4)]
    ids = [list(map(int, model.tokenize(prompt))) for prompt in prompts]
    for given in (prompts, ids):
        reply = server.complete(given, n=2, seed=3, **settings)
        assert [(each["index"], each["text"]) for each in reply["choices"]] == list(enumerate(expected))
        assert reply["usage"]["total_tokens"] == sum(map(len, ids)) + 6 * 8
    texts = [""] * 6
    for event in server.complete(prompts, n=2, seed=3, stream=True, **settings):
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == expected and len(set(expected)) == 6


def test_a_message_stays_text_and_may_come_in_parts(server, model):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": llamas.END}]
    reply = server.ask(CHAT, messages=[{"role": "user", "content": parts}], max_tokens=1)
    plain = model.tokenize([{"role": "user", "content": "a\n" + "x" * len(llamas.END)}])
    assert reply["usage"]["prompt_tokens"] == len(plain)


@pytest.mark.parametrize("format", ["think", "harmony"])
def test_reasoning_comes_apart_from_content(tmp_path, format):
    body = {"messages": HI, "temperature": 0, "repeat_penalty": PENALTY, "logprobs": True}
    with serving(replying(tmp_path, format, REPLIES[format])) as server:
        choice = server.ask(CHAT, **body)["choices"][0]
        deltas = [event["choices"][0]["delta"] for event in server.ask(CHAT, stream=True, **body)]
        switches = [{}, {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
        switches += [{"think": False}, {"reasoning": {"effort": "none"}}, {"reasoning": {"enabled": False}}]
        switches += [{"enable_thinking": False}, {"thinking": {"type": "disabled"}}]
        clash = server.refusal(CHAT, body | {"think": True, "reasoning_effort": "none"})
        thought = server.ask(CHAT, **body, think=True)["choices"][0]
        lengths = [server.ask(CHAT, **body, **each)["usage"]["prompt_tokens"] for each in switches]
    assert choice["message"] == {"role": "assistant", "content": "yes", "reasoning_content": "hm"}
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["yes"]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "hm"
    assert "".join(delta["content"] for delta in deltas) == "yes"
    assert lengths[0] != lengths[1] and len(set(lengths[1:])) == 1
    assert clash["param"] == "think" and thought == choice


def test_a_prompt_fits_or_is_refused_with_both_numbers(tiny):
    with serving(tiny, "-c", 64) as server:
        for length, generated in ((63, 2), (64, 1)):
            reply = server.complete([70] * length, ignore_eos=True)
            assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
                length,
                generated,
            )
            assert reply["choices"][0]["finish_reason"] == "length"
        for stream in (False, True):
            error = server.refusal(TEXT, {"prompt": [[70], [70] * 65], "stream": stream})
            assert re.search("^prompt is too long.*65.*64", error["message"])
            assert error["code"] == "context_length_exceeded"


def test_a_text_to_score_that_does_not_fit_has_the_same_code(server):
    long = "b" * 1025
    for path, body, place in (
        ("/v1/embeddings", {"input": ["a", long]}, "input[1]"),
        ("/v1/embeddings", {"input": long * 99}, "input[0]"),
        ("/v1/rerank", {"query": "a", "documents": ["a", long]}, "documents[1]"),
        ("/v1/rerank", {"query": long, "documents": ["a"]}, ""),
        ("/v1/choose", {"prompt": long, "choices": ["a", "b"]}, ""),
    ):
        error = server.refusal(path, body)
        assert error["code"] == "context_length_exceeded" and place in error["message"]


@pytest.mark.parametrize("variant", ["qwen2", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("room", [(), ("-np", 6, "-c", 400, "--cache-tokens", 400, "-b", 48)])
def test_replies_under_32_clients_are_those_given_alone(sample, tmp_path, variant, room):
    """With little room, requests wait for pages, and lose them. Gemma has a sliding window."""
    folder = llamas.save(tmp_path, sample(variant).model, llamas.small_tokenizer())
    rng = random.Random(0)
    starts = [rng.choices(range(2, 200), k=length) for length in (0, 40, 170)]
    bodies = [
        {"prompt": rng.choice(starts) + rng.choices(range(2, 200), k=rng.randint(1, 60)), "ignore_eos": True}
        | {"max_tokens": rng.randint(1, 150)}
        | rng.choice([{}, {}, {"logprobs": 2}, {"logprobs": 1, "echo": True}, {"temperature": 1, "seed": i}])
        for i in range(64)
    ]
    with serving(folder, "-np", 1) as server:
        alone = [server.complete(**body)["choices"] for body in bodies]
        steps = server.metrics()["steps_total"]
    with serving(folder, *room) as server, ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda body: server.complete(**body)["choices"], bodies)) == alone
        assert server.metrics()["steps_total"] < steps


@pytest.mark.parametrize("variant", ["qwen2", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("batch", [3, 48])
def test_scores_and_answers_in_one_cramped_cache_are_those_given_alone(sample, tmp_path, variant, batch):
    """Each kind takes the other's pages. Long choices cost Gemma's sliding window its own."""
    folder = llamas.save(tmp_path, sample(variant).model, llamas.small_tokenizer())
    rng = random.Random(1)
    starts = ["", "shared " * 6, "other " * 25]

    def text(longest):
        return "".join(rng.choices("abcxyz,", k=rng.randint(1, longest)))

    def random_request():
        start = rng.choice(starts)
        answer = {"prompt": start + text(60), "max_tokens": rng.randint(1, 120), "ignore_eos": True}
        choices = list(dict.fromkeys(text(rng.choice([4, 100])) for _ in range(5)))
        return rng.choice(
            [
                (TEXT, "choices", answer | {"temperature": 0, "logprobs": 1}),
                (TEXT, "choices", answer | {"temperature": 1, "seed": 1, "repeat_penalty": 1.3}),
                ("/v1/embeddings", "data", {"input": [start + text(90) for _ in range(rng.randint(1, 9))]}),
                ("/v1/choose", "choices", {"prompt": start + text(40), "choices": choices}),
            ]
        )

    requests = [random_request() for _ in range(32)]
    with serving(folder, "--pooling", "last") as server:
        alone = [server.ask(path, **body)[key] for path, key, body in requests]
    room = ("-np", 6, "-c", 300, "--cache-tokens", 300, "-b", batch)
    with serving(folder, "--pooling", "last", *room) as server, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda each: server.ask(each[0], **each[2])[each[1]], requests)) == alone


def test_scores_are_the_librarys(server, model):
    passages = ["very good", "no", "nothing to do with it"]
    scores = model.rerank("yes", passages)
    documents = [passages[0], {"text": passages[1]}, passages[2]]
    results = server.ask("/v1/rerank", query="yes", documents=documents, return_documents=True)["results"]
    assert [result["index"] for result in results] == list(np.argsort(-scores))
    for result in results:
        assert result["relevance_score"] == pytest.approx(scores[result["index"]], rel=1e-3)
        assert result["document"] == {"text": passages[result["index"]]}
    best = server.ask("/v1/rerank", query="yes", documents=passages, top_n=1, instruction="Agree")["results"]
    assert [each["relevance_score"] for each in best] == pytest.approx(
        [model.rerank("yes", passages, instruction="Agree").max()], rel=1e-3
    )

    vectors = [row["embedding"] for row in server.ask("/v1/embeddings", input=passages)["data"]]
    np.testing.assert_allclose(vectors, model.embed(passages), atol=1e-3)
    short = server.ask("/v1/embeddings", input="no", dimensions=5)["data"][0]["embedding"]
    np.testing.assert_allclose(short, vectors[1][:5] / np.linalg.norm(vectors[1][:5]), atol=1e-2)

    choices = ["very good", "very bad", "very"]
    for body, expected in (
        ({"messages": HI}, model.choose(HI, choices)),
        ({"prompt": "hi", "exact": True}, model.choose("hi", choices, raw=True, exact=True)),
    ):
        reply = server.ask("/v1/choose", choices=choices, **body)
        assert [each["probability"] for each in reply["choices"]] == pytest.approx(expected, rel=1e-3)
        assert ("mass" in reply) == ("exact" in body)


@pytest.mark.parametrize("has_bos", [False, True])
def test_token_ids_are_embedded_as_their_text_is(tmp_path, has_bos):
    tokenizer = llamas.small_tokenizer()
    if has_bos:
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder = llamas.save(tmp_path, llamas.random_llama(), tokenizer)
    with serving(folder, "--pooling", "last", "-c", 64) as server:

        def embed(given, **fields):
            return [row["embedding"] for row in server.ask("/v1/embeddings", input=given, **fields)["data"]]

        bare = tokenizer.encode("very good", add_special_tokens=False).ids
        usual = tokenizer.encode("very good").ids
        assert (bare != usual) == has_bos
        end = tokenizer.token_to_id(llamas.END)
        assert embed([bare, usual, [*usual, end]]) == embed("very good") * 3 == embed(bare) * 3

        letters = [tokenizer.token_to_id(letter) for letter in "very"]  # not how the tokenizer splits it
        whole = [*usual[: len(usual) - len(bare)], *letters, end]
        state = llamas.load(folder).model(torch.tensor([whole])).last_hidden_state[0, -1]
        np.testing.assert_allclose(embed(letters)[0], state / state.norm(), atol=2e-3)

        room = 64 - (len(whole) - len(letters))
        assert embed([70] * 99, truncate=True) == embed([70] * room)
        assert (
            server.refusal("/v1/embeddings", {"input": [70] * (room + 1)})["code"]
            == "context_length_exceeded"
        )
        assert (
            "input[1]: the text is empty"
            in server.refusal("/v1/embeddings", {"input": [[70], []]})["message"]
        )
        for foreign in ({"input": [[70, 99999]]}, {"input": [[70]], "model": "text-embedding-3-small"}):
            assert "check_embedding_ctx_length=False" in server.refusal("/v1/embeddings", foreign)["message"]


def test_the_routes_that_do_not_run_the_model(server):
    text = "very good" + llamas.END
    assert server.ask("/tokenize", content=text)["tokens"] == llamas.small_tokenizer().encode(text).ids
    assert 1 not in server.ask("/tokenize", content=text, parse_special=False)["tokens"]
    ids = llamas.small_tokenizer().encode(text + "é\0").ids
    assert server.ask("/detokenize", tokens=ids) == dict.fromkeys(["content", "prompt"], text + "é\0")
    assert server.ask("/detokenize", tokens=ids[-3:-2])["content"] == "\ufffd"
    assert server.ask("/detokenize", tokens=[])["content"] == ""
    lost = server.refusal("/chat/completions", {}, 404)["message"]
    assert all(path in lost for path in (CHAT, TEXT, "/v1/embeddings", "/metrics"))
    assert server.ask("/v1/models")["data"] == [server.ask("/v1/models/tiny")]
    assert server.ask("/health") == {"status": "ok"}
    with server.connect(b"HEAD /health HTTP/1.0\r\n\r\n") as connection, connection.makefile("rb") as reply:
        head, _, rest = reply.read().partition(b"\r\n\r\n")
        assert b" 200 " in head and not rest
    assert [server.send(path, method="PUT")[1]["Allow"] for path in ("/health", TEXT)] == [
        "GET, HEAD",
        "POST",
    ]
    before = server.metrics()
    server.complete([5, 6, 7], max_tokens=4, ignore_eos=True)
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    assert (grown["prompt_tokens_total"], grown["generated_tokens_total"], grown["requests_total"]) == (
        3,
        4,
        2,
    )


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "tools", [{"type": "web_search"}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {}}),
        (CHAT, "frequency_penalty", 2.5),
        (CHAT, "web_search_options", {}),
        (CHAT, "json_schema", 5),
        (CHAT, "chat_template_kwargs", "a"),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "robot", "content": "x"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (CHAT, "messages", ["hi"]),
        (CHAT, "top_logprobs", 2),
        (CHAT, "max_tokens", 0),
        (CHAT, "stream", "yes"),
        (TEXT, "logit_bias", {"5": 101}),
        (TEXT, "logit_bias", {"331": 1}),
        (TEXT, "logit_bias", {"-1": 1}),
        (TEXT, "logit_bias", {"yes": 1}),
        (TEXT, "logit_bias", [[5]]),
        (TEXT, "suffix", "x"),
        (TEXT, "temperature", -1),
        (TEXT, "logprobs", 21),
        (TEXT, "stop", [1]),
        (TEXT, "prompt", None),
        (TEXT, "prompt", [331]),
        (TEXT, "prompt", [5, "a"]),
        (TEXT, "prompt", [2**32 + 5]),
        (TEXT, "prompt", ["a"] * 1025),
        ("/v1/embeddings", "input", [[5, "a"]]),
        ("/v1/embeddings", "dimensions", 73),
        ("/v1/embeddings", "encoding_format", "hex"),
        ("/v1/rerank", "documents", ["a"] * 2049),
        ("/v1/choose", "choices", None),
        ("/tokenize", "content", 5),
        ("/detokenize", "tokens", [331]),
        ("/detokenize", "tokens", None),
    ],
    ids=lambda value: json.dumps(value)[:24],
)
def test_a_field_that_is_wrong_or_missing_here_is_named(server, path, field, value):
    valid = {"input": "a", "query": "a"} | ({"messages": HI} if path == CHAT else {"prompt": "a"})
    error = server.refusal(path, valid | {field: value})
    assert error["param"] == field and field in error["message"] and error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (CHAT, {}, "messages is missing"),
        (CHAT, {"messages": [*HI, "a"]}, "messages[1] must be an object"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role is missing"),
        (CHAT, {"messages": [*HI, {"role": "user", "content": 1}]}, "messages[1].content must be a string"),
        (CHAT, {"messages": HI, "reasoning_effort": "some"}, "reasoning_effort must be none, minimal, low"),
        (CHAT, {"messages": HI, "mirostat": 1}, "mirostat is not supported, except as 0"),
        (TEXT, {}, "prompt is missing"),
        (TEXT, {"prompt": ["a", True]}, "prompt[1] must be a string"),
        (TEXT, {"prompt": "a", "stop": 1}, "stop must be a string"),
        ("/v1/embeddings", {"input": [[70], "a"]}, "input[1] must be token ids"),
        ("/v1/rerank", {"query": "a", "documents": [{}]}, "documents[0].text is missing"),
        ("/v1/choose", {"choices": ["a"]}, "give either messages or prompt"),
    ],
)
def test_a_refusal_says_what_to_change(server, path, body, message):
    assert server.refusal(path, body)["message"].startswith(message)


@pytest.mark.parametrize(
    ("published", "same_as"),
    [
        ({}, {"temperature": 1, "top_k": 0, "top_p": 1}),
        ({"do_sample": True, "temperature": 1.5, "top_k": 3}, {"temperature": 1.5, "top_k": 3}),
    ],
)
def test_sampling_is_the_requests_or_else_the_models_or_else_openais(
    tiny, model, tmp_path, published, same_as
):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(published))
    fixed = {"seed": 3, "max_tokens": 40}
    with serving(folder) as server:
        for asked in ({}, {"temperature": 0.7}, {"top_k": 0}, {"top_k": 7, "top_p": 0.8}):
            settings = {"top_p": 1, "min_p": 0} | same_as | asked
            expected = "".join(model.generate("hi", raw=True, **fixed, **settings))
            assert text_of(server.ask(TEXT, prompt="hi", **fixed, **asked)) == expected


def test_a_model_with_no_pooling_does_not_embed(tiny):
    with serving(tiny) as server:
        message = server.refusal("/v1/embeddings", {"input": "a"})["message"]
    assert "--pooling last" in message and str(tiny.parent) not in message


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_text_is_not_scored(server, blank):
    for path, field, rest in (("/v1/embeddings", "input", {}), ("/v1/rerank", "documents", {"query": "a"})):
        error = server.refusal(path, {field: ["a", blank]} | rest)
        assert error["param"] == field and re.match(rf"{field}\[1\].*is empty", error["message"])
