"""Requests share one budget of memory, and a server that is short of memory says 503."""

import collections
import contextlib
import json
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from running import wait_until
from serving import CHAT, TEXT, encoded, read_reply, serving, strict_json

SHORT = {"prompt": "a", "max_tokens": 2}


def padded(megabytes):
    return SHORT | {"note": "x" * (megabytes << 20)}


def test_bodies_in_flight_share_a_budget_that_spares_small_requests(tiny):
    with serving(tiny, "-t", 1, "--request-memory", 0.002) as server:
        assert server.send(TEXT, padded(3))[0] == 200  # alone, it may pass the budget
        wait_until(lambda: server.metrics()["request_memory_bytes"] == 0)  # it is freed after the reply
        data = encoded(TEXT, padded(3))
        with server.connect(data[:-1]) as unfinished:
            wait_until(lambda: server.metrics()["request_memory_bytes"] >= 1_500_000)
            status, headers, refusal = server.send(TEXT, padded(1))
            assert (status, headers["Retry-After"]) == (503, "1") and b"--request-memory" in refusal
            for path, body in (  # what is made from a body counts too
                ("/tokenize", {"content": "a" * 100_000}),
                (CHAT, {"messages": [{"role": "user", "content": "a" * 100_000}]}),
                ("/v1/rerank", {"query": "a" * 100_000, "documents": ["a"]}),
                (TEXT, SHORT | {"json_schema": {"enum": list(range(15_000))}}),
                (TEXT, SHORT | {"n": 128, "max_tokens": 4, "logprobs": 20, "ignore_eos": True}),
            ):
                server.refusal(path, body, 503)
            assert server.ask(TEXT, **SHORT, stream=True)
            unfinished.sendall(data[-1:])
            assert read_reply(unfinished)[0] == 200
        wait_until(lambda: server.metrics()["request_memory_bytes"] == 0)


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("path", "body", "answered"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "very good " * 200_000}]}, 400),
        ("/tokenize", {"content": "s" * 1_000_000}, 200),
    ],
    ids=["chats", "tokenizing"],
)
def test_many_large_requests_stay_within_the_budget(tiny, path, body, answered):
    """With no budget, each would take over 30 MB."""
    data = json.dumps(body)
    with serving(tiny, "-t", 1, "--request-memory", 0.064) as server, ThreadPoolExecutor(16) as pool:
        before = server.kibibytes("VmHWM")
        assert set(pool.map(lambda _: server.send(path, data)[0], range(16))) <= {answered, 503}
        wait_until(lambda: server.metrics()["request_memory_bytes"] == 0)
        assert server.send(path, data)[0] == answered
        assert server.kibibytes("VmHWM") - before < 80_000


@pytest.mark.unsanitized
def test_a_connection_that_can_have_no_thread_gets_a_503(tiny):
    """The address space has room for a few threads' stacks. Each client sends its request only when all have
    connected, so a socket that was simply closed would be reset."""
    limits = ["prlimit", f"--as={64 << 30}:unlimited", f"--stack={8 << 20}"]
    with serving(tiny, "-t", 1, prefix=limits) as server, contextlib.ExitStack() as stack:
        assert server.send(TEXT, SHORT)[0] == 200
        room = (server.kibibytes("VmSize") << 10) + (36 << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
        connections = [stack.enter_context(server.connect()) for _ in range(200)]
        server.wait_for_connections(200)
        statuses = collections.Counter()
        for connection in connections:
            connection.sendall(encoded(TEXT, SHORT | {"note": "x" * 100_000}))
            status, data = read_reply(connection)
            statuses[status] += 1
            assert status == 200 or "try again" in strict_json(data)["error"]["message"]
        assert set(statuses) == {200, 503}, statuses
        stack.close()
        server.wait_for_connections(0)
        assert server.send(TEXT, SHORT)[0] == 200
