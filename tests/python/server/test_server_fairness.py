"""A short request is answered beside any long one. Each long one here would take minutes."""

import pytest

from serving import CHAT, TEXT, encoded, serving

CHOOSE, EMBED = "/v1/choose", "/v1/embeddings"
CONTEXT = 400_000
SEQUENCES = 4
ENDLESS = {"prompt": [5], "max_tokens": CONTEXT // 2, "ignore_eos": True}
LONG_REQUESTS = {
    "a prompt that needs every page": (TEXT, {"prompt": [5] * CONTEXT}),
    "a text that needs every page": (EMBED, {"input": "x" * (CONTEXT - 1)}),
    "choosing that needs every page": (CHOOSE, {"prompt": "x" * (CONTEXT - 9), "choices": ["a", "b"]}),
    "many texts": (EMBED, {"input": [f"{row}" + "x" * 20_000 for row in range(200)]}),
    "many branches": (CHOOSE, {"prompt": "a", "choices": [f"{i} " + "x" * 20_000 for i in range(200)]}),
    "more answers than sequences": (TEXT, ENDLESS | {"n": 3 * SEQUENCES}),
}
SHORT_REQUESTS = [
    (TEXT, {"prompt": "a", "max_tokens": 3, "temperature": 0}),
    (TEXT, {"prompt": "b" * 1000, "max_tokens": 1, "temperature": 0, "n": 2}),
    (CHAT, {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "temperature": 0}),
    (CHOOSE, {"prompt": "a", "choices": ["b c", "d e", "f"]}),
    (EMBED, {"input": ["a b", "a c", "d"]}),
]


@pytest.fixture(scope="module")
def server(endless):
    room = ("-c", CONTEXT, "--cache-tokens", CONTEXT, "-np", SEQUENCES, "-b", 128, "-t", 1)
    with serving(endless, *room, "--pooling", "last") as running:
        yield running


def short_results(server):
    replies = [server.ask(path, **body) for path, body in SHORT_REQUESTS]
    return [reply.get("choices") or reply["data"] for reply in replies]


def start(server, path, body):
    """Returns once the request has had steps."""
    steps = server.wait_for(lambda now: now["in_flight"] == 0)["steps_total"]
    connection = server.connect(encoded(path, body))
    server.wait_for(lambda now: now["steps_total"] > steps + 3)
    return connection


@pytest.mark.parametrize("name", LONG_REQUESTS)
def test_short_requests_pass_a_long_one_and_get_the_same_results(server, name):
    alone = short_results(server)
    with start(server, *LONG_REQUESTS[name]):
        assert short_results(server) == alone
        assert server.metrics()["in_flight"] > 0


def test_short_requests_pass_a_prompt_that_waits_for_pages(server):
    with start(server, TEXT, ENDLESS):
        generated = server.metrics()["generated_tokens_total"]
        server.wait_for(lambda now: now["generated_tokens_total"] > generated + 500)  # past the spare pages
        with server.connect(encoded(TEXT, {"prompt": [6] * (CONTEXT - 10)})):
            steps = server.wait_for(lambda now: now["in_flight"] == 2)["steps_total"]
            server.wait_for(lambda now: now["steps_total"] > steps + 100 and now["running"] == 1)
            short_results(server)
            server.wait_for(lambda now: now["in_flight"] == 2)
