"""Rules, against the sets of texts that they stand for."""

import itertools
import json
import random
from fractions import Fraction

import pytest

from grammar_probe import JSON, JSON_ANY, MAY_END, MAY_GO_ON, REFUSED, UNBOUNDED, GrammarError


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds}


def finite_rule(rng, depth):
    """A rule and all its texts."""
    if depth == 0:
        texts = ["".join(rng.choices("ab", k=rng.randrange(3))) for _ in range(rng.randint(1, 3))]
        return ["choice", *texts], set(texts)
    kind = rng.choice(["sequence", "choice", "repeat", "both", "except"])
    (a, of_a), (b, of_b) = finite_rule(rng, depth - 1), finite_rule(rng, rng.randrange(depth))
    if kind != "repeat":
        texts = {"sequence": joined, "choice": set.union, "both": set.intersection, "except": set.difference}
        return [kind, a, b], texts[kind](of_a, of_b)
    low, high = sorted(rng.choices(range(4 if len(of_b) < 12 else 2), k=2))
    powers = list(itertools.accumulate([of_b] * high, joined, initial={""}))
    return ["repeat", b, low, high], set().union(*powers[low:])


def test_a_text_may_go_on_only_if_it_can_be_finished(matcher):
    rng = random.Random(1)
    tried = ["".join(letters) for length in range(7) for letters in itertools.product("ab", repeat=length)]
    empty = 0
    for _ in range(400):
        rule, texts = finite_rule(rng, 4)
        if not texts:
            empty += 1
            with pytest.raises(GrammarError, match="no text can match"):
                matcher.start(rule)
            continue
        matcher.start(rule)
        starts = {text[:length] for text in texts for length in range(7)}
        assert matcher.match(tried) == [(text in starts) + (text in texts) for text in tried], rule
    assert 10 < empty < 200


def test_a_choice_of_many_texts(matcher):
    rng = random.Random(5)
    tried = ["".join(letters) for length in range(8) for letters in itertools.product("ab", repeat=length)]
    for start in ("", "é" * 40):
        texts = {start + text for text in rng.sample(tried, 100)}
        matcher.start(["choice", *sorted(texts), *sorted(texts)[:20]])
        expected = [
            any(t.startswith(start + text) for t in texts) + (start + text in texts) for text in tried
        ]
        assert matcher.match([start + text for text in tried]) == expected


NESTED = ["recursive", ["sequence", "[", ["repeat", ["self"], 0, UNBOUNDED], "]"]]


def test_recursion(matcher):
    tried = ["".join(signs) for length in range(1, 11) for signs in itertools.product("[]", repeat=length)]

    def verdict(text):
        *inner, last = itertools.accumulate(1 if sign == "[" else -1 for sign in text)
        return REFUSED if min(inner, default=1) <= 0 or last < 0 else MAY_GO_ON if last else MAY_END

    matcher.start(NESTED)
    assert matcher.match(tried) == [verdict(text) for text in tried]
    assert matcher.match(["[" * 50_000 + "]" * 50_000]) == [MAY_END]


def test_a_rule_without_a_finite_text_is_never_entered(matcher):
    endless = ["recursive", ["sequence", "a", ["self"]]]
    matcher.start(["choice", ["sequence", "x", endless], ["recursive", ["choice", ["self"], "b"]]])
    assert matcher.match(["x", "b", "bb"]) == [REFUSED, MAY_END, REFUSED]
    with pytest.raises(GrammarError, match="no text can match"):
        matcher.start(endless)


def test_readings_that_part_only_at_their_ends_do_not_multiply(matcher):
    matcher.start(["recursive", ["choice", "0", *(["sequence", "(", ["self"], end] for end in ")]}")]])
    assert matcher.match(["(" * 300 + "0" + ")]}" * 100, "(" * 300 + "0" + ")" * 301]) == [MAY_END, REFUSED]


def test_large_counts(matcher):
    matcher.start(["both", ["regex", "(?s).{99999,100000}"], ["search", "é"]])
    texts = ["é" * count for count in (99_998, 99_999, 100_000, 100_001)]
    assert matcher.match(texts) == [MAY_GO_ON, MAY_END, MAY_END, REFUSED]


def test_counts_that_can_be_reached_in_many_ways(matcher):
    matcher.start(["regex", r"(\w+ ?){1,20000}"])
    assert matcher.match(["word " * 20_000, "word " * 20_000 + "a"]) == [MAY_END, REFUSED]


@pytest.mark.parametrize("step", ["1", "7", "0.25", "0.001", "2.5", "86400", "0.03"])
def test_multiples(matcher, step):
    decimals = len(step.partition(".")[2])
    number = ["regex", r"-?[0-9]{1,6}(\.[0-9]{1,4})?"]
    matcher.start(["both", number, ["multiple", int(step.replace(".", "")), decimals]])
    rng = random.Random(step)
    values = [rng.randint(-11, 11) * Fraction(step) / rng.choice([1, 1, 2, 10]) for _ in range(300)]
    texts = [f"{float(value):.{rng.randrange(5)}f}" for value in values]
    expected = [Fraction(text) % Fraction(step) == 0 for text in texts]
    assert [result == MAY_END for result in matcher.match(texts)] == expected
    assert any(expected)


@pytest.mark.parametrize(("divisor", "decimals"), [(777, 0), (125, 1), (3333, 2)])
def test_digits_may_go_on_only_towards_a_multiple(matcher, divisor, decimals):
    matcher.start(["both", ["regex", r"\d{1,3}(\.\d)?"], ["multiple", divisor, decimals]])
    wholes = [f"{number:0{width}}" for width in (1, 2, 3) for number in range(10**width)]
    tried = wholes + [f"{whole}.{digit}" for whole in wholes for digit in range(10)]
    texts = {text for text in tried if Fraction(text) * 10**decimals % divisor == 0}
    starts = {text[:length] for text in texts for length in range(6)}
    assert matcher.match(tried) == [(text in starts) + (text in texts) for text in tried]


def test_text_without_a_marker(matcher):
    texts = ["é<</a", "é<</a>", "</a></a>", "</a>x"]
    matcher.start(["without", "</a>"])
    assert matcher.match(texts) == [MAY_END, REFUSED, REFUSED, REFUSED]


def test_only_valid_utf8_matches(matcher):
    edges = [
        0x00,
        0x7F,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC1,
        0xC2,
        0xE0,
        0xED,
        0xEF,
        0xF0,
        0xF4,
        0xF5,
        0xFF,
    ]
    texts = [bytes(start) + b"\x80" * rest for start in itertools.product(edges, edges) for rest in range(3)]
    matcher.start(["regex", "(?s).*"])
    valid = [text.decode(errors="ignore").encode() == text for text in texts]
    assert [result == MAY_END for result in matcher.match(texts)] == valid


def test_characters_as_json_spells_them(matcher):
    rng = random.Random(2)
    edges = [0, 8, 10, 0x1F, 0x22, 0x2F, 0x5C, 0x7F, 0x7FF, 0xABC, 0xD7FE, 0xE001, 0xFFFF, 0x103FF, 0x10FFFE]
    codes = sorted({max(edge + step, 0) for edge in edges for step in (-1, 0, 1)})
    for _ in range(30):
        low, high = sorted(rng.choices(codes, k=2))
        inside = [low <= code <= high for code in codes]
        shortest = [json.dumps(chr(code), ensure_ascii=False)[1:-1] for code in codes]
        units = [chr(code).encode("utf-16-be").hex(" ", 2) for code in codes]
        escaped = ["".join(rf"\u{unit}" for unit in rng.choice([u, u.upper()]).split()) for u in units]
        pattern = rf"[\u{{{low:x}}}-\u{{{high:x}}}]"
        matcher.start(["regex", pattern, JSON_ANY])
        assert [result == MAY_END for result in matcher.match(shortest + escaped)] == inside * 2
        matcher.start(["regex", pattern, JSON])
        same = [is_inside and a == b for is_inside, a, b in zip(inside, shortest, escaped, strict=True)]
        assert [result == MAY_END for result in matcher.match(shortest + escaped)] == inside + same
    matcher.start(["regex", "(?s).", JSON_ANY])
    assert matcher.match([r"\/", '"', "\n", r"\udc00", r"\ud800a"]) == [MAY_END] + [REFUSED] * 4


@pytest.mark.unsanitized
def test_hard_grammars_meet_a_limit(matcher):
    same = ["regex", "[ab]*a[ab]{40}"]
    with pytest.raises(GrammarError, match="too much work to compile"):
        matcher.start(["except", same, ["regex", "[ab]*a[ab]{20}[ab]{20}"]])
    matcher.start(["recursive", ["choice", ["sequence", ["self"], "a"], "b"]])
    with pytest.raises(GrammarError, match="too much work for one token"):
        matcher.match(["ba"])
