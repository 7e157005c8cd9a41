"""What a caller may ask an answer to look like, checked and put into llguidance's terms."""

import json
from collections.abc import Mapping
from typing import Any

from sluice.errors import InputError, one_line
from sluice.sampling.answer_check import check_answer as check_answer

FORM_OPTIONS = ("json_schema", "regex", "grammar")
MAX_DEPTH = 32
MAX_CHARACTERS = 1 << 20
MAX_MESSAGE = 240
ASCII_CLASSES = "dw"  # as in JSON Schema's patterns; otherwise \d is any script's digit

# With unbounded white space between JSON's tokens, a weak model never gets to the next one.
JSON_DEFAULTS = {"whitespace_pattern": r"[ \t\r\n]{1,24}", "coerce_one_of": True}

_CONTAINERS = (Mapping, list, tuple)

Form = dict[str, Any]  # one entry of llguidance's list of grammars


def check_form(options: Mapping[str, Any]) -> Form | None:
    given = [name for name in FORM_OPTIONS if options.get(name) is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} were given together; give one of them")
    if not given:
        return None
    name, value = given[0], options[given[0]]
    if name == "json_schema":
        return _json_form(value)
    if not isinstance(value, str) or len(value) > MAX_CHARACTERS:
        raise InputError(f"{name} is {value!r:.80}; give text of at most {MAX_CHARACTERS:,} characters")
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        value.encode()
        return lark_form(
            f"start: /{regex_to_lark(value, ASCII_CLASSES)}/" if name == "regex" else any_to_lark(value)
        )
    except Exception as error:  # the converter from GBNF has no error type of its own
        raise InputError(f"the {name} is not valid ({excerpt(error)}); correct it") from None


def loosened(schema: Any) -> Any:
    """A schema that llguidance can compile, and that allows every answer that `schema` allows."""
    return schema


def lark_form(source: str) -> Form:
    return {"lark_grammar": source}


def either(first: Form, second: Form) -> list[Form]:
    return [lark_form("start: @first | @second"), {"name": "first", **first}, {"name": "second", **second}]


def check_depth(name: str, value: object) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [
            item.values() if isinstance(item, Mapping) else item
            for item in level
            if isinstance(item, _CONTAINERS)
        ]
        if not nested:
            return
        level = [member for members in nested for member in members]
    raise InputError(f"{name} nests objects and lists over {MAX_DEPTH} deep; flatten it with $defs")


def excerpt(message: object) -> str:
    return one_line(message)[:MAX_MESSAGE]


def _json_form(schema: object) -> Form:
    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema is {schema!r:.80}; give a schema such as {{'type': 'object'}}")
    check_depth("json_schema", schema)
    try:
        size = len(json.dumps(dict(schema), ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not JSON ({excerpt(error)}); correct it") from None
    if size > MAX_CHARACTERS:
        raise InputError(f"json_schema has {size:,} bytes; give at most {MAX_CHARACTERS:,}")
    return {"json_schema": {"x-guidance": JSON_DEFAULTS, **schema}}
