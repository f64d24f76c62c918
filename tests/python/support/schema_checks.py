"""Holds a compiled schema against the jsonschema package, through the grammar's probe."""

import json
import math

import jsonschema

from grammar_probe import MAY_END
from vocabularies import write_gguf

PIECES = [
    '{"',
    '":',
    '",',
    '"}',
    "null",
    "true",
    "ab",
    "\\u",
    "\\ud83d",
    "\\ude00",
    "\\u0061",
    "\\n",
    "é",
    "٣",
    "99999",
    "0000",
]
LIKELY = [*'ab"[]{},:019.-e', *PIECES]
CLOSING = [b"]", b"}", b'"', b",", b":", b"0", b"1", b"@"]


def open_small_vocabulary(matcher, folder):
    """Each byte, and a few pieces that lead to the corners of JSON."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    types = [2, 3, 3] + [6] * 256 + [1] * len(PIECES)
    keys = {"token_type": types, "scores": [0.0] * len(tokens), "bos_token_id": 1, "eos_token_id": 2}
    matcher.open(write_gguf(folder / "small.gguf", "llama", tokens, **keys))
    matcher.likely = {matcher.tokens.index(piece.encode()) for piece in LIKELY}
    matcher.closing = {matcher.tokens.index(piece) for piece in CLOSING}


def compile_schema(matcher, schema, lenient=False):
    matcher.start(["schema", schema if isinstance(schema, str) else json.dumps(schema), int(lenient)])


def accepted(matcher, values):
    return [
        result == MAY_END for result in matcher.match([json.dumps(v, ensure_ascii=False) for v in values])
    ]


def sample(matcher, rng, patience=30, max_tokens=400):
    """A text drawn through the masks, ever more eager to finish; None if it does not."""
    matcher.match([])
    text, taken = b"", ()
    for count in range(max_tokens):
        allowed = matcher.take(*taken)[0]
        preferred = (
            matcher.closing | set(matcher.enders)
            if rng.random() * patience < min(count, patience * 0.9)
            else matcher.likely
        )
        token = rng.choice(sorted((rng.random() < 0.9 and allowed & preferred) or allowed))
        if token in matcher.enders:
            return text.decode()
        text += matcher.tokens[token]
        taken = (token,)
    return None


def finite(text):
    assert math.isfinite(float(text)), text
    return float(text)


def parse(text):
    """Refuses what json.loads lets by: numbers that overflow, and lone surrogates."""
    value = json.loads(text, parse_float=finite)
    json.dumps(value, ensure_ascii=False).encode()
    return value


def validator(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def valid_samples(matcher, schema, rng, count, **settings):
    """The values of those that finish, which must all be valid."""
    texts = [text for _ in range(count) if (text := sample(matcher, rng, **settings)) is not None]
    for text in texts:
        assert validator(schema).is_valid(parse(text)), (json.dumps(schema), text)
    return [parse(text) for text in texts]
