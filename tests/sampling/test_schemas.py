"""The schemas that people send are accepted, enforced where they can be, and checked."""

import json
import random

import pytest
from byte_grammars import accepts, draw, matcher, passes
from pydantic_shapes import CHECKED, ENFORCED, UNSTATED, model_of

from sluice.errors import InputError, SluiceError
from sluice.sampling import answer_check
from sluice.sampling.answer_check import check_answer
from sluice.sampling.schemas import loosened

BIG = 1234567890123456789
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


def shape_name(shape):
    return str(shape)[-50:]


def answers(schema, count):
    start, rng = matcher(json_schema=schema), random.Random(0)
    return list(filter(None, (draw(start, rng) for _ in range(count))))


@pytest.mark.parametrize("shape", ENFORCED, ids=shape_name)
def test_pydantic_takes_every_answer_to_its_schema(shape):
    model = model_of(shape)
    schema = model.model_json_schema()
    drawn, looser = answers(schema, 5), matcher(json_schema=loosened(schema))
    assert drawn
    for text in drawn:
        model.model_validate_json(text)
        assert passes(text, schema)
    assert accepts(looser, drawn[0]) or "e+308" in json.dumps(schema)


@pytest.mark.parametrize("shape", CHECKED, ids=shape_name)
def test_pydantic_takes_every_answer_that_passes_the_check(shape):
    model = model_of(shape)
    schema = model.model_json_schema()
    passed = [text for text in answers(schema, 20) if passes(text, schema)]
    assert passed
    for text in passed:
        value = model.model_validate_json(text).value
        assert len(value) == len(json.loads(text)["value"])  # A set has lost no item.


@pytest.mark.parametrize("shape", UNSTATED, ids=shape_name)
def test_the_schemas_of_pydantic_s_other_types_are_accepted(shape):
    schema = model_of(shape).model_json_schema()
    drawn = answers(schema, 3)
    assert drawn and all(passes(text, schema) for text in drawn)


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
CLOSED = {"additionalProperties": False}
ENFORCED_CASES = {
    "a long const": ({"const": BIG}, [BIG], [1234567890123456768, BIG + 1]),
    "a long enum": ({"enum": [BIG, -(10**30) - 1, 1e23, "a"]}, [BIG, -(10**30) - 1, 1e23, "a"], [-(10**30)]),
    "a long number in a const": (
        {"const": {"id": [BIG, "é"]}},
        [{"id": [BIG, "é"]}],
        [{"id": [BIG - 1, "é"]}],
    ),
    "long numbers in a recursive object": (
        {"properties": {"id": {"const": BIG}, "next": {"$ref": "#"}, "n": TEXT}, "type": "object"},
        [{}, {"id": BIG, "next": {"next": {"id": BIG}}, "n": "a", "more": [1]}, {"n": ""}],
        [{"next": {"id": BIG + 1}}, {"n": "a", "id": 1}, {"n": 1}],
    ),
    "a long number beside allOf": (
        {"allOf": [{"$ref": "#/$defs/id"}], "type": "integer", "$defs": {"id": {"enum": [BIG, "a"]}}},
        [BIG],
        [1234567890123456768, "a"],
    ),
    "64 bits": ({**NUMBER, "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63]),
    "a long step": ({**NUMBER, "multipleOf": BIG, "minimum": 1, "maximum": 10**19}, [BIG * 8], [BIG + 1]),
    "a round step": ({**NUMBER, "multipleOf": 10**12}, [0, -3 * 10**12], [10**11]),
    "a decimal step": ({"multipleOf": 0.07, "minimum": 0, "maximum": 1, "type": "number"}, [0.21], [0.2]),
    "an open bound": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.25}, [0.2, 0.25], [0, 0.26]),
    "unique choices": (
        {"type": "array", "items": {"enum": [1, True, "a", 1.0]}, "uniqueItems": True, "minItems": 2},
        [["a", 1], [1, True, "a"]],
        [["a"], ["a", 1, "a"], [1, 1.0]],
    ),
    "oneOf that overlaps": ({"oneOf": [{**NUMBER, "maximum": 5}, {**NUMBER, "minimum": 3}]}, [2, 6], [3, 5]),
    "oneOf of required keys": (
        {"properties": {"a": TEXT, "b": TEXT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": ""}, {"b": ""}],
        [{}, {"a": "", "b": ""}],
    ),
    "not these words": ({**TEXT, "not": {"enum": ["no", "none"]}}, ["", "n", "non", "nones"], ["no", "none"]),
    "not this number": ({**NUMBER, "not": {"const": 0}}, [-1, 1], [0]),
    "not this type": ({"not": {"type": ["null", "string"]}}, [1, []], [None, "a"]),
    "if and else": (
        {"properties": {"kind": {"enum": ["a", "b"]}, "size": NUMBER}, "required": ["kind"], **CLOSED}
        | {"if": {"properties": {"kind": {"const": "a"}}}, "then": {"required": ["size"]}},
        [{"kind": "a", "size": 1}, {"kind": "b"}],
        [{"kind": "a"}],
    ),
    "a key that needs another": (
        {"properties": {"card": TEXT, "pin": TEXT}, "dependencies": {"card": ["pin"]}},
        [{"pin": ""}, {"card": "", "pin": ""}],
        [{"card": ""}],
    ),
    # The shapes from here on are of the kinds that zod 3 and 4 emit.
    "an optional item": ({"type": "array", "items": {"anyOf": [{"not": {}}, TEXT]}}, [["a"]], [[None]]),
    "a record of listed keys": (
        {"type": "object", "propertyNames": {**TEXT, "enum": ["x", "y"]}, "additionalProperties": NUMBER},
        [{}, {"x": 1, "y": 2}],
        [{"z": 1}, {"x": "1"}],
    ),
    "a record of matching keys": (
        {"type": "object", "propertyNames": {"pattern": r"^k\d$"}, "additionalProperties": NUMBER},
        [{"k1": 1}],
        [{"k": 1}],
    ),
    "a time without a zone": (
        {**TEXT, "format": "time", "pattern": r"^\d\d:\d\d$"},
        ["09:30"],
        ["09:30:00Z"],
    ),
    "a format of zod's own": ({**TEXT, "format": "starts_with", "pattern": r"^a\-b\/.*"}, ["a-b/c"], ["ab"]),
    "look-aheads": ({**TEXT, "pattern": r"^(?=.*\d)(?=.*[A-Z])\w{3}$"}, ["a1B"], ["abC", "ab1"]),
    "an old tuple": (
        {
            "$schema": DRAFT_7,
            "type": "array",
            "items": [TEXT, {"$ref": "#/items/0"}],
            "additionalItems": NUMBER,
        },
        [["a", "b", 1]],
        [["a", 1], ["a", "b", "c"]],
    ),
    "an old open bound": ({"$schema": DRAFT_4, **NUMBER, "minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    "an intersection": (
        {"allOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}], "unevaluatedProperties": False},
        [{"a": "", "b": ""}],
        [{"a": "", "c": ""}],
    ),
}
CHECKED_CASES = {
    "uniqueItems": ({"type": "array", "items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
    "oneOf": ({"oneOf": [{**NUMBER, "multipleOf": 2}, {**NUMBER, "multipleOf": 3}]}, 4, 6),
    "not": ({**TEXT, "not": {"pattern": "^x"}}, "ax", "xa"),
    "contains": ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
    "pattern": ({**TEXT, "pattern": r"^(?!.*\.\.)[a-z.]+$"}, "a.b", "a..b"),
    "multipleOf": ({"type": "number", "multipleOf": 0.07}, 0.21, 0.22),
    "minProperties": (
        {"properties": dict.fromkeys("abc", True), "minProperties": 2},
        {"a": 1, "b": 1},
        {"a": 1},
    ),
    "type": ({"patternProperties": {"a": TEXT, "b": NUMBER}}, {"a": "", "b": 1}, {"a": 1}),
}


def written(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED_CASES.values(), ids=ENFORCED_CASES)
def test_what_the_grammar_enforces(schema, valid, invalid):
    start = matcher(json_schema=schema)
    for values, verdict in ((valid, True), (invalid, False)):
        for text in map(written, values):
            assert (accepts(start, text), passes(text, schema)) == (verdict, verdict), text


@pytest.mark.parametrize("keyword", CHECKED_CASES)
def test_what_only_the_check_can_report(keyword):
    schema, valid, invalid = CHECKED_CASES[keyword]
    assert accepts(matcher(json_schema=schema), written(valid)) and passes(written(valid), schema)
    with pytest.raises(SluiceError, match=f"^the call of read breaks its schema: .* satisfy {keyword};"):
        check_answer(written(invalid), schema, "the call of read")


@pytest.mark.parametrize("text", ["", '{"a": 1', "NaN", "[" * 100_000])
def test_text_that_is_not_json_is_reported(text):
    with pytest.raises(SluiceError, match="the answer is not valid JSON"):
        check_answer(text, {}, "the answer")


def test_a_report_is_one_short_line():
    with pytest.raises(SluiceError) as caught:
        check_answer(json.dumps({"a\nb": "c\n" * 5000}), {"additionalProperties": NUMBER}, "the answer")
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


SLOW, BAIT = "^(a|aa)+$", "a" * 80 + "!"
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, BAIT),
        ({"patternProperties": {SLOW: True}, "unevaluatedProperties": False}, {BAIT: 1}),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING}, 1),
        ({"$ref": "#"}, 1),
    ],
    ids=["pattern", "keys", "references", "loop"],
)
def test_a_check_that_would_not_end_gives_up(schema, value, monkeypatch):
    monkeypatch.setattr(answer_check, "MAX_SECONDS", 0.05)
    with pytest.raises(SluiceError, match="too hard to check"):
        check_answer(json.dumps(value), schema, "the answer")


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "dict"}, "'dict' as its type"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"pattern": "("}, "pattern"),
        ({"pattern": "((a{999}){999}){999}"}, "repetitions"),
        ({"minimum": "1"}, "minimum"),
        ("string", "where a schema belongs"),
    ],
)
def test_a_faulty_keyword_is_refused_for_an_answer_and_ignored_for_a_tool(part, words):
    schema = {"type": "object", "properties": {"a": part, "b": NUMBER}}
    with pytest.raises(InputError, match=words):
        matcher(json_schema=schema)
    start = matcher(json_schema=loosened(schema))
    for text, verdict in (('{"a": "x", "b": 1}', True), ('{"b": "x"}', False)):
        assert (accepts(start, text), passes(text, schema)) == (verdict, verdict)


def test_a_string_may_hold_the_escape_of_any_character():
    assert accepts(matcher(json_schema={**TEXT, "maxLength": 2}), json.dumps("é😀"))


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(10_000)} | {"d10000": NUMBER}
    assert accepts(matcher(json_schema={"$ref": "#/$defs/d0", "$defs": chain}), "1")


def test_names_and_values_are_not_taken_for_keywords():
    value = {"not": {"$ref": "#/absent", "format": 1}}
    schema = {"properties": {"uniqueItems": {"const": value}}, "required": ["uniqueItems"], **CLOSED}
    text = json.dumps({"uniqueItems": value})
    assert accepts(matcher(json_schema=schema), text) and passes(text, schema)
