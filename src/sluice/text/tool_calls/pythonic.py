"""LFM2's calls, which are a Python list, such as `<|tool_call_start|>[f(a='x', n=1)]<|tool_call_end|>`."""

import json
import re
import sys
from collections.abc import Collection
from dataclasses import replace

from sluice.text.parsers.scanner import Scanner, Sink, Step, discard
from sluice.text.tool_calls.argument_rules import LEFT_TO_LLGUIDANCE, ArgumentRules, literal
from sluice.text.tool_calls.json_arguments import MAX_DEPTH, QUOTES, JsonReader, quoted, repaired
from sluice.text.tool_calls.syntaxes import NAME, PROBE, Body, Notation, Syntax
from sluice.text.tool_calls.tools import NAME_CHARACTERS, Schema

_KEY = r"[\w.$-]"
_KEY_RUN, _NAME_RUN = re.compile(f"{_KEY}*"), re.compile(f"{NAME_CHARACTERS}*")
_CODE_POINT = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})")
_SURROGATES = range(0xD800, 0xE000)
_PLAIN_KEY = r"/'[^'\\\x00-\x1f]*'/"
# A constrained value may be spelled as in JSON or, if its schema is only one of these types, as here.
_IN_PYTHON = {
    "string": r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/""",
    "boolean": '"True" | "False"',
    "null": '"None"',
}


class _Reader(JsonReader):
    """Reads keyword arguments as an object. Its values may mix Python's spelling with JSON's."""

    def __init__(self, scanner: Scanner, ends: tuple[str, ...], sink: Sink) -> None:
        super().__init__(scanner, (*ends, ")"), sink)
        self._tags = ends

    def value(self, closers: str = "") -> Step[bool]:
        scanner = self._scanner
        if len(closers) >= MAX_DEPTH or not (yield from scanner.skip("(")):
            return (yield from super().value(closers))
        if closers or not (yield from scanner.ahead(self._unpacks())):
            return (yield from self._parenthesised(closers))
        yield from self._unpacks()
        yield from super().value(")")
        return bool((yield from scanner.take(")")))

    def string(self, closer: str = "") -> Step[None]:
        scanner, sink = self._scanner, self._sink
        if not closer or not (quotes := (yield from scanner.skip(*(quote * 3 for quote in QUOTES)))):
            return (yield from super().string(closer))
        sink('"')
        while (yield from scanner.until((quotes, "\\"), lambda text: sink(quoted(text)[1:-1]))):
            if (yield from scanner.skip(quotes)):
                return sink('"')
            sink((yield from self._escape()))
        return self._supply('"')

    def _unpacks(self) -> Step[str]:
        """Read up to a dictionary that holds all the arguments, if there is one."""
        yield from self._scanner.take("**")
        yield from self._scanner.blanks()
        return (yield from self._scanner.sees("{"))

    def _parenthesised(self, outer: str) -> Step[bool]:
        """Read the arguments, or a tuple among them. An argument without a keyword gets its number as one."""
        scanner, sink, count = self._scanner, self._sink, 0
        opener, closer = "[]" if outer else "{}"
        sink(opener)
        while True:
            yield from self._gap()
            if (yield from scanner.skip(")")):
                sink(closer)
                return True
            if (yield from self._at_end()) or (yield from scanner.ahead(self._closes_list())):
                self._supply(closer)
                return False
            if (yield from scanner.skip("]", "}")):  # The bracket closes nothing that is open.
                continue
            sink(", " * bool(count))
            if not outer:
                sink(f"{(yield from self._keyword()) or quoted(str(count))}: ")
            count += 1
            yield from self.value(outer + ("]" if outer else ")"))

    def _keyword(self) -> Step[str]:
        """Read `key=` and return the key as JSON, or read nothing and return an empty string."""
        scanner, start, pieces = self._scanner, self._scanner.place, list[str]()
        if (yield from scanner.sees(*QUOTES)):
            yield from JsonReader(scanner, self._tags, pieces.append).string()
        elif word := (yield from scanner.word(_KEY_RUN)):
            pieces.append(quoted(word))
        if pieces and (yield from scanner.take("=", ":")):
            yield from scanner.blanks()
            return "".join(pieces)
        scanner.rewind(start)
        return ""

    def _closes_list(self) -> Step[bool]:
        scanner = self._scanner
        closed = yield from scanner.take("]")
        return bool((yield from scanner.take(*self._tags))) or (bool(closed) and (yield from self._is_last()))

    def _is_last(self) -> Step[bool]:
        return (yield from self._scanner.take_end(self._tags[0]))

    def _goes_on(self, closer: str) -> Step[bool]:
        """Templates print strings unescaped, so a quote ends one only before a keyword or the call's end."""
        scanner = self._scanner
        if closer != ")":
            return (yield from super()._goes_on(closer))
        gap = yield from self._gap()
        if not (yield from scanner.skip(")")):
            if (yield from scanner.ahead(self._closes_list())) or (yield from self._is_last()):
                return True
            if "," not in gap:
                return False
            if (yield from self._keyword()):
                return True
            yield from scanner.run(_KEY_RUN, discard)
            return scanner.exhausted and scanner.cut
        if (yield from scanner.take(",")):
            yield from scanner.blanks()
            name = yield from scanner.word(_NAME_RUN)
            return bool(name and (yield from scanner.sees("("))) or (yield from self._ends_list())
        return (yield from self._ends_list())

    def _ends_list(self) -> Step[bool]:
        """Text may follow a list that has no closing tag, but not the rest of a string."""
        scanner = self._scanner
        if (yield from scanner.ahead(self._closes_list())) or (yield from self._is_last()):
            return True
        return bool((yield from scanner.take("]"))) and not (yield from scanner.until(self._tags[:1]))

    def _escape(self) -> Step[str]:
        scanner = self._scanner
        length = {"x": 4, "U": 10}.get((yield from scanner.peek(2))[1:])
        if length and _CODE_POINT.fullmatch(escape := (yield from scanner.peek(length))):
            code = int(escape[2:], 16)
            if code <= sys.maxunicode and code not in _SURROGATES:
                scanner.advance(length)
                return quoted(chr(code))[1:-1]
        return (yield from super()._escape())


class _Rules(ArgumentRules):
    def _own_arguments(self, schema: Schema) -> str:
        if schema.keys() & LEFT_TO_LLGUIDANCE:
            return self._rules.define(f'"(**" {self._compiled(schema)} ")"')
        members = self._members(schema, self._keyword, self._other_keyword, '"="')
        return self._rules.define(f'"(" {members} ")"')

    def _keyword(self, key: str) -> str:
        return literal(_spelled_key(key))

    def _other_keyword(self, listed: Collection[str]) -> str:
        others = "".join(f" & ~{self._keyword(key)}" for key in listed)
        return self._rules.define(f"/[A-Za-z_][A-Za-z0-9_]*/{others}", "KEY")

    def _key(self, key: str) -> str:
        return f"({super()._key(key)} | {literal(repr(key))})"

    def _other_key(self, listed: Collection[str]) -> str:
        others = "".join(f" & ~{self._key(key)}" for key in listed)
        return f"({super()._other_key(listed)} | {self._rules.define(_PLAIN_KEY + others, 'KEY')})"

    def _compiled(self, schema: Schema) -> str:
        ways = [super()._compiled(schema)]
        if schema.keys() <= {"type"}:
            kinds = schema.get("type", list(_IN_PYTHON))
            ways += [way for kind, way in _IN_PYTHON.items() if kind == kinds or kind in list(kinds)]
        elif schema.keys() <= {"type", "enum"} and schema.get("type", "string") == "string":
            ways += [literal(repr(value)) for value in schema["enum"] if isinstance(value, str)]
        return self._rules.define(" | ".join(ways))


def _spelled_key(key: str) -> str:
    return key if re.fullmatch(f"{_KEY}+", key) else quoted(key)


def _written(arguments: str) -> str:
    values = json.loads(repaired(arguments) or "null")
    values = values if isinstance(values, dict) else {"arguments": arguments}
    spelled = {key: quoted(value) if isinstance(value, str) else repr(value) for key, value in values.items()}
    return f"({', '.join(f'{_spelled_key(key)}={value}' for key, value in spelled.items())})"


_TAGGED = Syntax(
    # Earlier templates print the tools and no calls.
    rf"<\|tool_call_start\|>\[{PROBE}\(|<\|im_start\|>system\nList of tools: (\[|<\|tool_list_start)",
    Body.JSON,
    before=NAME,
    between=", ",
    opening="<|tool_call_start|>[",
    closing="]<|tool_call_end|>",
    notation=Notation(_Reader, _Rules, "", opener="(", written=_written),
)
LFM2 = replace(_TAGGED, slips=(replace(_TAGGED, opening="[", tentative=True, only_first=True),))
