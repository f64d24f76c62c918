"""Random JSON Schemas, and random values with the same few names and constants, so that the two meet."""

import itertools

NAMES = ["a", "b", "ab", "é"]
TEXTS = ["", "a", "b", "ab", "ba", "abb", "é", '"', "a\nb", "1", "😀"]
NUMBERS = [0, 1, 2, 3, -1, -4, 6, 10, 99, 100, 0.5, -0.25, 1.5, 2.75, 12.125, 0.001]
PATTERNS = ["^a", "b$", "a", "^[ab]*$", "^.$", "^(ab)+$", "[0-9]", r"^[^a]"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(7 if depth else 3)
    if kind < 3:
        return rng.choice([[None, True, False], NUMBERS, TEXTS][kind])
    if kind < 5:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {name: random_value(rng, depth - 1) for name in rng.sample([*NAMES, "c"], rng.randrange(4))}


def key_orders(value):
    """The value with its objects' keys in each possible order."""
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(key_orders, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(keys, values, strict=True))
        for keys in itertools.permutations(value)
        for values in itertools.product(*(key_orders(value[key]) for key in keys))
    ]


def subschema(rng, depth, is_member):
    """`is_member`: a property or an item lies between it and the root, so it may refer to the root."""
    if rng.random() < 0.07:
        return rng.random() < 0.6
    if is_member and rng.random() < 0.1:
        return {"$ref": rng.choice(["#", "#/$defs/shared"])}

    def member():
        return subschema(rng, depth - 1, True)

    def here():
        return subschema(rng, depth - 1, is_member)

    def tagged():
        tag = {
            "properties": {rng.choice("aab"): {"const": rng.choice("ab")}},
            "required": [rng.choice("aab")],
        }
        return rng.choice([here(), here(), {"allOf": [tag, here()]}, {"const": rng.choice("ab")}])

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def count():
        return rng.randrange(4)

    def number():
        return rng.choice(NUMBERS)

    leaves = {
        "any": {"enum": lambda: some(lambda: random_value(rng, 1)), "const": lambda: random_value(rng, 1)},
        "number": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
        | {"multipleOf": lambda: rng.choice([1, 2, 3, 0.5, 0.25, 1.5])},
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "array": {"minItems": count, "maxItems": count},
        "object": {"required": names, "minProperties": lambda: rng.randrange(2), "maxProperties": count},
    }
    branches = {
        "any": dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: some(tagged)) | {"not": here, "if": here},
        "array": {
            "items": member,
            "prefixItems": lambda: some(member),
            "contains": member,
            "uniqueItems": lambda: True,
        },
        "object": {
            "properties": lambda: {name: member() for name in names()},
            "patternProperties": lambda: {rng.choice(PATTERNS): member()},
            "additionalProperties": lambda: rng.random() < 0.5 and member(),
            "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"pattern": "a"}, {"enum": names()}]),
            "dependentRequired": lambda: {rng.choice(NAMES): names()},
            "dependentSchemas": lambda: {rng.choice(NAMES): here()},
            "unevaluatedProperties": lambda: False,
        },
    }
    kind = rng.choice(["number", "string"] + ["array", "object", "object"] * (1 + depth))
    schema = {}
    if rng.random() < 0.6:
        schema["type"] = rng.choice([kind] * 4 + ["integer", rng.sample(TYPES, 2)])
    for _ in range(rng.randint(1, 3)):
        topic = kind if rng.random() < 0.7 else "any"
        makers = branches[topic] if depth and topic in branches and rng.random() < 0.8 else leaves[topic]
        keyword = rng.choice(list(makers))
        schema[keyword] = makers[keyword]()
    if "if" in schema:
        schema |= {keyword: here() for keyword in ("then", "else") if rng.random() < 0.7}
    if "contains" in schema:
        schema |= {keyword: count() for keyword in ("minContains", "maxContains") if rng.random() < 0.3}
    return schema


def random_schema(rng, depth=3):
    root = subschema(rng, depth, False)
    return {"$defs": {"shared": subschema(rng, 1, False)}} | (root if isinstance(root, dict) else {})
