"""Models that cannot cut their state back, or that forget past a window, still reuse what they have read."""

import random
from itertools import pairwise

import pytest

import families
import llamas
from nibble import Model
from serving import CHAT, serving

INTERVAL, PAGE, CONTEXT = 256, 32, 8192
WORDS = range(2, 200)  # token ids
# As in Qwen's: the answer opens with reasoning, which is left out of the turns that follow.
DROPS_REASONING = llamas.CHATML + "{{ '<think>\n' }}"
TINY_BUDGET = {"gemma3": 1.7e-4, "qwen3_5": 3.3e-4}  # GB, for four snapshots


@pytest.fixture(scope="module", params=["gemma3", "qwen3_5"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def folder(variant, tmp_path_factory):
    model = families.build(variant, max_position_embeddings=CONTEXT)
    tokenizer = llamas.small_tokenizer(added=["<think>", "</think>"])
    return llamas.save(tmp_path_factory.mktemp(variant), model, tokenizer, DROPS_REASONING)


@pytest.fixture(scope="module")
def server(folder, device):
    with serving(folder, "-t", 1, device=device) as running:
        yield running


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt_tokens(reply):
    return reply["usage"]["prompt_tokens"]


def message(role, rng):
    return {"role": role, "content": "".join(rng.choices("abc xyz", k=rng.randint(5, 90)))}


def ask(server, chat, **fields):
    settings = {"max_tokens": 100, "ignore_eos": True, "temperature": 0, "logprobs": True}
    return server.ask(CHAT, messages=chat, **settings | fields)


def take_turn(server, chat, rng, **fields):
    chat.append(message("user", rng))
    reply = ask(server, chat, **fields)
    chat.append(message("assistant", rng))
    return reply


def assert_reads_only_the_last_exchange(replies):
    opening = len("\n<s>assistant\n<think>\n")
    for before, reply in pairwise(replies):
        assert prompt_tokens(before) - cached(reply) <= opening + PAGE


def test_a_chat_never_reads_its_history_again(server, device):
    rng, chat = random.Random(0), []
    replies = [take_turn(server, chat, rng) for _ in range(30)]
    assert_reads_only_the_last_exchange(replies)
    assert prompt_tokens(replies[-1]) > 3000
    if device == "cpu":
        assert ask(server, chat[:-1], cache_prompt=False)["choices"] == replies[-1]["choices"]

    for turn in (20, 3):  # an edit goes back to the end of the question before it
        edited = [*chat[: 2 * turn], message("user", rng)]
        reply = ask(server, edited)
        assert_reads_only_the_last_exchange([replies[turn - 1], reply])
        if device == "cpu":
            assert ask(server, edited, cache_prompt=False)["choices"] == reply["choices"]


def test_a_busy_chat_leaves_the_others_their_history(folder, variant):
    rng = random.Random(1)
    chats, replies = {name: [] for name in "abc"}, {name: [] for name in "abc"}
    with serving(folder, "-t", 1, "-np", 3, "--snapshot-memory", TINY_BUDGET[variant]) as server:
        for name in "abc" + "a" * 8 + "bcb" + "a" * 4 + "cb":
            replies[name].append(take_turn(server, chats[name], rng, max_tokens=300))
    for own in replies.values():
        assert_reads_only_the_last_exchange(own)


def test_more_chats_are_remembered_than_run_together(folder):
    rng = random.Random(3)
    chats, replies = [[] for _ in range(5)], [[] for _ in range(5)]
    with serving(folder, "-t", 1, "-np", 2) as server:
        for _ in range(3):
            for chat, own in zip(chats, replies, strict=True):
                own.append(take_turn(server, chat, rng, max_tokens=3, n=2))
            server.ask("/v1/choose", prompt="very good, ", choices=["abc", "abd", "ba"])
    for own in replies:
        assert_reads_only_the_last_exchange(own)


@pytest.mark.unsanitized
@pytest.mark.parametrize("ending", [5, 1500])
def test_requests_share_a_long_start(server, device, ending):
    rng = random.Random(ending)
    start = rng.choices(WORDS, k=4000)
    prompts = [start + rng.choices(WORDS, k=ending) for _ in range(20 if ending < PAGE else 4)]
    replies = [server.complete(prompt, max_tokens=3, logprobs=1) for prompt in prompts]
    assert cached(replies[0]) == 0
    assert cached(replies[1]) > 4000 - INTERVAL
    assert all(cached(reply) >= 4000 - PAGE for reply in replies[2:])
    if device == "cpu":
        alone = server.complete(prompts[-1], max_tokens=3, logprobs=1, cache_prompt=False)
        assert alone["choices"] == replies[-1]["choices"]


def test_with_no_room_for_a_snapshot_all_is_read_again(folder):
    rng, chat = random.Random(2), []
    with serving(folder, "--snapshot-memory", 1e-9) as server:
        replies = [take_turn(server, chat, rng) for _ in range(3)]
        assert [cached(reply) for reply in replies] == [0] * 3
    with serving(folder) as server:
        assert ask(server, chat[:-1])["choices"] == replies[-1]["choices"]


@pytest.mark.parametrize("snapshot_memory", [0, 1e-9])
def test_going_back_in_python_gives_the_same_scores(folder, snapshot_memory):
    start = "very good, " * 60
    prompts = [start + "yes", start + "no", start[:300] + "no", start + "no"]
    choices = ["a" * 80, "ab", "b" * 90, "ba"]

    def scores(model, prompt):
        return [score.logprob for score in model.score(prompt, choices, exact=True)]

    with Model(folder, "cpu", type="keep", snapshot_memory=snapshot_memory) as model:
        for prompt in prompts:
            with Model(folder, "cpu", type="keep") as fresh:
                assert scores(model, prompt) == scores(fresh, prompt)
