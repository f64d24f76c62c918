"""Random schemas against the jsonschema package. NIBBLE_SCHEMA_SEEDS=FIRST:END makes a longer campaign."""

import collections
import json
import math
import os
import random
import re

import pytest

from grammar_probe import MAY_END, GrammarError
from nibble import Error, Model
from random_schemas import key_orders, random_schema, random_value
from schema_checks import accepted, compile_schema, parse, valid_samples, validator

SEEDS = range(*map(int, os.environ.get("NIBBLE_SCHEMA_SEEDS", "0:150").split(":")))
EMPTY = "allows no value|no text can match"
REFUSALS = [EMPTY, '"uniqueItems"', '"unevaluatedProperties"', 'Properties" at', "too many cases"]


def has_known_gap(schema):
    """Whether it may need two unnamed keys to differ. See "What is left out" in docs/schemas.md."""
    text = json.dumps(schema)
    is_negated = any(f'"{keyword}"' in text for keyword in ("not", "oneOf", "if"))
    about_others = text.count('"additionalProperties"') + text.count('"patternProperties"')
    return is_negated and ('"maxProperties"' in text or about_others > 1)


def check_schema(matcher, rng, counts):
    schema = random_schema(rng)
    values = [random_value(rng, rng.choice([1, 1, 2])) for _ in range(30)]
    values = [value for value in values if json.dumps(value).count(":") < 6]
    is_valid = validator(schema).is_valid
    try:
        compile_schema(matcher, schema)
    except GrammarError as error:
        assert re.search("|".join(REFUSALS), str(error)), (json.dumps(schema), error)
        if re.search(EMPTY, str(error)) and not has_known_gap(schema):
            assert not any(map(is_valid, values)), json.dumps(schema)
        return
    counts["schemas"] += 1
    for value in values:
        is_accepted, expected = any(accepted(matcher, key_orders(value))), is_valid(value)
        assert is_accepted == expected or (expected and has_known_gap(schema)), json.dumps([schema, value])
        counts[is_accepted] += 1
    counts["samples"] += len(valid_samples(matcher, schema, rng, 3, patience=15, max_tokens=100))


def test_a_random_schema_allows_just_its_valid_values(small_vocabulary):
    counts = collections.Counter()
    for seed in SEEDS:
        check_schema(small_vocabulary, random.Random(seed), counts)
    print(counts)
    assert counts["schemas"] > 0.6 * len(SEEDS)
    assert min(counts[True], counts[False], counts["samples"]) > len(SEEDS)


def random_number(rng):
    return rng.choice(
        [
            rng.randint(-20, 20),
            rng.randint(-(2**63), 2**64 - 1) >> rng.randrange(64),
            round(rng.uniform(-100, 100), rng.randrange(4)),
            rng.uniform(-1, 1) * 10.0 ** rng.randint(-25, 25),
            math.ldexp(rng.uniform(-1, 1), rng.randint(-1074, 1024)),
        ]
    )


def neighbours(number):
    whole = [math.floor(number) + step for step in (-1, 0, 1, 2)] if abs(number) < 2**63 else []
    return [number, -number, math.nextafter(number, math.inf), math.nextafter(number, -math.inf), *whole]


def test_numbers_keep_their_bounds_once_parsed(small_vocabulary):
    for seed in SEEDS[::3]:
        rng = random.Random(seed)
        low, high = sorted(random_number(rng) for _ in range(2))
        schema = {"type": "number", rng.choice(["minimum", "exclusiveMinimum"]): low}
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high + (low == high)
        compile_schema(small_vocabulary, schema)
        values = [*neighbours(low), *neighbours(high), *(random_number(rng) for _ in range(10))]
        values = [value for value in values if value != 0 or math.copysign(1, value) > 0]
        assert accepted(small_vocabulary, values) == list(map(validator(schema).is_valid, values)), (
            schema,
            values,
        )
        # Digits beyond a double's, which parsing rounds onto the bound.
        texts = [f"{value:.{digits}f}" for value in values for digits in (1, 17, 22)]
        texts += [repr(bound) + tail for bound in (low, high) for tail in (".0", "01", "0000000001")]
        for text, result in zip(texts, small_vocabulary.match(texts), strict=True):
            assert result != MAY_END or validator(schema).is_valid(json.loads(text)), (schema, text)
        assert valid_samples(small_vocabulary, schema, rng, 2)


@pytest.mark.unsanitized
def test_what_a_random_model_samples_is_valid(tiny):
    finished = 0
    with Model(tiny, "cpu", threads=1) as model:
        closers = {model.tokenize(text)[-1]: 4.0 for text in '"]}'}
        for seed in SEEDS[::4]:
            schema = random_schema(random.Random(seed))
            settings = {"json_schema": schema, "temperature": 1, "seed": seed, "logit_bias": closers}
            try:
                text = "".join(model.generate("hi", 60, **settings))
            except Error as error:
                assert re.search("|".join([*REFUSALS, "cut short"]), str(error))
                continue
            assert validator(schema).is_valid(parse(text)), (json.dumps(schema), text)
            finished += 1
    assert finished > len(SEEDS[::4]) / 3
