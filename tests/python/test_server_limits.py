"""The server's guards and limits, and clients that misbehave."""

import contextlib
import os
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamas
from serving import CHAT, LOOPBACK, TEXT, encoded, events_of, read_reply, serving, strict_json

LONG = 400_000  # tokens: minutes of work, even for the tiny model
ENDLESS = {"prompt": "a", "max_tokens": LONG, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "-c", LONG, "-b", 64, "-np", 1, "--queue", 1) as running:
        yield running


@pytest.mark.parametrize(
    ("options", "env"), [(("--api-key", "sesame"), {}), ((), {"NIBBLE_API_KEY": "sesame"})]
)
def test_the_key_guards_all_but_health_and_nothing_is_logged(tiny, options, env):
    with serving(tiny, *options, env=env) as server:
        for given in ("", "Bearer ", "Bearer sesam", "Bearer sesamesesame", "Bearer Sesame", "sesame"):
            for path, body in ((TEXT, SHORT), ("/metrics", None), ("/v1/models", None), ("/nothing", None)):
                error = server.refusal(path, body, 401, headers={"Authorization": given})
                assert error["code"] == "invalid_api_key"
        assert server.send(TEXT, {"prompt": "private"}, {"Authorization": "Bearer sesame"})[0] == 200
        assert server.send("/health")[0] == 200
        assert len(server.output().splitlines()) == 1 and "sesame" not in server.output()


def test_cors_headers_come_only_when_asked_for(server, tiny):
    origin = {"Origin": "http://page.invalid"}
    for method, status in (("POST", 200), ("OPTIONS", 405)):
        got, headers, _ = server.send(TEXT, SHORT, origin, method)
        assert got == status and "access-control" not in str(headers).lower()
    with serving(tiny, "--cors", origin["Origin"], "--api-key", "k") as asked:
        status, headers, _ = asked.send(TEXT, None, origin, "OPTIONS")
        assert status == 200 and "Authorization" in headers["Access-Control-Allow-Headers"]
        status, headers, _ = asked.send(TEXT, SHORT, origin)
        assert (status, headers["Access-Control-Allow-Origin"]) == (401, origin["Origin"])


def test_wrong_usage_and_a_port_in_use_are_told(cli, server, tiny):
    for options in (("--api-key", ""), ("--port", 65536), ("-np", 0), ("--cors", "a b")):
        assert cli("serve", tiny, "--port", 0, *options).returncode == 2
    done = cli("serve", tiny, "--port", server.port)
    assert done.returncode == 1 and f"{LOOPBACK}, port {server.port}" in done.stderr
    done = cli("serve", tiny, "--port", 0, "--type", "keep", "-c", 100, "--cache-tokens", 99)
    assert done.returncode == 1 and "99" in done.stderr


def test_bodies_past_the_limits_are_refused(server):
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"seed": 1e999}'):
        assert "JSON" in server.refusal(TEXT, body)["message"]
    assert "deep" in server.refusal(TEXT, b"[" * 100_000)["message"]
    assert "values" in server.refusal(TEXT, {"prompt": [1] * 2**20})["message"]
    assert server.complete('\\"' + "[" * 100, max_tokens=1)["usage"]["prompt_tokens"] == 102
    with server.connect(
        b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 8388609\r\n\r\n"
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


def test_connections_are_limited_and_idle_ones_closed_but_not_those_that_wait(tiny):
    with serving(tiny, "-c", LONG, "-np", 1, "--connections", 5, "--timeout", 1) as server:
        with contextlib.ExitStack() as stack:
            running = stack.enter_context(server.connect(encoded(TEXT, ENDLESS)))
            server.wait_for(lambda now: now["running"] == 1)
            time.sleep(0.1)  # for that connection to be let go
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


def test_sigterm_lets_running_requests_finish(tiny):
    with (
        serving(tiny, "-c", LONG, "-np", 1) as server,
        server.connect(encoded(TEXT, ENDLESS)) as running,
    ):
        server.wait_for(lambda now: now["running"] == 1)
        with server.connect(encoded(TEXT, ENDLESS | {"max_tokens": 500})) as waiting:
            server.wait_for(lambda now: now["in_flight"] == 2)
            server.process.terminate()
            while server.send("/health")[0] == 200:
                time.sleep(0.005)
            assert "stopping" in server.refusal(TEXT, SHORT, 503)["message"]
            running.close()
            assert strict_json(read_reply(waiting)[1])["usage"]["completion_tokens"] == 500
        assert server.process.wait(30) == 0


@pytest.mark.unsanitized
def test_prompt_logprobs_take_memory_for_a_chunk(tmp_path):
    vocabulary, length = 50_000, 2000  # all the logits would take 400 MB
    folder = llamas.save(tmp_path, llamas.random_llama(vocab_size=vocabulary), llamas.small_tokenizer())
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
    with serving(tiny, "-np", 8, "--cache-tokens", 1024) as server, ThreadPoolExecutor(16) as pool:
        expected = [essence(body, server.send(path, body)[2]) for path, body in mixed_requests()]

        def run(seeds):
            list(pool.map(lambda seed: act(server, expected, seed), seeds))
            server.wait_for(lambda now: now["in_flight"] == 0)
            time.sleep(1.3)  # a quiet server gives freed memory back
            return server.kibibytes("VmRSS"), len(os.listdir(f"/proc/{server.process.pid}/fd"))

        began, ended = run(range(count, count + 300)), run(range(count))
        print(f"KiB and descriptors: {began} after warming up, {ended} after {count} more requests")
        assert ended[1] == began[1]
        if "-fsanitize" not in (build_dir / "compile_commands.json").read_text():
            assert ended[0] - began[0] < 2048
