"""Arguments that are written as `<parameter=KEY>` elements, turned into JSON as they arrive."""

import json
import re
from typing import NoReturn

from sluice.text.calls.tools import JSON_TYPES, Parameter, Tool
from sluice.text.scanner import Scanner, Sink, Step

_OPEN, _CLOSE, _LAST = "<parameter=", "</parameter>", "</function>"
_ENDS = ("\n" + _CLOSE, _CLOSE)
_KEY = re.compile(r"[^<>\n]*")
_NULLS = tuple(word + end for word in ("null", "None") for end in _ENDS)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def read_elements(scanner: Scanner, tool: Tool, sink: Sink) -> Step[None]:
    """The object is left open if the text ends before the function does, as JSON that was cut would be."""
    sink("{")
    separator = ""
    while (yield from scanner.take(_OPEN)):
        key = yield from scanner.word(_KEY)
        if not (yield from scanner.skip(">")):
            return
        yield from scanner.skip("\n")
        scanner.release()
        sink(f"{separator}{_quoted(key)}: ")
        separator = ", "
        yield from _value(scanner, tool.parameter(key), sink)
    if (yield from scanner.sees(_LAST, "</tool_call>")):
        sink("}")


def _value(scanner: Scanner, parameter: Parameter, sink: Sink) -> Step[None]:
    if parameter.is_text and not ("null" in parameter.types and (yield from scanner.sees(*_NULLS))):
        sink('"')
        if (yield from _text(scanner, lambda text: sink(_quoted(text)[1:-1]))):
            sink('"')
    else:
        pieces: list[str] = []
        whole = yield from _text(scanner, pieces.append)
        sink(_typed("".join(pieces), parameter) if whole else "".join(pieces))


def _text(scanner: Scanner, sink: Sink) -> Step[bool]:
    """Nothing in a value is escaped, so a closing tag counts only before what can follow a parameter."""
    while (yield from scanner.until(_ENDS, sink)):
        yield from scanner.skip(*_ENDS)
        yield from scanner.blanks()
        if (yield from scanner.sees(_OPEN, _LAST, "</tool_call>")) or scanner.exhausted:
            scanner.release()
            return True
        sink(scanner.release())
    return False


def _typed(text: str, parameter: Parameter) -> str:
    """`text` as JSON: itself if it is JSON of a type that fits, or that no string would fit better."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = JSON_TYPES[type(json.loads(source, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        return _quoted(text)
    types = parameter.types
    fits = kind in types or (kind == "integer" and "number" in types)
    return source if fits or "string" not in types else _quoted(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
