"""What one request may reuse of another's cached tokens, and so what it can learn of them."""

import itertools
import json
import random

import pytest

import llamas
from nibble import Model
from serving import CHAT, TEXT, encoded, serving

PAGE = 32
END = llamas.small_tokenizer().token_to_id(llamas.END)
RIGHT, WRONG = range(2, 200), 250  # token ids
SCOPE_FIELDS = ["user", "safety_identifier", "cache_salt", "prompt_cache_key"]


@pytest.fixture(scope="module")
def server(endless):
    with serving(endless, "-c", 400_000, "-np", 8, "--cache-tokens", 400_000, "-t", 1) as running:
        yield running


@pytest.fixture(scope="module")
def model(tiny):
    with Model(tiny, "cpu", type="keep") as opened:
        yield opened


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def reused(server, prompt, key="", **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    status, _, data = server.send(TEXT, body, {"Authorization": f"Bearer {key}"} if key else {})
    assert status == 200, data
    return cached(json.loads(data))


def test_a_shared_prefix_runs_once(server):
    prefix = random.Random(0).choices(RIGHT, k=600)
    assert reused(server, [*prefix, 5, 6]) == 0
    reused(server, "something else")
    assert reused(server, [*prefix, 5, 6]) == 601
    assert reused(server, [*prefix, 7]) == 576
    assert reused(server, [*prefix[:100], WRONG]) == 96


def test_nothing_crosses_a_scope(server):
    rng = random.Random(1)
    scopes = [{}, {"key": "a"}, {"key": "b"}, {"key": "a", "user": "a"}, {"user": ""}, {"user": "a\0b"}]
    scopes += [{field: value} for field in SCOPE_FIELDS for value in ("a", "ab")]
    scopes += [{"user": "a", "cache_salt": "b"}, {"user": "ab", "cache_salt": ""}, {"user": "a" * 100_000}]
    for first, second in itertools.permutations(scopes, 2):
        prompt = rng.choices(RIGHT, k=70)
        assert [reused(server, prompt, **scope) for scope in (first, second, first)] == [0, 0, 69]


@pytest.mark.parametrize(
    "header", ["x-api-key", "Api-Key", "x-goog-api-key", "Authorization", "Proxy-Authorization"]
)
def test_nothing_crosses_a_key_in_any_header(server, header):
    body = {"prompt": random.Random(header).choices(RIGHT, k=70), "max_tokens": 1}
    replies = [server.send(TEXT, body, {header: f"Basic {key}"})[2] for key in "aba"]
    assert [cached(json.loads(reply)) for reply in replies] == [0, 0, 69]


def test_cache_prompt_false_neither_takes_nor_leaves(server):
    prompt = random.Random(2).choices(RIGHT, k=70)
    assert [reused(server, prompt, cache_prompt=each) for each in (False, False, True, False)] == [0] * 4


@pytest.mark.parametrize("ending", [[], [WRONG], [END], [END, WRONG]], ids=str)
def test_a_guess_at_a_raw_prompt_is_confirmed_only_by_whole_pages(server, ending):
    """The guess may stop short of the secret, go astray, or fake the end of a message."""
    secret = random.Random(3).choices(RIGHT, k=70)
    for right in range(1, len(secret)):
        scope = {"user": f"{ending} {right}"}
        reused(server, secret, **scope)
        guess = secret[:right] + ending
        assert reused(server, guess, **scope) == min(right // PAGE * PAGE, len(guess) - 1)


def test_prompts_that_grow_a_token_at_a_time_leave_no_trail(server):
    secret = random.Random(4).choices(RIGHT, k=40)
    for length in range(1, len(secret) + 1):
        reused(server, secret[:length], user="typist")
    guesses = ([*secret[:right], WRONG] for right in range(len(secret), 0, -1))
    assert {reused(server, guess, user="typist") for guess in guesses} == {0, PAGE}


def test_a_guess_at_a_chat_is_confirmed_only_by_whole_messages_and_pages(server, model):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "My PIN is 4711, " * 3}]
    ids = list(map(int, model.tokenize(chat)))
    ends = {0, PAGE, 2 * PAGE, len(ids)} | {place + 1 for place, token in enumerate(ids) if token == END}
    assert len(ends) == 6
    for right in range(len(ids) + 1):
        server.ask(CHAT, messages=chat, max_tokens=1, user=f"chat {right}")
        expected = max(end for end in ends if end <= right)
        assert reused(server, [*ids[:right], WRONG], user=f"chat {right}") == expected


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A server whose every answer is "abcdefgh"."""
    tokenizer = llamas.small_tokenizer()
    llama = llamas.scripted_llama(tokenizer, dict(itertools.pairwise("Ċabcdefgh")))
    with serving(llamas.save(tmp_path_factory.mktemp("reciter"), llama, tokenizer)) as running:
        yield running


@pytest.mark.parametrize("max_tokens", [None, 6])
def test_a_chats_next_turn_reuses_its_answer_but_a_guess_at_that_answer_does_not(reciter, model, max_tokens):
    question = [{"role": "user", "content": "Hi"}]
    ids = list(map(int, model.tokenize(question)))

    def answer(user):
        return reciter.ask(CHAT, messages=question, temperature=0, max_tokens=max_tokens, user=user)

    first = answer(f"own {max_tokens}")
    said = first["choices"][0]["message"]
    assert said["content"] == "abcdefgh"[:max_tokens]
    second = reciter.ask(CHAT, messages=[*question, said, *question], user=f"own {max_tokens}")
    assert cached(second) == first["usage"]["total_tokens"] - 1  # the last token was never run

    for right in range(len(said["content"]) - 1):
        answer(f"{max_tokens} {right}")
        guess = [*ids, *map(int, model.tokenize(said["content"][:right])), WRONG]
        assert reused(reciter, guess, user=f"{max_tokens} {right}") == len(ids)


def test_a_request_in_flight_shares_no_more_than_a_finished_one(server):
    secret = random.Random(5).choices(RIGHT, k=50)
    body = {"prompt": secret, "max_tokens": 399_000, "ignore_eos": True, "user": "running"}
    before = server.metrics()["generated_tokens_total"]
    with server.connect(encoded(TEXT, body)):
        server.wait_for(lambda now: now["generated_tokens_total"] > before)
        assert reused(server, secret) == 0
        assert [reused(server, [*secret[:right], WRONG], user="running") for right in (45, 20)] == [PAGE, 0]
    server.wait_for(lambda now: now["in_flight"] == 0)
