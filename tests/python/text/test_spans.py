"""Where tokens stand in a text, against the offsets of the `tokenizers` package."""

import pytest
from tokenizers import AddedToken

from text_probe import ADD_SPECIAL, PARSE_SPECIAL, Probe
from vocabularies import ADDED, CONTROLS, KINDS, random_texts, train

# Marks out of order, characters that NFC takes apart or replaces, and marks that compose past another.
UNSTABLE = [
    "\u0307\u0323",
    "\u0301",
    "\u0344",
    "\u0958",
    "\u212b",
    "\u1e69",
    "\u0f73",
    "\u1161",
    "s",
    "\u0327",
]


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


def assert_same_spans(probe, reference, texts):
    for text in texts:
        encoded = reference.encode(text)
        in_bytes = [[len(text[:place].encode()) for place in pair] for pair in encoded.offsets]
        expected = [(token, *pair) for token, pair in zip(encoded.ids, in_bytes, strict=True)]
        assert probe.spans(text, ADD_SPECIAL | PARSE_SPECIAL) == expected, ascii(text)


@pytest.mark.parametrize("kind", KINDS)
def test_spans_of_each_kind(probe, tmp_path, kind):
    reference = train(kind, tmp_path)
    probe.open(tmp_path)
    assert_same_spans(probe, reference, random_texts(6, 150, [CONTROLS[2], *ADDED]))


def test_spans_under_nfc(probe, tmp_path):
    reference = train("qwen2", tmp_path)
    reference.add_tokens([AddedToken("\u1e69", normalized=True)])
    reference.save(str(tmp_path / "tokenizer.json"))
    probe.open(tmp_path)
    assert_same_spans(probe, reference, random_texts(7, 500, UNSTABLE * 8))


def test_control_tokens_can_be_kept_in_the_text(probe, tmp_path):
    train("gpt-2", tmp_path)
    probe.open(tmp_path)
    ids = probe.encode("<|user|>naïve<|end|>")
    assert (probe.decode(ids), probe.decode(ids, special=True)) == ("naïve", "<|user|>naïve<|end|>")
