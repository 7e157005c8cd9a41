"""Reads the tool calls in a reply, as their `Syntax` describes them."""

import json
import re
from collections.abc import Mapping
from typing import Protocol

from sluice.text.parsers.scanner import Scanner, Sink, Step
from sluice.text.tool_calls.json_arguments import QUOTES, JsonReader, repaired
from sluice.text.tool_calls.syntaxes import NAME, Body, Element, Syntax, marks
from sluice.text.tool_calls.tools import NAME_CHARACTERS, Tool
from sluice.text.tool_calls.xml_arguments import ElementReader

_NAME = re.compile(f"{NAME_CHARACTERS}*")
_NUMBERED = re.compile(r"\Afunctions\.|:[0-9]+\Z")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_LABELS = ("type", "id")  # These fields of an envelope say nothing about the call.


class Calls(Protocol):
    def start_call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...


class CallReader:
    """Reads calls from a scanner. Text that it cannot make into a call stays unread."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, Tool], scanner: Scanner, out: Calls) -> None:
        self._syntax, self._tools, self._scanner, self._out = syntax, tools, scanner, out
        self._syntaxes = (syntax, *syntax.slips)
        self.openers = tuple(dict.fromkeys(mark for each in self._syntaxes for mark in each.openers))
        self.whole = False  # True if the model itself closed the last call.

    def read(self) -> Step[bool]:
        """Read calls from one of `openers`, or from where a bare call could start. Tell if there were any."""
        start = self._scanner.place
        for syntax in self._syntaxes:
            self._syntax = syntax
            yield from self._calls()
            if self._scanner.place != start:
                return True
        return False

    def _calls(self) -> Step[None]:
        syntax, scanner, settled = self._syntax, self._scanner, self._scanner.place
        opening = marks(syntax.opening)
        opened = yield from scanner.take(*filter(None, (*opening[:1], syntax.other_opener)))
        if not opened and syntax.before == NAME:
            return
        yield from scanner.take_all(opening[1:])
        while (yield from self._call()):
            self.whole |= yield from self._drop(syntax.after)
            closed = yield from self._drop(syntax.closing)
            settled = scanner.place
            if closed or not self.whole:
                break
            yield from scanner.take_all(marks(syntax.between))
        scanner.rewind(settled)

    def _drop(self, text: str) -> Step[bool]:
        """Read the closing marks in `text`, and tell if any came. Models leave them out or cut them short."""
        scanner, start = self._scanner, self._scanner.place
        for mark in marks(text):
            if not (yield from scanner.take(mark)):
                yield from scanner.take_end(mark)
        return bool(scanner.since(start).strip())

    def _call(self) -> Step[bool]:
        syntax, scanner, name = self._syntax, self._scanner, ""
        for mark in marks(syntax.before):
            if mark == NAME:
                name = yield from self._word()
                if syntax.id_tag and (yield from scanner.take(syntax.id_tag)):
                    yield from self._word()
            elif not (yield from scanner.take(mark)) and not (name and (yield from self._before("{"))):
                return False
        if syntax.body is Body.ENVELOPE:
            return (yield from self._envelope())
        name = _NUMBERED.sub("", name) if syntax.numbered else name
        if (yield from self._before(syntax.notation.opener if syntax.notation else "{")):
            if started := self._start(name):
                self.whole = yield from self._json(self._out.arguments)
        elif isinstance(syntax.body, Element):
            is_sure = not (syntax.tentative or syntax.name_follows_tag)
            is_meant = is_sure or bool((yield from self._before(syntax.body.opener, marks(syntax.after)[0])))
            if started := is_meant and self._start(name):
                tool = self._tools.get(name) or Tool(name, {})
                yield from ElementReader(scanner, syntax, syntax.body, tool).read(self._out.arguments)
        else:
            ended = (yield from self._before(*syntax.ends)) or (
                (yield from scanner.take_end()) and not scanner.cut
            )
            if started := bool(ended) and self._start(name):
                self._out.arguments("{}")
        return started

    def _envelope(self) -> Step[bool]:
        """Read a JSON envelope. Arguments after the name are streamed, and others wait for the call's end."""
        scanner = self._scanner
        fields: dict[str, str] = {}
        mark = yield from scanner.take("{")
        while mark in ("{", ","):
            key = yield from self._string()
            key = "arguments" if key in _ARGUMENTS_KEYS else key
            if (
                key not in ("name", "arguments", *_LABELS)
                or key in fields
                or not (yield from scanner.take(":"))
            ):
                return False
            if key != "arguments":
                value = yield from self._string()
            elif "name" in fields and (yield from self._before("{")):
                self._start(fields["name"])
                self.whole = yield from self._json(self._out.arguments)
                yield from self._close_envelope()
                return True
            else:
                value = yield from self._held_arguments()
            if value is None or (key == "name" and not self._is_name(value)):
                return False
            fields[key] = value
            mark = yield from scanner.take(",", "}")
        arguments = fields.get("arguments", "" if self._syntax.tentative else "{}")
        if not arguments or not (mark or (yield from self._before(*self._syntax.ends))):
            return False
        if started := self._start(fields.get("name", "")):
            self._out.arguments(arguments)
            self.whole = True
        return started

    def _held_arguments(self) -> Step[str | None]:
        """Return the arguments as a JSON object. A model may also put them in a string, or write null."""
        pieces: list[str] = []
        yield from self._json(pieces.append)
        if self._scanner.exhausted:
            return None
        source = "".join(pieces).strip()
        if source.startswith('"'):
            source = repaired(json.loads(source)) or ""
        return "{}" if source in ("null", "[]") else source if source.startswith("{") else None

    def _close_envelope(self) -> Step[None]:
        scanner, settled = self._scanner, self._scanner.place
        while (yield from scanner.take(",")) and (yield from self._string()) in _LABELS:
            if not (yield from scanner.take(":")) or not _NAME.fullmatch((yield from self._string()) or " "):
                break
            settled = scanner.place
        scanner.rewind(settled)
        while (yield from scanner.take("}")):  # Models miscount their braces.
            pass

    def _json(self, sink: Sink) -> Step[bool]:
        yield from self._scanner.blanks()
        reader = self._syntax.notation.reader if self._syntax.notation else JsonReader
        return (yield from reader(self._scanner, self._syntax.ends, sink).value())

    def _string(self) -> Step[str | None]:
        yield from self._scanner.blanks()
        if not (yield from self._scanner.sees(*QUOTES)):
            return None
        pieces: list[str] = []
        yield from JsonReader(self._scanner, (), pieces.append).string()
        return None if self._scanner.exhausted else str(json.loads("".join(pieces)))

    def _word(self) -> Step[str]:
        yield from self._scanner.blanks()
        return (yield from self._scanner.word(_NAME))

    def _before(self, *following: str) -> Step[str]:
        return (yield from self._scanner.ahead(self._scanner.take(*following)))

    def _is_name(self, name: str) -> bool:
        """A tagged call to an unknown tool is still a call, and the client can tell the model so."""
        return name in self._tools if self._syntax.tentative else bool(name and _NAME.fullmatch(name))

    def _start(self, name: str) -> bool:
        if known := self._is_name(name):
            self._out.start_call(name)
            self.whole = False
        return known
