"""Reading the calls in a reply, by their syntax's entry."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Protocol

from sluice.text.calls.syntaxes import NAME, Body, Syntax
from sluice.text.calls.tools import NAME_CHARACTERS, Tool
from sluice.text.calls.xml_arguments import read_elements
from sluice.text.scanner import Scanner, Step

_NAME = re.compile(f"{NAME_CHARACTERS}*")
_NUMBERED = re.compile(r"\Afunctions\.|:[0-9]+\Z")
_MARK = re.compile(rf"{NAME}|<[^<>\s]*?(?:>|(?={NAME}))|[^<\s]+")
_ARGUMENTS_KEYS = ("arguments", "parameters")


class Calls(Protocol):
    def start_call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...


class CallReader:
    """What it reads and cannot make into a call stays held by the scanner, for the caller to release."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, Tool], scanner: Scanner, out: Calls) -> None:
        self._syntax, self._tools, self._scanner, self._out = syntax, tools, scanner, out
        firsts = (*_marks(syntax.opening)[:1], *_marks(syntax.before)[:1], syntax.other_opener)
        self.openers = tuple(filter(None, firsts))
        self.bare = syntax.bare

    def read(self) -> Step[None]:
        """From one of `openers`, or from where a bare call could start."""
        syntax, scanner = self._syntax, self._scanner
        opening = _marks(syntax.opening)
        yield from scanner.take(*filter(None, (*opening[:1], syntax.other_opener)))
        yield from scanner.take_all(opening[1:])
        while (yield from self._call()):
            yield from self._drop(syntax.after)
            if syntax.closing and (yield from self._drop(syntax.closing)):
                return
            yield from scanner.take_all(_marks(syntax.between))

    def _drop(self, text: str) -> Step[bool]:
        """Models leave out closing marks, so each is optional, and may be cut short."""
        found = False
        for mark in _marks(text):
            if found := bool((yield from self._scanner.take(mark))) or self._scanner.ends_within(mark):
                self._scanner.release()
        return found

    def _call(self) -> Step[bool]:
        scanner, name = self._scanner, ""
        for mark in _marks(self._syntax.before):
            if mark == NAME:
                yield from scanner.blanks()
                name = yield from scanner.word(_NAME)
            elif not (yield from scanner.take(mark)):
                return False
        if self._syntax.body is Body.ENVELOPE:
            return (yield from self._envelope())
        name = _NUMBERED.sub("", name) if self._syntax.numbered else name
        if self._syntax.body is Body.XML:
            if not self._start(name):
                return False
            yield from read_elements(scanner, self._tools.get(name) or Tool(name, {}), self._out.arguments)
            return bool((yield from scanner.sees("</function>", "</tool_call>")))
        yield from scanner.blanks()
        following = yield from scanner.sees("{", *_marks(self._syntax.after))
        if not following or not self._start(name):
            return False
        if following == "{":
            yield from scanner.json_object(self._out.arguments)
        else:
            self._out.arguments("{}")
        return True

    def _envelope(self) -> Step[bool]:
        """Arguments that follow the name are streamed. In any other order the call waits for its end."""
        scanner = self._scanner
        fields: dict[str, str] = {}
        mark = yield from scanner.take("{")
        while mark in ("{", ","):
            key = yield from self._string()
            if key not in ("name", "type", "id", *_ARGUMENTS_KEYS) or not (yield from scanner.take(":")):
                return False
            key = "arguments" if key in _ARGUMENTS_KEYS else key
            yield from scanner.blanks()
            if key in fields:
                return False
            if key != "arguments" or not (yield from scanner.sees("{")):
                value = yield from self._string()
            elif "name" in fields:
                self._start(fields["name"])
                yield from scanner.json_object(self._out.arguments)
                yield from self._drop("}")
                return True
            else:
                pieces: list[str] = []
                yield from scanner.json_object(pieces.append)
                scanner.hold(value := "".join(pieces))
            if value is None or (key == "name" and not self._is_name(value)):
                return False
            fields[key] = value
            mark = yield from scanner.take(",", "}")
        arguments = fields.get("arguments", "" if self.bare else "{}")
        if not mark or not arguments.startswith("{") or not self._start(fields.get("name", "")):
            return False
        self._out.arguments(arguments)
        return True

    def _string(self) -> Step[str | None]:
        yield from self._scanner.blanks()
        if not (yield from self._scanner.sees('"')):
            return None
        pieces: list[str] = []
        yield from self._scanner.json_string(pieces.append)
        self._scanner.hold(source := "".join(pieces))
        try:
            text: str = json.loads(source)
            text.encode()  # an escape can spell half of a surrogate pair
        except ValueError:
            return None
        return text

    def _is_name(self, name: str) -> bool:
        """A tagged call to an unknown tool is still a call, and the client can tell the model so."""
        return name in self._tools if self.bare else bool(name and _NAME.fullmatch(name))

    def _start(self, name: str) -> bool:
        if known := self._is_name(name):
            self._scanner.release()
            self._out.start_call(name)
        return known


@cache
def _marks(text: str) -> tuple[str, ...]:
    """A syntax's text, cut where a model may put any white space."""
    return tuple(_MARK.findall(text))
