"""Validates an answer's form (a JSON schema, a regex or a grammar) and translates it for llguidance."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from sluice.errors import InputError, one_line
from sluice.sampling.gbnf import TokenNames, gbnf_to_lark, is_gbnf, names_tokens
from sluice.sampling.json_schema.exact import exact_grammar
from sluice.sampling.json_schema.native import native_schema
from sluice.sampling.json_schema.normal import normal_form
from sluice.sampling.json_schema.numbers import is_native_value
from sluice.sampling.json_schema.rewriting import rewritten
from sluice.sampling.patterns import Pattern
from sluice.util.json_values import nests_beyond

FORM_OPTIONS = ("json_schema", "regex", "grammar")
MAX_DEPTH = 32
MAX_CHARACTERS = 1 << 20
MAX_MESSAGE = 240
CACHED_FORMS = 8  # The choices of a request, and the turns of an agent, repeat their form.

JSON_DEFAULTS = {
    "whitespace_pattern": r"[ \t\r\n]{1,24}",  # Without a limit, a weak model never gets to the next value.
    "json_allow_general_unicode_escapes": True,  # Otherwise \u00 could only go on as a control character.
}

_INLINE_SCHEMA = re.compile(r"%json\s*(?=\{)")

Form = dict[str, Any]  # One entry of llguidance's list of grammars, once `with_token_ids` has seen it.


def check_form(options: Mapping[str, Any]) -> Form | None:
    given = [name for name in FORM_OPTIONS if options.get(name) is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} were given together; give one of them")
    if not given:
        return None
    name, value = given[0], options[given[0]]
    if name == "json_schema":
        return _json_form(_schema_text(value))
    if not isinstance(value, str) or len(value) > MAX_CHARACTERS:
        raise InputError(f"{name} is {value!r:.80}; give text of at most {MAX_CHARACTERS:,} characters")
    try:
        value.encode()
        return _regex_form(value) if name == "regex" else _grammar_form(value.removeprefix("\ufeff"))
    except (ValueError, OverflowError, RecursionError) as error:
        raise _invalid(name, error) from None


def with_token_ids(form: Form, names: TokenNames) -> Form:
    """Translates a GBNF grammar that refers to tokens, which is possible only with the vocabulary."""
    if "gbnf" not in form:
        return form
    try:
        grammar = lark_form(gbnf_to_lark(form["gbnf"], names))
    except (ValueError, RecursionError) as error:
        raise _invalid("grammar", error) from None
    return {key: value for key, value in form.items() if key != "gbnf"} | grammar


def loosened(schema: Any) -> dict[str, Any]:
    """Returns a schema that llguidance can compile, and that allows every answer that `schema` allows."""
    return _as_object(native_schema(*rewritten(normal_form(schema, strict=False))))


def lark_form(source: str) -> Form:
    return {"lark_grammar": source}


def either(first: Form, second: Form) -> list[Form]:
    return [lark_form("start: @first | @second"), {"name": "first", **first}, {"name": "second", **second}]


def check_depth(name: str, value: object) -> None:
    if nests_beyond(value, MAX_DEPTH):
        raise InputError(f"{name} nests objects and lists over {MAX_DEPTH} deep; flatten it with $defs")


def excerpt(message: object) -> str:
    return one_line(message)[:MAX_MESSAGE]


def _invalid(name: str, error: Exception) -> InputError:
    problem = "it nests too deeply" if isinstance(error, RecursionError) else excerpt(error)
    return InputError(f"the {name} is not valid ({problem}); correct it")


def _regex_form(source: str) -> Form:
    pattern = Pattern(source)
    if not pattern.exact:
        raise ValueError("it has look-around, a word boundary, a back-reference or a possessive part")
    return lark_form(f"start: /(?:{pattern.grammar})/")


@lru_cache(CACHED_FORMS)
def _grammar_form(source: str) -> Form:
    if is_gbnf(source):
        return {"gbnf": source} if names_tokens(source) else lark_form(gbnf_to_lark(source, None))
    for inline in _INLINE_SCHEMA.finditer(source):
        schema = None
        with suppress(ValueError):  # llguidance reports what is not JSON.
            schema, _ = json.JSONDecoder().raw_decode(source, inline.end())
        if not is_native_value(schema):
            raise ValueError("a %json has a number beyond 2^53, which only json_schema can hold exactly")
    return lark_form(source)


def _schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema is {schema!r:.80}; give a schema such as {{'type': 'object'}}")
    check_depth("json_schema", schema)
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not JSON ({excerpt(error)}); correct it") from None
    if size > MAX_CHARACTERS:
        raise InputError(f"json_schema has {size:,} bytes; give at most {MAX_CHARACTERS:,}")
    return text


@lru_cache(CACHED_FORMS)
def _json_form(text: str) -> Form:
    schema = json.loads(text)
    root, definitions = rewritten(normal_form(schema, strict=True))
    if grammar := exact_grammar(root, definitions, JSON_DEFAULTS):
        return lark_form(grammar)
    options = schema.get("x-guidance", JSON_DEFAULTS)
    return {"json_schema": {"x-guidance": options, **_as_object(native_schema(root, definitions))}}


def _as_object(schema: Any) -> dict[str, Any]:
    """Returns the schema as an object, since `true` and `false` cannot hold llguidance's options."""
    return schema if isinstance(schema, dict) else {} if schema else {"enum": []}
