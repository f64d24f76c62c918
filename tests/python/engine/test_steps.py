"""What goes into each of a batcher's steps: forced tokens, and the shares of long and short requests."""

import collections
import contextlib
import ctypes
import random
import re

import pytest

from conftest import present
from nibble import Model
from nibble import _native as native
from nibble._native import CancelledError, Handle, library
from nibble._prompts import c_prompt
from nibble._settings import c_options

LIMERICK = "There was a young model from Kent, whose tokens were all forced and spent"
PATTERN = f"[a-z]{{3}}{LIMERICK}[0-9]{{2}}{LIMERICK}"


class Batcher:
    """Notes each request's tokens, and the step that gave each."""

    def __init__(self, model, **options):
        self.model, self.steps = model, 0
        sizes = native.SessionOptions(**options)
        self.handle = Handle.create(library.nb_batcher_create, library.nb_batcher_free, model._handle, sizes)
        self.tokens, self.steps_of = collections.defaultdict(list), collections.defaultdict(list)
        self.texts, self.finishes = collections.defaultdict(str), {}
        self.on_event = native.OnEvent(self.hear)

    def hear(self, user, event):
        piece = None if event.contents.status else event.contents.piece.contents
        if piece:
            self.tokens[user].append(piece.token)
            self.steps_of[user].append(self.steps)
            self.texts[user] += native.from_c_text(piece.text)
        if not piece or piece.finish:
            self.finishes[user] = piece.finish if piece else "error"

    def add(self, user, prompt, max_tokens, *, logprobs=False, group=None, ignore_eos=False, **settings):
        options = c_options(self.model._handle, max_tokens, {"seed": 1, "temperature": 1} | settings)
        options.ignore_eos = ignore_eos
        request = native.Request(on_event=self.on_event, user=user, logprobs=logprobs, group=group)
        library.nb_batcher_add(self.handle, c_prompt(prompt, False, None), options, request)

    def step(self):
        self.steps += 1
        return library.nb_batcher_step(self.handle)

    def run(self):
        while self.step():
            assert self.steps < 10_000


@pytest.fixture(scope="module")
def model(endless):
    with Model(endless, "cpu", type="keep", threads=1) as model:
        yield model


def ids(count, seed=0):
    return random.Random(seed).choices(range(2, 200), k=count)


@pytest.mark.parametrize("device", ["cpu", "cuda", pytest.param("webgpu", marks=pytest.mark.unsanitized)])
def test_forced_tokens_share_steps_and_logprobs_change_none(tiny, device):
    with Model(tiny, present(device), type="keep") as model:
        batcher = Batcher(model)
        batcher.add(1, "hi", 500, regex=PATTERN)
        batcher.run()
        assert re.fullmatch(PATTERN, batcher.texts[1])
        assert batcher.steps_of[1][-1] <= 14 < len(batcher.tokens[1]) / 8
        assert "".join(model.generate("hi", regex=PATTERN, seed=1, temperature=1)) == batcher.texts[1]
        if device == "cpu":
            batcher.add(2, "hi", 500, regex=PATTERN, logprobs=True)
            batcher.run()
            assert batcher.tokens[2] == batcher.tokens[1]


@pytest.mark.parametrize("limit", [1, 4, 5, 20, 36, 37, 38])
def test_forced_tokens_stop_at_either_limit(model, limit):
    whole, cut = Batcher(model), Batcher(model, context=10 + limit - 1)
    whole.add(1, ids(10), 500, regex=PATTERN)
    whole.add(2, ids(10), limit, regex=PATTERN)
    cut.add(3, ids(10), 500, regex=PATTERN)
    whole.run()
    cut.run()
    assert whole.tokens[2] == cut.tokens[3] == whole.tokens[1][:limit]
    assert (whole.finishes[2], cut.finishes[3]) == (3, 4)


@pytest.mark.parametrize(("length", "steps"), [(10, 1), (64, 1), (200, 1), (500, 2)])
def test_a_short_prompt_is_read_at_once_behind_long_ones(model, length, steps):
    batcher = Batcher(model, context=8000, cache_tokens=32_000)
    for user in (1, 2, 3):
        batcher.add(user, ids(4000, user), 1)
    batcher.step()
    batcher.add(4, ids(length), 1)
    for _ in range(steps):
        batcher.step()
    assert list(batcher.finishes) == [4]


def test_the_next_turn_of_a_long_chat_counts_as_short(model):
    batcher = Batcher(model, context=4000, cache_tokens=16_000)
    batcher.add(1, ids(2000), 1)
    batcher.run()
    batcher.add(2, ids(3000, 2), 1)
    batcher.step()
    batcher.add(3, ids(2000) + ids(20, 3), 1)
    batcher.step()
    assert list(batcher.finishes) == [1, 3]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(model):
    batcher = Batcher(model, context=2000, cache_tokens=8000, batch=128)
    batcher.add(1, ids(20 * 32), 1)  # a step has at least 64 spare tokens, and the oldest gets half
    for user in range(2, 42, 2):
        batcher.add(user, ids(100, user), 1)
        batcher.add(user + 1, ids(100, user + 1), 1)
        batcher.step()
    assert 1 in batcher.finishes


def test_a_group_shares_the_sequences_with_another(model):
    batcher = Batcher(model, sequences=8)
    for user in range(1, 21):
        batcher.add(user, ids(4), 100, group=1, ignore_eos=True)
    batcher.step()
    for user in range(21, 41):
        batcher.add(user, ids(4), 100, group=2, ignore_eos=True)
    batcher.step()
    assert [user for user, steps in batcher.steps_of.items() if steps[-1] == 2] == [
        1,
        2,
        3,
        4,
        21,
        22,
        23,
        24,
    ]


@pytest.mark.parametrize("limit", [2, 500])
def test_short_answers_borrow_up_to_a_quarter_of_the_sequences(model, limit):
    batcher = Batcher(model, sequences=8)
    for user in range(1, 9):
        batcher.add(user, ids(4), 100, ignore_eos=True)
    batcher.step()
    for user in range(11, 15):
        batcher.add(user, ids(4), limit, regex="[a-c]")
    batcher.run()
    assert [batcher.steps_of[user] for user in range(11, 15)] == [[2, 3], [2, 3], [4, 5], [4, 5]]
    assert batcher.steps_of[6][:3] == [1, 2, 3] and batcher.steps_of[7][:3] == [1, 6, 7]
    assert batcher.tokens[7] == batcher.tokens[6]


def test_a_guest_that_goes_on_gives_way_to_the_next(model):
    batcher = Batcher(model, sequences=4)
    for user in range(1, 5):
        batcher.add(user, ids(4), 300, ignore_eos=True)
    batcher.step()
    for user in (5, 6):
        batcher.add(user, ids(4), 300, ignore_eos=True)
    batcher.run()
    assert batcher.steps_of[3] == list(range(1, 301))
    assert batcher.steps_of[5][:65] == [*range(2, 66), 301] and batcher.steps_of[6][0] == 66


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_ends_and_gives_what_each_gives_alone(model, seed):
    """The cache holds one context, so requests keep losing their pages."""
    rng = random.Random(seed)
    crowd = Batcher(model, context=400, cache_tokens=400, sequences=4, batch=rng.choice([16, 100]))
    alone = Batcher(model, context=400)
    for user in range(1, 25):
        prompt = ids(rng.choice([3, 40, 150, 330]), rng.randrange(3)) + ids(5, user)
        settings = rng.choice([{"ignore_eos": True}, {"regex": PATTERN}, {"frequency_penalty": 1}])
        limit = rng.choice([1, 10, 65])
        crowd.add(user, prompt, limit, group=rng.choice([None, 1, 1, 2]), **settings)
        alone.add(user, prompt, limit, **settings)
        alone.run()
        for _ in range(rng.choice([0, 0, 5])):
            crowd.step()
    crowd.run()
    assert crowd.tokens == alone.tokens and "error" not in crowd.finishes.values()


def test_cancelling_a_session_ends_its_generation_but_no_later_call(model):
    library.nb_session_cancel.argtypes, library.nb_session_cancel.restype = [ctypes.c_void_p], None
    options, piece = native.GenerateOptions(ignore_eos=True), ctypes.POINTER(native.Piece)()
    with model._session() as session:
        for _ in range(2):
            start = (library.nb_generation_create, library.nb_generation_free, session)
            with contextlib.ExitStack() as stack:
                generation = Handle.create(*start, c_prompt(ids(5), False, None), options)
                stack.callback(generation.free)
                for _ in range(3):
                    library.nb_generation_next(generation, piece)
                library.nb_session_cancel(session)
                with pytest.raises(CancelledError):
                    library.nb_generation_next(generation, piece)
