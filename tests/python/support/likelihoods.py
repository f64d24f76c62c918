"""The definition of a choice's probability, worked out with transformers."""

import functools
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

import llamas


class Scores(NamedTuple):
    tokens: list
    probabilities: np.ndarray
    logprobs: np.ndarray
    masses: np.ndarray


@functools.lru_cache(maxsize=2)
def load(folder):
    return llamas.load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))


def shared_length(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def defined(folder, prompt, choices):
    model, tokenizer = load(folder)
    alone = tokenizer.encode(prompt).ids
    texts = [tokenizer.encode(prompt + choice).ids for choice in choices]
    own_starts = [shared_length(alone, ids) for ids in texts]
    start = min(own_starts)

    def logprobs_from_start(ids):
        rows = llamas.logits_of(model, ids)[start - 1 : -1].astype(np.float64)
        return rows[np.arange(len(rows)), ids[start:]] - np.logaddexp.reduce(rows, 1)

    each_token = [logprobs_from_start(ids) for ids in texts]
    likelihoods = np.exp([logprobs.sum() for logprobs in each_token])
    masses = likelihoods.copy()
    for ids, likelihood in zip(texts, likelihoods, strict=True):
        extended = [
            i for i, other in enumerate(texts) if len(other) < len(ids) and ids[: len(other)] == other
        ]
        if extended:
            masses[max(extended, key=lambda i: len(texts[i]))] -= likelihood
    lent = np.exp(logprobs_from_start(alone[: max(own_starts)]).sum())
    return Scores(
        [ids[own:] for ids, own in zip(texts, own_starts, strict=True)],
        masses / masses.sum(),
        np.array(
            [logprobs[own - start :].sum() for logprobs, own in zip(each_token, own_starts, strict=True)]
        ),
        masses / max(lent, masses.sum()),
    )


def spellings(label, spaces=("", " ")):
    word = label.removeprefix(" ")
    return list(
        dict.fromkeys(space + first + word[1:] for space in spaces for first in word[0] + word[0].swapcase())
    )


def defined_labels(folder, prompt, labels):
    """Each label's mass, over its spellings. No spelling may belong to two labels."""
    groups = [spellings(label) for label in labels]
    prompt = prompt.removesuffix(" ")
    masses = iter(defined(folder, prompt, [text for group in groups for text in group]).masses)
    return np.array([sum(next(masses) for _ in group) for group in groups])


VERY = ["very good", "very bad", "very"]
CHAT = "<s>user\nhi<|im_end|>\n<s>assistant\n"


def check(model, prompt, choices, expected, raw=True, tolerance=0.02):
    for exact in (False, True):
        scores = model.score(prompt, choices, raw=raw, exact=exact)
        assert [score.tokens for score in scores] == expected.tokens
        probabilities = [score.probability for score in scores]
        np.testing.assert_allclose(
            np.log(probabilities), np.log(expected.probabilities), atol=tolerance, rtol=1e-3
        )
    np.testing.assert_allclose(
        [score.logprob for score in scores], expected.logprobs, atol=tolerance, rtol=1e-3
    )
    masses = [score.mass for score in scores]
    np.testing.assert_allclose(np.log(masses), np.log(expected.masses), atol=tolerance, rtol=1e-3)
