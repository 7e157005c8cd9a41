"""Random schemas, judged by the jsonschema package and by exact arithmetic."""

import json
import random
from decimal import Decimal
from fractions import Fraction

import jsonschema
import pytest
from byte_grammars import accepts, draw, matcher, passes
from seeds import blaming, seeds

from sluice.errors import InputError
from sluice.sampling.schemas import loosened

BIG = 1234567890123456789
SCALARS = [None, True, False, 0, 1, 2, -3, 0.5, BIG, BIG + 1, "", "a", "ab", "b", "abc"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
EDGES = [0, 1, 7, 10, 99, 0.5, 0.25, 0.07, 1.5, 1e-7, 123.456, 2**53 + 1, BIG, 2**63, 10**30 + 7, 1e300]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind < 0.4:  # With one key, the order of the properties does not matter.
        return {key: random_value(rng, depth - 1) for key in rng.sample("ab", rng.randrange(2))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=3, nested=False):
    if rng.random() < 0.1:
        return rng.choice([True, False, {"$ref": "#"} if nested else True])

    def inner(deeper=True):
        return random_schema(rng, depth - 1, nested or deeper)

    def several():
        return [inner(False) for _ in range(rng.randint(1, 3))]

    keywords = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 2)]),
        "enum": lambda: [random_value(rng, 1) for _ in range(3)],
        "const": lambda: random_value(rng),
        "pattern": lambda: rng.choice(["^a", "b$", "^(?!b)", "^(?=.b)a"]),
        "required": lambda: [rng.choice("ab")],
        "dependentRequired": lambda: {"a": ["b"]},
        "uniqueItems": lambda: True,
        "multipleOf": lambda: rng.choice([2, 3]),
        **dict.fromkeys(["minimum", "exclusiveMaximum"], lambda: rng.choice([0, 1, 0.5, BIG])),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: rng.randrange(3)),
        **dict.fromkeys(["minProperties", "maxProperties"], lambda: rng.randrange(3)),
    }
    if depth:
        keywords |= dict.fromkeys(["items", "contains", "additionalProperties", "propertyNames"], inner)
        keywords |= dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner)
        keywords |= dict.fromkeys(["not", "if", "then", "else"], lambda: inner(False))
        keywords |= dict.fromkeys(["allOf", "anyOf", "oneOf"], several)
        keywords["prefixItems"] = lambda: [inner()]
        keywords["properties"] = lambda: {key: inner() for key in rng.sample("ab", rng.randint(1, 2))}
        keywords["patternProperties"] = lambda: {key: inner() for key in rng.sample(["^a", "b", "^b$"], 2)}
    chosen = rng.sample(sorted(keywords), rng.randint(1, 4)) + ["type"] * rng.randrange(2)
    return {key: keywords[key]() for key in chosen}


@pytest.mark.parametrize("seed", seeds(2))
def test_a_grammar_allows_every_valid_answer_and_the_check_passes_no_other(seed):
    rng = random.Random(seed)
    for _ in range(25):
        if isinstance(schema := random_schema(rng), bool):
            continue
        with blaming(seed, schema):
            is_valid = jsonschema.Draft202012Validator(schema).is_valid
            values = [random_value(rng) for _ in range(20)]
            try:
                starts = [matcher(json_schema=schema), matcher(json_schema=loosened(schema))]
            except InputError as error:
                assert "Unsatisfiable" in str(error) and not any(map(is_valid, values))
                continue
            for text in filter(None, [*map(json.dumps, values), draw(starts[0], rng, 40)]):
                if "e" not in text.lower() or text in map(json.dumps, values):  # An exponent may overflow.
                    assert passes(text, schema) == is_valid(json.loads(text)), text
            for text in map(json.dumps, filter(is_valid, values)):
                assert accepts(starts[0], text), text


@pytest.mark.parametrize("seed", seeds(2))
def test_bounds_are_enforced_to_the_last_digit(seed):
    rng = random.Random(seed)
    for _ in range(15):
        kind = rng.choice(["integer", "number"])
        low, high = sorted(rng.choice(EDGES) * rng.choice([1, -1]) for _ in range(2))
        limits = {
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schema = {"type": kind, **dict(rng.sample(sorted(limits.items()), rng.randint(1, 2)))}
        exact = {key: Fraction(str(value)) for key, value in schema.items() if key != "type"}
        if kind == "integer":
            near = [str(int(Fraction(str(edge))) + step) for edge in (low, high, 0) for step in (-1, 0, 1)]
        else:
            plain = [f"{Decimal(str(edge)):f}" for edge in (low, high, 0)]
            near = [*plain, *(text + ("001" if "." in text else ".001") for text in plain)]
            near += [text[:-1] for text in plain if text[-2:-1].isdigit() and float(text[:-1])]
        is_valid = jsonschema.Draft202012Validator(exact).is_valid
        with blaming(seed, schema):
            try:
                start = matcher(json_schema=schema)
            except InputError:
                assert not any(is_valid(Fraction(text)) for text in near)
                continue
            for text in near:
                assert accepts(start, text) == is_valid(Fraction(text)), text
            assert is_valid(Fraction(draw(start, rng, 2000)))
            looser = jsonschema.Draft202012Validator(loosened(schema))
            matcher(json_schema=looser.schema)
            assert all(looser.is_valid(json.loads(text)) for text in near if passes(text, schema))
