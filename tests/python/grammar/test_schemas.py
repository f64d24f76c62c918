"""Each keyword of JSON Schema, the formats, the refusals and the limits."""

import datetime
import enum
import ipaddress
import json
import math
import random
import uuid
from typing import Annotated, Literal, Union

import pydantic
import pytest

from grammar_probe import MAY_END, GrammarError
from schema_checks import accepted, compile_schema, sample, valid_samples, validator

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


# A schema, and values of which jsonschema finds some valid and some not.
CASES = {
    "tree": (
        closed(n=INTEGER, kids={"type": "array", "items": {"$ref": "#"}}),
        [{"n": 1, "kids": [{"kids": [{"n": 2}]}, {}]}, {"kids": [{"kids": [{"n": "2"}]}]}],
    ),
    "ids and anchors": (
        {
            "$id": "https://example.com/a/root.json",
            "prefixItems": [{"$ref": "b/x.json#top"}, {"$ref": "#/$defs/a~1b%20c"}, {"$ref": "/y.json"}],
            "$defs": {
                "x": {
                    "$id": "b/x.json",
                    "$anchor": "top",
                    "anyOf": [{"$ref": "../../y.json"}, {"$ref": "#/$defs/y"}],
                    "$defs": {"y": {"const": 7}},
                },
                "y": {"$id": "../y.json", "type": "null"},
                "a/b c": STRING,
            },
        },
        [[7, "", None], [None], [8], [7, 7], [7, "", 7]],
    ),
    "dynamic reference": (
        {"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}},
        [[[], [[]]], [[1]]],
    ),
    "draft 4": (
        {
            "$schema": DRAFT_4,
            "items": [{"minimum": 1, "exclusiveMinimum": True, "const": 9}],
            "additionalItems": False,
        },
        [[2], [1], [2, 2]],
    ),
    "a reference hides its siblings": (
        {
            "$schema": DRAFT_7,
            "items": {"$ref": "#/definitions/a", "minimum": 5},
            "definitions": {"a": INTEGER},
        },
        [[1], ["a"]],
    ),
    "dependencies": (
        {
            "$schema": DRAFT_7,
            **closed(a={}, b={}, c={}),
            "dependencies": {"a": ["b"], "b": {"maxProperties": 2}},
        },
        [{}, {"a": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}, {"c": 1}],
    ),
    "overlapping oneOf": (
        {
            "oneOf": [
                INTEGER,
                {"type": "number", "minimum": 2},
                {"pattern": "a", **STRING},
                {"maxLength": 1, **STRING},
            ]
        },
        [1, 2, 2.5, 1.5, "a", "b", "ab", "bb"],
    ),
    "lengths count code points": ({"minLength": 2, "maxLength": 2}, ["😀é", "😀", '\n"', "abc"]),
    "large counts": ({"minItems": 300, "maxItems": 10**9, "maxLength": 10**12}, [[0] * 299, [0] * 300, "a"]),
    "64 bits": (
        {"exclusiveMaximum": 2**63 - 1, "minimum": -(2**63)},
        [2**63 - 2, 2**63 - 1, 2.0**63, -(2**63), -(2**63) - 1],
    ),
    "past 64 bits": ({**INTEGER, "minimum": -(2**128), "maximum": 2**65 - 1}, [2**65 - 9, 2**65, -5]),
    "infinite bounds": (
        {"minimum": -math.inf, "exclusiveMaximum": math.inf, "type": "number"},
        [-1e308, 1e308, "a"],
    ),
    "constants": (
        {"enum": [2**53 + 1, 1e-07, 1e22, 0.1, 3, [1, {"a": None}]]},
        [2**53 + 1, 2**53, 1e-07, 1e22, 0.1, 3.0, [1, {"a": None}], [1, {}]],
    ),
    "hours in seconds": (
        {**INTEGER, "multipleOf": 3600, "minimum": 1},
        [3600, 0, 86400, 86401, 3600 * 10**9],
    ),
    "clashing divisors": (
        {
            "allOf": [{"multipleOf": 1.5}, {"multipleOf": 40}],
            "oneOf": [{"multipleOf": 24}, {"multipleOf": 77}],
        },
        [120, 0, 9240, 60, 240],
    ),
    "set of an enum": (
        {"items": {"enum": list("abcdefghijkl")}, "uniqueItems": True},
        [list("lkab"), list("aba"), []],
    ),
    "counted members": (
        {"properties": {"a": {}, "b": {}}, "minProperties": 2},
        [{"a": 1}, {"a": 1, "b": 1}, {"b": 1, "x": 1}, {"x": 1}],
    ),
    "unevaluated": (
        {
            "allOf": [{"properties": {"a": {}}, "prefixItems": [{}]}],
            "properties": {"b": {}},
            "unevaluatedProperties": False,
            "unevaluatedItems": INTEGER,
        },
        [{"a": 1, "b": 1}, {"c": 1}, ["a", 1], ["a", "a"]],
    ),
    "parts that cannot be": (
        {
            "properties": {
                "a": {"required": ["a"], "type": "object", "properties": {"a": {"$ref": "#/properties/a"}}},
                "b": {**INTEGER, "minimum": 0.2, "maximum": 0.8},
            }
        },
        [{}, {"a": {}}, {"b": 0}, {"c": 0}],
    ),
    "annotations": (
        {
            "title": 1,
            "x-a": {"$ref": "nowhere"},
            "format": "color",
            "$defs": {"a": {"uniqueItems": True}},
            **STRING,
        },
        ["a", 1],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_agrees_with_jsonschema(small_vocabulary, name):
    schema, values = CASES[name]
    compile_schema(small_vocabulary, schema)
    expected = list(map(validator(schema).is_valid, values))
    assert set(expected) == {True, False}
    assert accepted(small_vocabulary, values) == expected
    valid_samples(small_vocabulary, schema, random.Random(name), 3, max_tokens=80)


def matches(matcher, schema, *texts):
    compile_schema(matcher, schema)
    return [result == MAY_END for result in matcher.match(texts)]


def test_keys_come_in_the_order_of_the_schema(matcher):
    schema = {"required": ["z"], "allOf": [{"properties": {"b": {}}}], "properties": {"a": {}}}
    texts = ['{"b":1,"a":1,"z":1,"x":1}', '{"a":1,"b":1,"z":1}', '{"x":1,"z":1}']
    assert matches(matcher, schema, *texts) == [True, False, False]


def test_no_other_key_repeats_a_named_one(matcher):
    texts = ['{"a":1,"b":"x"}', '{"a":1,"a":"x"}', r'{"a":1,"\u0061":"x"}', r'{"/":1,"\/":"x"}']
    assert matches(matcher, {"properties": {"a": INTEGER, "/": INTEGER}}, *texts) == [
        True,
        False,
        False,
        False,
    ]


def test_keys_that_checkers_disagree_on_obey_both_readings(matcher):
    schema = {"patternProperties": {r"^\w$": INTEGER}, "additionalProperties": STRING}
    texts = ['{"a":1}', '{"-":""}', '{"é":1}', '{"é":""}', r'{"a\n":""}']
    assert matches(matcher, schema, *texts) == [True, True, False, False, False]


def test_strings_have_no_lone_surrogates(matcher):
    texts = [r'"\ud83d\ude00"', r'"\u00E9"', r'"\ud83d"', r'"\ude00"', '"\n"']
    assert matches(matcher, {**STRING, "maxLength": 1}, *texts) == [True, True, False, False, False]


def test_numbers_are_short_and_finite(matcher):
    good = ["1.7976931348623157e308", "5e-324", "-0.0", "1E+5", "9" * 20]
    bad = ["1.8e308", "1e309", "9" * 21, "0." + "1" * 23, "01", "1.", "NaN"]
    assert matches(matcher, {"type": "number"}, *good, *bad) == [True] * len(good) + [False] * len(bad)


def test_a_listed_integer_is_written_as_one(matcher):
    assert matches(matcher, {"enum": [1, 2.5]}, "1", "2.5", "1.0") == [True, True, False]
    assert matches(matcher, {"const": 1.0}, "1", "1.0") == [True, True]


def test_multiples_are_decimal(matcher):
    assert matches(matcher, {"multipleOf": 0.01}, "0.07", "19.99", "-3", "0.075") == [True, True, True, False]


def test_whitespace_is_free_but_bounded(matcher):
    value = {"a": [1, {"b": []}], "c": {}}
    good = [
        json.dumps(value, **style) for style in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": ",:"})
    ]
    bad = ["[  1]", "[\n\n1]", "[\n" + " " * 41 + "1]", "1 "]
    assert matches(matcher, True, *good, *bad) == [True] * len(good) + [False] * len(bad)


def test_nullable_allows_null(matcher):
    assert matches(matcher, {"enum": ["a"], **STRING, "nullable": True}, "null", '"a"', "1") == [
        True,
        True,
        False,
    ]


# What reads the format apart from jsonschema, then good texts and bad ones.
FORMATS = {
    "date": (datetime.date, ["2000-02-29", "2024-12-31"], ["1900-02-29", "2023-04-31", "0000-01-01"]),
    "time": (datetime.time, ["23:59:59.5Z", "00:00:00-08:00"], ["24:00:00Z", "12:00:00"]),
    "date-time": (pydantic.AwareDatetime, ["2024-02-29T01:02:03+05:30"], ["2023-02-29T01:02:03Z"]),
    "duration": (datetime.timedelta, ["P1Y2M3DT4H5M6S", "PT36H", "P2W"], ["P", "P1DT", "P1H"]),
    "email": (str, ["a.b+c@example.com"], ["a..b@example.com", "a@-b", "a"]),
    "hostname": (str, ["a-1.example"], ["a_b", "a" * 64, ".".join(["abc"] * 64)]),
    "idn-hostname": (str, ["a-1.example"], ["-a"]),
    "ipv4": (ipaddress.IPv4Address, ["0.10.199.255"], ["1.2.3.256", "01.2.3.4"]),
    "ipv6": (ipaddress.IPv6Address, ["::", "1::8", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    "uuid": (uuid.UUID, [str(uuid.UUID(int=2**127))], ["0" * 32]),
    "uuid4": (pydantic.UUID4, [str(uuid.UUID(int=1, version=4))], [str(uuid.UUID(int=1))]),
    "base64": (pydantic.Base64Bytes, ["", "YQ==", "YWJj"], ["YQ"]),
    "base64url": (pydantic.Base64UrlBytes, ["-_8="], ["+/8="]),
    "ipvanyinterface": (pydantic.IPvAnyInterface, ["1.2.3.4/32", "::1/128"], ["1.2.3.4/33", "::1/129"]),
    "uri": (str, ["https://u@[::1]:80/a%20b?c=/#d", "urn:a:b"], ["/a", "a://b c", "a:%2", "a" * 41 + ":"]),
    "uri-reference": (str, ["", "../a:b?c", "//a"], ["1:a", "#a#"]),
    "iri": (str, ["a://é/é"], ["é"]),
    "uri-template": (str, ["/a{/b*}{?c,d:3}"], ["{a"]),
    "json-pointer": (str, ["", "/a~1/"], ["a", "/~2"]),
    "relative-json-pointer": (str, ["0#", "12/a"], ["01", "/a"]),
    "regex": (str, ["^(a|[0-9_]{3,16})+$"], ["(", "a**", "[z-a]"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_by_others(small_vocabulary, name):
    kind, good, bad = FORMATS[name]
    schema = {**STRING, "format": name}
    compile_schema(small_vocabulary, schema)
    assert accepted(small_vocabulary, good + bad) == [True] * len(good) + [False] * len(bad)
    values = valid_samples(small_vocabulary, schema, random.Random(name), 5, patience=60)
    assert values
    for value in values:
        pydantic.TypeAdapter(kind).validate_json(json.dumps(value))


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Part(pydantic.BaseModel):
    color: Color
    inner: "Part | None" = None


KINDS = tuple(
    pydantic.create_model(
        f"Kind{i}", kind=(Literal[f"k{i}"], f"k{i}"), **{f"x{i}": (int, ...), f"y{i}": (str, "")}
    )
    for i in range(12)
)


class Order(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    part: Part
    item: Annotated[Union[KINDS], pydantic.Field(discriminator="kind")]  # noqa: UP007
    day: datetime.date
    share: float = pydantic.Field(gt=0, lt=1)
    pair: tuple[int, bool]
    colors: set[Color]
    stock: dict[Color, pydantic.PositiveInt] = pydantic.Field(min_length=1)


def test_pydantic_reads_what_its_schema_allows(small_vocabulary):
    compile_schema(small_vocabulary, Order.model_json_schema())
    texts = [sample(small_vocabulary, random.Random(seed), max_tokens=1000) for seed in range(4)]
    orders = [Order.model_validate_json(text) for text in texts]
    assert all(accepted(small_vocabulary, [order.model_dump(mode="json") for order in orders]))


REFUSED = {
    '"uniqueItems" at #/properties/a~1b/uniqueItems can be enforced only': closed(
        **{"a/b": {"uniqueItems": True}}
    ),
    '"uniqueItems" at #/not/uniqueItems cannot be enforced under not': {"not": {"uniqueItems": True}},
    '"minProperties" at #/anyOf/1/minProperties cannot be': {"anyOf": [STRING, {"minProperties": 2}]},
    '"pattern" at #/pattern is refused: .* backreference': {"pattern": r"(a)\1"},
    r'"\(" at #/patternProperties/\( is refused: .* not closed': {"patternProperties": {"(": {}}},
    '"multipleOf" at #/multipleOf cannot be': {"multipleOf": 0.123456789012},
    '"unevaluatedProperties" at #/unevaluatedProperties cannot be': {
        "anyOf": [{}],
        "unevaluatedProperties": False,
    },
    r'"\$ref" at #/\$ref names nothing in this schema, and no other is fetched': {"$ref": "other.json"},
    '"const" at #/const cannot be enforced past 64 bits': {"const": 2**64 + 1},
    '"type" at #/items/type must be null, boolean': {"items": {"type": "int"}},
    '"required" at #/required must be a list': {"required": True},
    '"minLength" at #/minLength must be a number': {"minLength": "1"},
    '"a" at #/properties/a must be an object or a boolean': {"properties": {"a": "string"}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_keyword_is_refused_by_name_unless_lenient(matcher, message):
    with pytest.raises(GrammarError, match=message):
        compile_schema(matcher, REFUSED[message])
    compile_schema(matcher, REFUSED[message], lenient=True)


def chain(count, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): INTEGER}}


MANY_CASES = {
    "type": "object",
    "allOf": [{"oneOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)],
}
HOPELESS = {
    "is not JSON: .* line 2": "{\n,",
    "must be an object or a boolean": "[]",
    "allows no value": {**STRING, "enum": [1]},
    "more than 4 MiB": " " * (4 << 20) + "{}",
    "nests more than 128 deep": "[" * 200 + "]" * 200,
    "more than 250000 values": '{"enum": [' + "0," * 250_000 + "0]}",
    "refers to itself with no property or item between": {"anyOf": [STRING, {"not": {"$ref": "#"}}]},
    "takes too much work": {"$id": "a" * 10**6, "allOf": [{"$id": "b"}] * 1000},
    "nests too deep": chain(1000, lambda inner: inner),
    '"allOf" at #/allOf makes too many cases': MANY_CASES,
}


@pytest.mark.parametrize("message", HOPELESS)
def test_a_hopeless_schema_is_refused(matcher, message):
    with pytest.raises(GrammarError, match=message):
        compile_schema(matcher, HOPELESS[message])


def test_a_lenient_compiler_leaves_out_what_is_too_costly(matcher):
    compile_schema(
        matcher,
        {**closed(a=INTEGER), "dependentRequired": {f"k{i}": ["a"] for i in range(30)}}
        | {"additionalProperties": True},
        lenient=True,
    )
    assert accepted(matcher, [{"k1": 1}, {"a": "1"}]) == [True, False]


def test_large_schemas_compile(matcher):
    compile_schema(
        matcher, {"oneOf": [{"const": f"zone {i % 1999}", "title": "A zone"} for i in range(2000)]}
    )
    assert accepted(matcher, ["zone 1998", "zone 0"]) == [True, False]  # which two branches match
    compile_schema(matcher, {"enum": [f"value {i}" for i in range(10_000)] + list(range(10_000))})
    assert accepted(matcher, ["value 9999", 9999, "value 10000", 10_000]) == [True, True, False, False]
    compile_schema(matcher, closed(**{f"key{i}": INTEGER for i in range(2000)}))
    assert accepted(matcher, [{"key7": 1, "key1999": 2}, {"key2000": 1}]) == [True, False]
    compile_schema(matcher, chain(200, lambda inner: {"type": "array", "items": inner, "minItems": 1}))
    assert matcher.match(["[" * count + "1" + "]" * count for count in (200, 199)]) == [MAY_END, 0]
