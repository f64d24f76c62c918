"""Masks, against trying each token's bytes in turn, and forced tokens."""

import random

import pytest

from grammar_probe import JSON, JSON_ANY, MAY_END, UNBOUNDED, GrammarError, GrammarProbe


def quoted(rule):
    return ["sequence", '"', rule, '"']


def string(count):
    return quoted(["regex", f"(?s).{count}", JSON_ANY])


# Each is a rule, and a text whose masks are checked, at its end and one token later.
CASES = {
    "string": (["sequence", string("*"), ["regex", r",\s?|\}"]], b'"'),
    "short": (["sequence", string("{2,5}"), "}"], b'"a'),
    "longer": (string("{0,40}"), b'"'),
    "half a character": (string("{0,9}"), b'"\xe4'),
    "other keys": (quoted(["except", ["regex", "(?s).*", JSON], ["choice", "name", "names"]]), b'"na'),
    "pattern and length": (quoted(["both", ["search", "x", JSON], ["regex", "(?s).{0,4}", JSON]]), b'"'),
    "matched pattern": (quoted(["both", ["search", "x", JSON], ["regex", "(?s).{3,9}", JSON]]), b'"x'),
    "words": (["regex", r"([a-z]{1,6} ?){2}\d?"], b""),
    "counted class": (["regex", r"[^.e]{4,11}\.|[^.]{1,3}"], b"a"),
    "counted words": (["both", ["regex", r"(\S+ ){0,3}\S+"], ["regex", ".{0,40}"]], b"one tw"),
    "line": (["regex", r".{0,3}[a-z]{0,3}"], b""),
    "marker": (["sequence", ["without", "</"], "</p>"], b"<"),
}


@pytest.fixture(scope="module")
def spm(matcher, published):
    """Llama 2's vocabulary, which spells some bytes twice: as pieces and as fallbacks."""
    matcher.open(published / "ggml-vocab-llama-spm.gguf")
    return matcher


def by_brute_force(matcher, text):
    ends, *results = matcher.match([text] + [text + token for token in matcher.tokens])
    allowed = {token for token, result in enumerate(results) if result and matcher.tokens[token]}
    return allowed | set(matcher.enders if ends == MAY_END else [])


def bytewise(matcher, text):
    return [matcher.tokens.index(bytes([byte])) for byte in text]


@pytest.mark.parametrize("name", CASES)
def test_a_mask_has_just_the_tokens_that_can_follow(spm, name):
    rule, text = CASES[name]
    spm.start(rule)
    for _ in range(2):
        expected = by_brute_force(spm, text)
        assert spm.take(*bytewise(spm, text), spare_words=3)[0] == expected
        assert spm.take()[0] == expected  # from the cache
        text += spm.tokens[random.Random(name).choice(sorted(expected))]


def test_masks_that_differ_only_by_a_count(spm):
    """Each is made from the one before, up to the last character."""
    spm.start(["sequence", ["regex", "[^.e]{0,24}"], "e."])
    texts = [token.decode(errors="replace") for token in spm.tokens]
    plain = [token for token, text in enumerate(texts) if text and not set(text) & set(".e\ufffd")]
    step, allowed = bytewise(spm, b"abc"), spm.take()[0]
    for left in range(24, 0, -3):
        assert allowed.intersection(plain) == {token for token in plain if len(texts[token]) <= left}
        allowed = spm.take(*step)[0]


def test_a_first_space_may_be_dropped(spm):
    spm.start(["regex", "yes| no|"], drops_space=True)
    texts = ["yes", " yes", "  no", "", " ", " no", "  yes"]
    assert [result == MAY_END for result in spm.match(texts)] == [True] * 5 + [False] * 2
    assert spm.tokens.index(b" yes") in spm.take()[0]


def test_masks_stay_right_when_the_cache_is_dropped(spm):
    count = 40_000
    spm.start(["sequence", "[", ["repeat", ["sequence", string("{1}"), ","], 0, count], "]"])
    item = bytewise(spm, '"é",'.encode())
    at_first = spm.take(*bytewise(spm, b"["), *item[:1])[0]
    assert spm.take(*item[1:], *item * (count // 2), *item[:1])[0] == at_first
    allowed = spm.take(*item[1:], *item * (count // 2 - 2))[0]
    assert {spm.tokens[token] for token in allowed} == {b"]"}


def test_a_token_that_is_not_allowed_changes_nothing(spm):
    spm.start("ab")
    before = spm.take()
    for token in (*bytewise(spm, b"b\xff"), *spm.enders, 1, -1, len(spm.tokens)):
        with pytest.raises(GrammarError, match="does not match"):
            spm.take(token)
    assert spm.take() == before


@pytest.fixture(scope="module")
def qwen(build_dir, published):
    """Its control tokens have no bytes, and its user-defined ones have."""
    with GrammarProbe(build_dir) as probe:
        probe.open(published / "ggml-vocab-qwen2.gguf")
        yield probe


def test_a_named_token_is_never_text(qwen):
    start, named, unnamed = 151644, 151646, 151647
    assert (qwen.tokens[start], qwen.tokens[named]) == (b"", b"[PAD151646]")
    text = ["regex", "(?s).*"]
    qwen.start(["sequence", ["token", start], text, ["token", start], ["token", named], text])
    assert qwen.take() == ({start}, [start])
    assert qwen.take(start)[0] & {start, named, unnamed, *qwen.enders} == {start, unnamed}
    assert qwen.take(start) == ({named}, [named])
    assert qwen.take(named)[0] & {start, named, *qwen.enders} == set(qwen.enders)


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        (["sequence", '{"first_name":', string("*")], ['{"', "first", "_name"]),  # as '":"' may go on
        ('{"age": 3}', ['{"', "age", '":', " ", "3", "}"]),
        (["regex", "the (cat|dog)"], ["the"]),
        (["regex", "orders?"], []),
        (["regex", "1[éè]"], ["1"]),
        (["repeat", "1", 2, UNBOUNDED], ["1", "1"]),
    ],
)
def test_forced_tokens_stop_before_what_could_merge(qwen, rule, pieces):
    qwen.start(rule)
    assert [qwen.tokens[token].decode() for token in qwen.take()[1]] == pieces


def test_forced_tokens_spell_the_text_though_the_tokenizer_normalizes(qwen):
    qwen.start("cafe\u0301")
    forced = qwen.take()[1]
    assert b"".join(qwen.tokens[token] for token in forced).decode() == "cafe\u0301"
    assert qwen.take(*forced) == (set(qwen.enders), [])


def test_forced_tokens_get_no_space_of_their_own(spm):
    spm.start("name is")
    assert [spm.tokens[token] for token in spm.take()[1]] == [b"name", b" is"]
