"""A Lark grammar, in llguidance's dialect, of a reply that consists of calls."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sluice.text.calls.syntaxes import TAG, Body, Syntax, numbered_id
from sluice.text.calls.tools import Schema, Tool, choices

MAX_CALLS = 32  # a weak model repeats its call for as long as it may
MAX_COUNTED = 256  # characters of an XML string; llguidance spends lexer states on each
MAX_COPIED = 1 << 20  # characters of a tool's schema, over all the XML parameters that refer to it

# White space is one optional blank after a separator, so that a weak model cannot fill its answer with it.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "lenient": True,  # a keyword that llguidance lacks is not enforced, rather than the tool refused
}
# A bare call starts as a JSON answer does. llguidance keeps both open only if they skip the same white space.
_BARE_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,24}", "coerce_one_of": True, "lenient": True}
_UNSUPPORTED_PATTERN = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-around, back-references, word boundaries
_INDEX = "\0"
_END = "\n</parameter>"
_XML_RULES = r"""text[lazy]: /(?s:.*)<\/parameter>/
UNCLOSED: ~/(?s:.*)<\/parameter>(?s:.*)/"""


@dataclass(frozen=True)
class CallGrammars:
    """The grammars of one reply. Most replies need none, so each is written when it is first asked for."""

    syntax: Syntax
    tools: Mapping[str, Tool]
    parallel: bool
    controls: Mapping[str, int]
    grammar_schema: Callable[[Any], Any]

    @cached_property
    def calls(self) -> str:
        return call_grammar(self.syntax, self.tools.values(), self.parallel, self.controls)

    @cached_property
    def text_and_calls(self) -> str | None:
        return None


def call_grammar(syntax: Syntax, tools: Iterable[Tool], parallel: bool, controls: Mapping[str, int]) -> str:
    """`controls` has the id of each tag that is a control token."""
    if syntax.bare:
        return "start: " + " | ".join(_json(_envelope(syntax, tool), _BARE_OPTIONS) for tool in tools)

    def literal(text: str) -> str:
        pieces = filter(None, TAG.split(text)) if any(tag in text for tag in controls) else [text]
        return " ".join(f"<[{controls[piece]}]>" if piece in controls else _quoted(piece) for piece in pieces)

    opening = literal(syntax.opening)
    if syntax.opening and syntax.other_opener:
        opening = f"({opening} | {literal(TAG.sub(syntax.other_opener, syntax.opening, count=1))})"
    more = f"({literal(syntax.between)} call){{0,{MAX_CALLS - 1}}}" if parallel else ""
    rules: list[str] = []
    calls = []
    for number, tool in enumerate(tools):
        head = syntax.head(numbered_id(tool.name, _INDEX) if syntax.numbered else tool.name)
        calls.append(f"{' /[0-9]{1,4}/ '.join(map(literal, head.split(_INDEX)))} arguments{number}")
        if syntax.body is Body.XML:
            rules += _xml_rules(f"arguments{number}", tool)
        else:
            rules.append(f"arguments{number}: {_json(_closed(_enforceable(tool.schema, '#')))}")
    return "\n".join(
        [
            f"start: {opening} call {more} {literal(syntax.closing)}",
            f"call: ({' | '.join(calls)}) {literal(syntax.tail)}",
            *rules,
            _XML_RULES if syntax.body is Body.XML else "",
        ]
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _json(schema: Schema, options: Schema = _JSON_OPTIONS) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _envelope(syntax: Syntax, tool: Tool) -> Schema:
    arguments = _closed(_enforceable(tool.schema, f"#/properties/{syntax.arguments_key}"))
    fields = {"name": {"const": tool.name}, syntax.arguments_key: arguments}
    return _closed({"properties": fields, "required": list(fields)})


def _closed(schema: Schema) -> Schema:
    """Where a tool lists its parameters, the model is not to invent others."""
    listed = schema.get("properties")
    extended = any(key in schema for key in ("$ref", "allOf", "anyOf", "oneOf", "patternProperties"))
    if isinstance(listed, Mapping) and not extended and all(key in listed for key in _required(schema)):
        return {"additionalProperties": False, **schema, "type": "object"}
    return {**schema, "type": "object"}


def _required(schema: Schema) -> list[str]:
    required = schema.get("required")
    return list(map(str, required)) if isinstance(required, list | tuple) else []


def _enforceable(schema: Any, root: str) -> Any:
    """Without the patterns that llguidance would refuse, and with references that start at `root`."""
    if isinstance(schema, list | tuple):
        return [_enforceable(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if not isinstance(value, str):
            kept[key] = _enforceable(value, root)
        elif key == "$ref":
            kept[key] = value.replace("#", root, 1)
        elif key not in ("$schema", "$id") and not (key == "pattern" and _UNSUPPORTED_PATTERN.search(value)):
            kept[key] = value
    return kept


def _xml_rules(name: str, tool: Tool) -> Iterator[str]:
    """An element for each parameter, in the schema's order."""
    required, elements = dict.fromkeys(_required(tool.object_schema)), []
    referring = {key for key, schema in tool.properties.items() if _refers(schema)}
    unchecked = referring if len(referring) * len(json.dumps(tool.schema)) > MAX_COPIED else set()
    for number, key in enumerate({**tool.properties, **required}):
        if key in unchecked:
            value = "text"
        elif tool.properties.get(key) is False or not (parameter := tool.parameter(key)).types:
            continue  # no value fits
        elif not parameter.is_text:
            value = f"{_json(_property_schema(tool, key))} {_quoted(_END)}"
        elif "text" in (texts := [text for form in parameter.forms for text in _texts(form)]):
            value = "text"
        else:
            value = f"{name.upper()}_{number}"
            yield f"{value}: {' | '.join(texts)}"
        tag = _quoted(f"<parameter={key}>\n")
        elements.append(rf'({tag} {value} "\n")' + ("" if key in required else "?"))
    if "properties" not in tool.object_schema and not required:
        elements.append(r'(/<parameter=[A-Za-z0-9_]{1,64}>\n/ text "\n")*')
    yield f"{name}: " + (" ".join(elements) or '""')


def _refers(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)


def _property_schema(tool: Tool, key: str) -> Schema:
    """It stands alone, so it carries the tool's schema if it refers to a part of that."""
    root = "#/$defs/tool"
    schema = _enforceable(tool.properties.get(key), root)
    if not isinstance(schema, Mapping):
        return {}
    if _refers(schema):
        return {**schema, "$defs": {"tool": _enforceable(tool.schema, root)}}
    return schema


def _texts(form: Schema) -> list[str]:
    """The ways to write a string without quotes, each with its closing tag."""
    values = [None] if form.get("type") == "null" else choices(form)
    if values is not None:
        return [_quoted(("null" if value is None else value) + _END) for value in values]
    low, high = (
        str(length) if type(length) is int and 0 <= length <= MAX_COUNTED else ""
        for length in (form.get("minLength"), form.get("maxLength"))
    )
    return [f"(/(?s:.{{{low or 0},{high}}})/ & UNCLOSED) {_quoted(_END)}" if low or high else "text"]
