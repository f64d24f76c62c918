"""The server's guards and limits, and clients that misbehave."""

import contextlib
import http.client
import json
import os
import random
import re
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

import llamas
from conftest import present
from running import open_files, wait_until
from serving import CHAT, LOOPBACK, TEXT, encoded, events_of, read_reply, serving, strict_json

LONG = 400_000  # tokens: minutes of work, even for the tiny model
ENDLESS = {"prompt": "a", "max_tokens": LONG, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def server(endless):
    with serving(endless, "-c", LONG, "-b", 64, "-np", 1, "--queue", 1, "--pooling", "last") as running:
        yield running


def test_wrong_usage_and_a_port_in_use_are_told(cli, server, tiny):
    for options in (
        ("--api-key", ""),
        ("--port", 65536),
        ("-np", 0),
        ("--cors", "a b"),
        ("--cors", "a/"),
        ("--request-memory", 0),
    ):
        assert cli("serve", tiny, "--port", 0, *options).returncode == 2
    done = cli("serve", tiny, "--port", server.port)
    assert done.returncode == 1 and f"{LOOPBACK}, port {server.port}" in done.stderr
    done = cli("serve", tiny, "--port", 0, "--type", "keep", "-c", 100, "--cache-tokens", 99)
    assert done.returncode == 1 and "99" in done.stderr


def test_the_limit_on_open_files_is_raised_or_told(cli, endless):
    done = cli("serve", endless, "--port", 0, prefix=["prlimit", "--nofile=100"])
    assert done.returncode == 1 and "100" in done.stderr and "--connections" in done.stderr
    with (
        serving(endless, "-c", LONG, "-np", 1, prefix=["prlimit", "--nofile=40:"]) as server,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(40):
            stack.enter_context(server.connect(encoded(TEXT, ENDLESS)))
        server.wait_for(lambda now: now["in_flight"] == 40)


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """A model with a KV cache of 64 KiB a token: 2 GiB for the default of four contexts."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model = llamas.random_llama(hidden_size=32, num_hidden_layers=16, max_position_embeddings=8192, **heads)
    return llamas.save(tmp_path_factory.mktemp("hungry"), model, llamas.small_tokenizer())


@pytest.mark.unsanitized
def test_default_sizes_fit_the_memory(cli, hungry):
    options = ["-np", 4, "-t", 1, "--pooling", "last"]
    for megabytes, least, most in ((1500, 8192, 8192), (450, 4096, 6400)):
        capped = ["prlimit", f"--data={megabytes << 20}"]
        with serving(hungry, *options, prefix=capped) as server:
            context = server.ask("/v1/models")["data"][0]["max_model_len"]
            assert least <= context <= most and f"; context {context}\n" in server.output()
            assert server.send(TEXT, SHORT)[0] == 200
            assert server.ask("/v1/embeddings", input="a")["data"]  # in the same cache
    for size in ("-c", "--cache-tokens"):
        done = cli(
            "serve", hungry, "--port=0", "--type=keep", "--device=cpu", size, 8192, *options, prefix=capped
        )
        assert done.returncode == 1 and "does not fit" in done.stderr


@pytest.mark.unsanitized
def test_the_default_cache_fits_a_webgpu_buffer(hungry):
    with serving(hungry, device=present("webgpu")) as server:
        assert server.send("/health")[0] == 200


@pytest.mark.unsanitized
@pytest.mark.parametrize("unit", ["very good ", "s"], ids=["words", "one word"])
def test_a_huge_text_is_refused_before_it_is_all_tokenized(tiny, unit):
    huge = unit * (8_000_000 // len(unit))
    text = huge[:300_000]
    with serving(tiny) as server:
        before = server.processor_seconds()
        server.refusal(TEXT, {"prompt": huge})
        assert server.processor_seconds() - before < 1 and server.kibibytes("VmHWM") < 80_000
        for path, body in (
            (TEXT, {"prompt": text}),
            (CHAT, {"messages": [{"role": "user", "content": text}]}),
            ("/v1/choose", {"prompt": text, "choices": ["a", "b"]}),
            ("/v1/choose", {"prompt": "a", "choices": ["a", text]}),
            ("/v1/rerank", {"query": text, "documents": ["a"]}),
        ):
            error = server.refusal(path, body)
            assert re.search(r"more than \d+ tokens, but the context is 1024", error["message"])
            assert error["code"] == "context_length_exceeded"


@pytest.fixture(scope="module")
def thrifty(tmp_path_factory):
    """A server whose tokenizer drops "~", and has a token that swallows the spaces after it."""
    folder = tmp_path_factory.mktemp("thrifty")
    llamas.save(folder, llamas.random_llama(), llamas.small_tokenizer())
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"]["~~"] = spec["model"]["vocab"].pop("~")
    spec["added_tokens"][0]["rstrip"] = True
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    with serving(folder) as running:
        yield running, Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("start", ["~" * 300_000, "<s>" + " " * 300_000], ids=["dropped", "swallowed"])
def test_a_huge_text_of_few_tokens_is_taken(thrifty, start):
    server, reference = thrifty
    text = start + "no" + " very" * 1022
    usage = server.complete(text, max_tokens=1)["usage"]
    assert 1023 <= usage["prompt_tokens"] == len(reference.encode(text).ids)


def test_what_each_choice_copies_is_limited(thrifty):
    server, _ = thrifty
    stops = [f"{i:x>1024}" for i in range(256)]
    assert len(server.complete("a", stop=stops, n=4, max_tokens=1)["choices"]) == 4
    assert server.refusal(TEXT, {"prompt": ["a"] * 8, "n": 128, "stop": stops})["param"] == "stop"
    assert "1024" in server.refusal(TEXT, {"prompt": "a", "stop": "x" * 1025})["message"]
    assert server.refusal(TEXT, {"prompt": "a" + "~" * 300_000, "n": 128, "echo": True})["param"] == "echo"
    assert "65536" in server.refusal(CHAT, {"messages": [{}] * 65537})["message"]
    server.wait_for(lambda now: now["in_flight"] == 0)


@pytest.mark.unsanitized
def test_logprobs_that_wait_to_be_sent_are_limited(tiny):
    with serving(tiny, "-t", 1, "-np", 128) as server:
        body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 200, "logprobs": 20, "ignore_eos": True}
        assert "32 MiB" in server.refusal(TEXT, body)["message"]
        assert server.wait_for(lambda now: now["in_flight"] == 0)["generated_tokens_total"] > 75_000


def test_a_bad_prompt_among_several_is_named(server):
    error = server.refusal(TEXT, {"prompt": ["a", []], "n": 2})
    assert (error["param"], error["message"]) == ("prompt", "prompt[1]: the prompt is empty")
    assert server.refusal(TEXT, {"prompt": ["a", "b"], "stop": "x" * 1025})["param"] == "stop"
    server.wait_for(lambda now: now["in_flight"] == 0)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b" \n", "it is empty"),
        (b'{"a":1}{"b":2}', "unexpected content after document"),
        (b'{"a":1}, 2', "unexpected content after document"),
        (b'{"a":[1]], "n":1}', "unexpected character, expected a comma or a closing brace"),
        (b"prompt=hello, world", "unexpected character, expected a valid root value"),
    ],
)
def test_a_fault_in_json_is_named(server, body, cause):
    assert server.refusal(TEXT, body)["message"] == f"the body is not valid JSON: {cause}"


def test_bodies_past_the_limits_are_refused(server):
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud80"}', b'{"seed": NaN}'):
        assert "JSON" in server.refusal(TEXT, body)["message"]
    assert "deep" in server.refusal(TEXT, b"[" * 100_000 + b"]" * 100_000)["message"]
    assert "1024 fields" in server.refusal(TEXT, SHORT | dict.fromkeys(map(str, range(1023))))["message"]
    assert "values" in server.refusal(TEXT, {"prompt": [1] * 2**20})["message"]
    assert server.complete('\\"' + "[" * 100, max_tokens=1)["usage"]["prompt_tokens"] == 102
    with server.connect(
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8388609\r\n\r\n"
    ) as connection:
        assert read_reply(connection)[0] == 413
    server.refusal(TEXT, iter([b" " * 2**20] * 9), 413)
    assert server.send(TEXT, iter([b'{"prompt":', b'"a"}']))[0] == 200
    server.refusal("/%ff", None, 404)
    server.refusal("/v1/models/other", None, 404)
    server.refusal(TEXT, None, 405)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": [5] * LONG}),
        (TEXT, {"prompt": [5] * LONG, "stream": True}),
        (TEXT, ENDLESS),
        (TEXT, ENDLESS | {"stream": True}),
        ("/v1/embeddings", {"input": "x" * (LONG - 1)}),
        ("/v1/choose", {"prompt": "x" * (LONG - 9), "choices": ["a", "b"]}),
    ],
    ids=["prefill", "streamed prefill", "answer", "streamed answer", "embedding", "choosing"],
)
def test_a_client_that_leaves_stops_its_work(server, path, body):
    before = server.metrics()
    with server.connect(encoded(path, body)):
        server.wait_for(lambda now: now["in_flight"] == 1)
        if path == TEXT:
            server.wait_for(lambda now: now["steps_total"] > before["steps_total"] + 2)
        else:
            server.complete(**SHORT)  # scoring holds no answer up
    left = time.monotonic()
    server.complete(**SHORT)
    after = server.wait_for(lambda now: now["in_flight"] == 0)
    assert time.monotonic() - left < 5 and after["cancelled_total"] == before["cancelled_total"] + 1


def test_a_full_queue_is_a_503_and_those_in_it_are_served(server):
    with server.connect(encoded(TEXT, ENDLESS)) as running:
        server.wait_for(lambda now: now["in_flight"] == now["running"] == 1)
        with server.connect(encoded(TEXT, SHORT)) as waiting:
            server.wait_for(lambda now: now["in_flight"] == 2)
            status, headers, _ = server.send(TEXT, SHORT)
            assert (status, headers["Retry-After"]) == (503, "1")
            assert "queue" in server.refusal("/v1/embeddings", {"input": "a"}, 503)["message"]
            running.close()
            assert read_reply(waiting)[0] == 200


def test_a_stream_that_waits_is_kept_alive_and_not_buffered_by_proxies(endless):
    with (
        serving(endless, "-c", LONG, "-np", 1, "-t", 1, "--sse-ping-interval", 1) as server,
        server.connect(encoded(TEXT, ENDLESS)) as running,
    ):
        server.wait_for(lambda now: now["running"] == 1)
        with server.connect(encoded(TEXT, SHORT | {"stream": True})) as waiting:
            reply = http.client.HTTPResponse(waiting)
            reply.begin()
            assert reply.headers["X-Accel-Buffering"] == "no"
            assert [reply.readline(), reply.readline()] == [b": keep-alive\n", b"\n"]
            running.close()
            assert events_of(reply.read())[-1]["choices"][0]["finish_reason"]


def test_a_request_that_is_being_tokenized_holds_its_places_and_may_leave(server):
    cancelled = server.metrics()["cancelled_total"]
    many = encoded(TEXT, ENDLESS | {"prompt": "very good " * 30_000, "n": 100})
    with server.connect(many):
        assert server.wait_for(lambda now: now["in_flight"])["in_flight"] == 100
        server.refusal(TEXT, SHORT, 503)
    assert server.wait_for(lambda now: now["in_flight"] == 0)["cancelled_total"] < cancelled + 100


def test_a_request_must_come_whole_in_time_but_its_reply_may_take_any(endless):
    with serving(endless, "-c", LONG, "-np", 1, "--timeout", 1) as server, contextlib.ExitStack() as stack:
        running = stack.enter_context(server.connect(encoded(TEXT, ENDLESS)))
        server.wait_for(lambda now: now["running"] == 1)
        waiting = stack.enter_context(server.connect(encoded(TEXT, SHORT)))
        head, body = b"GET /health HTTP/1.1\r\nSlow: ", encoded(TEXT, b" " * 1000)[:-1000]
        began = time.monotonic()
        slow = [stack.enter_context(server.connect(data)) for data in (head, body, encoded("/nothing", {}))]
        assert read_reply(slow[2])[0] == 404
        slow[2].sendall(head)
        while slow:
            assert time.monotonic() - began < 30
            for connection in slow:
                with contextlib.suppress(ConnectionError):
                    connection.sendall(b"a")
            closed = select.select(slow, [], [], 0.1)[0]
            assert not closed or time.monotonic() - began >= 2
            slow = [connection for connection in slow if connection not in closed]
        running.close()
        assert read_reply(waiting)[0] == 200


def test_connections_are_limited_and_idle_ones_closed_but_not_those_that_wait(endless):
    with serving(endless, "-c", LONG, "-np", 1, "--connections", 5, "--timeout", 1) as server:
        with contextlib.ExitStack() as stack:
            running = stack.enter_context(server.connect(encoded(TEXT, ENDLESS)))
            server.wait_for(lambda now: now["running"] == 1)
            server.wait_for_connections(1)
            sent = [
                encoded(TEXT, SHORT),
                encoded(TEXT, SHORT | {"stream": True}),
                b"",
                encoded(TEXT, SHORT)[:-3],
            ]
            whole, streamed, *idle = (stack.enter_context(server.connect(data)) for data in sent)
            assert "connections" in server.refusal("/health", None, 503)["message"]
            assert [connection.recv(1) for connection in idle] == [b"", b""]
            time.sleep(0.5)
            running.close()
            assert read_reply(whole)[0] == 200 and events_of(read_reply(streamed)[1])
        assert server.send("/health")[0] == 200


def test_sigterm_lets_running_requests_finish(endless):
    with (
        serving(endless, "-c", LONG, "-np", 1) as server,
        server.connect(encoded(TEXT, ENDLESS)) as running,
    ):
        server.wait_for(lambda now: now["running"] == 1)
        with server.connect(encoded(TEXT, ENDLESS | {"max_tokens": 500})) as waiting:
            server.wait_for(lambda now: now["in_flight"] == 2)
            began = time.monotonic()
            server.process.terminate()
            time.sleep(0.01)
            if time.monotonic() - began < 0.03:  # after a stall it would rightly count as a second request
                server.process.terminate()  # as timeout(1) does, at once
            while server.send("/health")[0] == 200:
                time.sleep(0.005)
            assert "stopping" in server.refusal(TEXT, SHORT, 503)["message"]
            running.close()
            assert strict_json(read_reply(waiting)[1])["usage"]["completion_tokens"] == 500
        assert server.process.wait(30) == 0


@pytest.mark.unsanitized
def test_prompt_logprobs_take_memory_for_a_chunk(tmp_path):
    vocabulary, length = 50_000, 2000  # all the logits would take 400 MB
    model = llamas.random_llama(vocab_size=vocabulary, max_position_embeddings=length + 1)
    folder = llamas.save(tmp_path, model, llamas.small_tokenizer())
    with serving(folder, "-c", length + 1) as server:
        before = server.kibibytes("VmHWM")
        logprobs = server.complete([5] * length, echo=True, logprobs=1, max_tokens=0)["choices"][0][
            "logprobs"
        ]
        assert len(logprobs["token_logprobs"]) == length
        assert server.kibibytes("VmHWM") - before < 50_000


def mixed_requests():
    messages = [{"role": "user", "content": "very good" * 9}]
    greedy = {"temperature": 0, "max_tokens": 12}
    return [
        (CHAT, {"messages": messages, **greedy}),
        (CHAT, {"messages": messages, "stream": True, "logprobs": True, "top_logprobs": 2, **greedy}),
        (TEXT, {"prompt": ["yes", "no" * 150], "n": 2, "seed": 1, "stop": "a"}),
        (TEXT, {"prompt": list(range(90)), "echo": True, "logprobs": 1, **greedy}),
        ("/v1/embeddings", {"input": ["yes", "no"], "encoding_format": "base64"}),
        ("/v1/rerank", {"query": "yes", "documents": ["very good", "bad"]}),
        ("/v1/choose", {"messages": messages, "choices": ["yes", "no"]}),
        ("/tokenize", {"content": "very good"}),
    ]


def essence(body, data):
    """A reply less its id, its time and its count of cached tokens."""
    replies = events_of(data) if body.get("stream") else [strict_json(data)]
    return [reply.get("choices", reply) for reply in replies]


def act(server, expected, seed):
    rng = random.Random(seed)
    index = rng.randrange(len(expected))
    path, body = mixed_requests()[index]
    data, kind = (
        encoded(path, body),
        rng.choice(["plain"] * 4 + ["slow", "leaves", "breaks off", "malformed"]),
    )
    with server.connect() as connection:
        if kind == "leaves":
            connection.sendall(rng.choice([data, encoded(TEXT, ENDLESS | {"stream": rng.random() < 0.5})]))
            time.sleep(rng.random() / 200)
        elif kind == "breaks off":
            connection.sendall(data[: rng.randrange(len(data))])
        elif kind == "malformed":
            text = bytearray(data.partition(b"\r\n\r\n")[2])
            text[rng.randrange(len(text))] = rng.choice(b'{}[]",:\\\0\xff9-')
            connection.sendall(encoded(path, bytes(text)))
            assert read_reply(connection)[0] in (200, 400)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            step = 40 if kind == "slow" else len(data)
            for at in range(0, len(data), step):
                time.sleep(0.002 * (at > 0))
                connection.sendall(data[at : at + step])
            status, reply = read_reply(connection)
            assert status == 200 and essence(body, reply) == expected[index]


def test_mixed_traffic_loses_no_request_and_no_memory(tiny, build_dir):
    """NIBBLE_SOAK sets the number of requests."""
    count = int(os.environ.get("NIBBLE_SOAK", "600"))
    options = ["-np", 8, "--cache-tokens", 1024, "--pooling", "last"]
    with serving(tiny, *options) as server, ThreadPoolExecutor(16) as pool:
        expected = [essence(body, server.send(path, body)[2]) for path, body in mixed_requests()]

        def run(seeds):
            list(pool.map(lambda seed: act(server, expected, seed), seeds))
            server.wait_for(lambda now: now["in_flight"] == 0)
            server.wait_for_connections(0)
            time.sleep(1.3)  # a quiet server gives freed memory back
            return server.held_kibibytes(), len(open_files(server.process))

        began, ended = run(range(count, count + 300)), run(range(count))
        print(f"KiB and descriptors: {began} after warming up, {ended} after {count} more requests")
        assert ended[1] == began[1]
        if "-fsanitize" not in (build_dir / "compile_commands.json").read_text():
            wait_until(lambda: server.held_kibibytes() - began[0] < 2048)
