"""Turns arguments that are written as XML-like elements into JSON as they arrive."""

import json
import re

from sluice.text.parsers.scanner import Scanner, Sink, Step
from sluice.text.tool_calls.json_arguments import quoted, repaired, scalar
from sluice.text.tool_calls.syntaxes import NAME, Element, Syntax, marks
from sluice.text.tool_calls.tools import JSON_TYPES, Parameter, Tool
from sluice.util.json_values import parsed_or_none

_KINDS = {"[": "array", "{": "object", '"': "string"}
_LITERAL = re.compile(r"""[\[{]\s*['"].*[\]}]""", re.DOTALL)


class ElementReader:
    """Reads the arguments of one call.

    Nothing in a value is escaped, and models leave out closing tags. So the text after a tag decides whether
    the tag ends the value.
    """

    def __init__(self, scanner: Scanner, syntax: Syntax, element: Element, tool: Tool) -> None:
        self._scanner, self._element, self._tool = scanner, element, tool
        self._call_starts, self._call_ends = marks(syntax.before.partition(NAME)[0]), marks(syntax.after)
        self._key = re.compile(rf"[^<>\n{re.escape(element.middle[0])}]*")
        self._given: set[str] = set()
        # These end a value whose closing tag is missing.
        self._sequels = (*(f"\n{tag}" for tag in (element.opener, *self._call_ends)), self._call_ends[0])

    def read(self, sink: Sink) -> Step[None]:
        """Pass on the JSON object. It is left open if the reply is cut off before the call ends."""
        scanner, last = self._scanner, self._call_ends[0]
        sink("{")
        while (yield from scanner.take(self._element.opener)):
            key = yield from scanner.word(self._key)
            for mark in marks(self._element.middle):
                yield from scanner.take(mark)
            sink(f"{', ' if self._given else ''}{quoted(key)}: ")
            self._given.add(key)
            yield from self._value(self._tool.parameter(key), sink)
        if (yield from scanner.ahead(scanner.take(last))) or not (
            (yield from scanner.take_end(last)) and scanner.cut
        ):
            sink("}")

    def _value(self, parameter: Parameter, sink: Sink) -> Step[None]:
        scanner, element = self._scanner, self._element
        ends = (element.padding + element.closer, element.closer, *self._sequels)
        if not (yield from scanner.sees(*self._sequels)) and not (yield from scanner.skip(element.padding)):
            ends = (*ends, element.opener)  # The model writes its elements on one line.
        nulls = (word + end for word in ("null", "None") for end in ends)
        if parameter.is_text and not ("null" in parameter.types and (yield from scanner.sees(*nulls))):
            sink('"')
            if (yield from self._text(ends, lambda text: sink(quoted(text)[1:-1]))):
                sink('"')
        else:
            pieces: list[str] = []
            whole = yield from self._text(ends, pieces.append)
            sink(_typed("".join(pieces), parameter) if whole else "".join(pieces))

    def _text(self, ends: tuple[str, ...], sink: Sink) -> Step[bool]:
        """Pass on a value's text, and return False if it was cut off."""
        scanner = self._scanner
        while (yield from scanner.until(ends, sink)):
            if (yield from scanner.ahead(self._ends_here())):
                yield from scanner.take(self._element.closer)
                return True
            sink((yield from scanner.skip(*ends)))
        return not scanner.cut

    def _ends_here(self) -> Step[bool]:
        scanner, element, call_ends = self._scanner, self._element, self._call_ends
        tag = yield from scanner.take(element.opener, element.closer, *call_ends)
        if tag == element.opener:
            key = yield from scanner.word(self._key)
            return self._is_awaited(key) and bool((yield from scanner.sees(marks(element.middle)[0])))
        if tag == element.closer and (yield from scanner.take(element.opener, *call_ends)):
            return True
        is_closed = True
        if tag == call_ends[0]:
            is_closed = yield from scanner.take_all(call_ends[1:])
            if (yield from scanner.take(*self._call_starts)):
                return True
        if (yield from scanner.take_end(call_ends[0])):
            return True
        # Other text follows the tag. It belongs to the value if the value is closed further on.
        return is_closed and not (yield from scanner.until((element.closer,))) and not scanner.cut

    def _is_awaited(self, key: str) -> bool:
        return key not in self._given and (key in self._tool.properties or not self._tool.properties)


def _typed(text: str, parameter: Parameter) -> str:
    """Return `text` as JSON. It stays a string where a string is allowed and no other reading fits."""
    source, types = text.strip(), parameter.types
    if value := scalar(source):
        kind = JSON_TYPES[type(json.loads(value))]
        fits = kind in types or (kind == "integer" and "number" in types)
        return value if fits or "string" not in types else quoted(text)
    kind, value = _KINDS.get(source[:1], ""), None
    if kind and (kind in types or "string" not in types):
        is_meant = "string" not in types or (parameter.is_typed and _LITERAL.fullmatch(source))
        value = repaired(source) if is_meant or parsed_or_none(source) is not None else None
    return value or quoted(text)
