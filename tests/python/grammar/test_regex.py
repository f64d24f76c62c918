"""Regular expressions, against Python's."""

import itertools
import json
import random
import re

import pytest

from grammar_probe import JSON, MAY_END, GrammarError

ATOMS = ["a", "a", "b", "é", '"', ".", "[ab]", "[^a]", r"\x61", "[a-é]", "()", "^", "$"]
COUNTS = ["", "", "", "", "*", "+", "?", "{2}", "{0,2}", "{2,}", "{1,3}?", "*?", "{0}"]
TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product('abé"', repeat=length)]


def random_pattern(rng, depth, repeated=False):
    def term():
        count = rng.choice(COUNTS)
        if depth == 0 or rng.random() < 0.6:
            atom = rng.choice(ATOMS)
            return atom if atom in "^$" else atom + count
        opener = rng.choice(["(", "(?:"] + ["(?=", "(?!"] * (not repeated and not count))
        return f"{opener}{random_pattern(rng, depth - 1, repeated or bool(count))}){count}"

    return "|".join(
        "".join(term() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2, 3]))
    )


def matches(matcher, rule, texts):
    try:
        matcher.start(rule)
    except GrammarError as error:
        if "no text can match" not in str(error):
            raise
        return [False] * len(texts)
    return [result == MAY_END for result in matcher.match(texts)]


def test_random_patterns(matcher):
    rng = random.Random(4)  # under some seeds, re backtracks for many seconds
    spelled = [json.dumps(text, ensure_ascii=False)[1:-1] for text in TEXTS]
    for _ in range(150):
        pattern = random_pattern(rng, 2)
        whole = [bool(re.fullmatch(pattern, text)) for text in TEXTS]
        assert matches(matcher, ["regex", pattern], TEXTS) == whole, pattern
        found = [bool(re.search(pattern, text)) for text in TEXTS]
        assert matches(matcher, ["search", pattern, JSON], spelled) == found, pattern


SINGLES = r"""\d \D \w \W \s \S [\s\S] [^\W\d] [\w-] []a] [^]a] [a\-c] [\b] \. \t|\n|\0|\012 \u00e9
\U0001F600 { a{,1} } ] (?P<name>a) \Aa\Z (?i)k (?i)[^k] (?i:[a-cé]) (?s). (?!\d)(?s:.) (?!\W)(?s:.) [+-/]"""


@pytest.mark.parametrize("pattern", SINGLES.split())
def test_a_character_matches_if_it_does_in_ascii_and_in_unicode(matcher, pattern):
    texts = [*map(chr, range(128)), *"\x85\xa0\u2003\u0663\u00b2\u212a\u4e2d\U0001f600"]
    expected = [all(re.fullmatch(pattern, text, flag) for flag in (re.ASCII, re.UNICODE)) for text in texts]
    assert matches(matcher, ["regex", pattern], texts) == expected


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Zoë中", "a1"),
        (r"^\p{Lu}\P{Lu}\pN[\p{gc=Sc}]$", "Éé²€", "ÉÉ²€"),
        (r"^\uD83D\uDE00\u{1F600}\cJ$", "😀😀\n", "😀😀J"),
        (r"^(?<year>[^])[]?$", "\n", "ab"),
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^(?i)é$", "É", "e"),
        (r"^a.b$", "a b", "a\u2028b"),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-.5", "-."),
        (r"^(?=.*[A-Z])(?=.*\d).{8,}$", "passw0rD", "passworD"),
        (r"^(\d{1,3}(\.|$)){4}$", "1.2.3.4", "1.2.3"),
    ],
)
def test_ecmascripts_syntax(matcher, pattern, good, bad):
    assert matches(matcher, ["search", pattern], [good, bad]) == [True, False]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", "a backreference"),
        (r"(?P<x>a)(?P=x)", "a backreference"),
        (r"(?<=a)b", "a lookbehind"),
        (r"\bword", "a word boundary"),
        (r"((?!ab).)*", "a lookahead within a repetition"),
        (r"a++", "a possessive quantifier"),
        (r"(?>a)", "an atomic group"),
        (r"\p{Greek}", "a Unicode property"),
        (r"[[:alpha:]]", "a POSIX class"),
        (r"(?m)a", "has (?m)"),
        (r"\Qa", r"has \Q"),
        (r"(a", "at byte 2: ( is not closed"),
        (r"a)", ") closes no group"),
        (r"[a", "[ is not closed"),
        (r"[b-a]", "a range runs backwards"),
        (r"a{2,1}", "a count runs backwards"),
        (r"a**", "nothing to repeat"),
        (r"\x1", "hexadecimal"),
        ("a\\", "nothing follows a backslash"),
        ("(?", "no known kind of group"),
        pytest.param("(" * 65, "more than 64 deep", id="deep"),
        pytest.param("a" * 65537, "longer than 65536 bytes", id="long"),
    ],
)
def test_refusals_name_their_cause(matcher, pattern, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        matcher.start(["regex", pattern])
