"""Splitting a reply, as it arrives, into reasoning, content and calls."""

import secrets
from collections.abc import Mapping

from sluice.text.calls.reader import CallReader
from sluice.text.calls.syntaxes import Syntax
from sluice.text.calls.tools import Tool
from sluice.text.chat_prompt import ReasoningMarks
from sluice.text.replies import CallArguments, CallStart, Content, Part, Reasoning
from sluice.text.scanner import Scanner, Step


class StreamingParser:
    """Nothing is read as a call if there are no `tools`."""

    def __init__(
        self, reasoning: ReasoningMarks | None, syntax: Syntax, tools: Mapping[str, Tool], parallel: bool
    ) -> None:
        self._scanner, self._out = Scanner(), _Output(parallel)
        reader = CallReader(syntax, tools, self._scanner, self._out) if tools else None
        self._steps = _read(self._scanner, reasoning, reader, self._out)

    def push(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._steps, None)
        return self._out.take()

    def finish(self, cut: bool = False) -> list[Part]:
        self._scanner.ended = True
        return self.push("")


class _Output:
    """White space waits for the text after it, since it is dropped around reasoning and calls."""

    def __init__(self, parallel: bool) -> None:
        self._parallel = parallel
        self._parts: list[Part] = []
        self._pieces: list[str] = []  # of the current call's arguments
        self._blanks: list[str] = []
        self._calls = 0
        self._trim_start = self._has_content = False

    def take(self) -> list[Part]:
        self._join_arguments()
        parts, self._parts = self._parts, []
        return parts

    def trim(self) -> None:
        """Drops the white space on both sides of this point."""
        self._blanks, self._trim_start = [], True

    def reasoning(self, text: str) -> None:
        if text := self._settled(text):
            self._parts.append(Reasoning(text))

    def content(self, text: str) -> None:
        if text := self._settled(text):
            self._join_arguments()
            self._parts.append(Content(text))
            self._has_content = True

    def start_call(self, name: str) -> None:
        self._join_arguments()
        self._blanks, self._trim_start = [], not self._has_content
        if self._parallel or not self._calls:
            self._parts.append(CallStart(self._calls, f"call_{secrets.token_hex(12)}", name))
        self._calls += 1

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self._calls == 1):
            self._pieces.append(text)

    def end(self) -> None:
        if self._blanks and not self._calls:
            self._parts.append(Content("".join(self._blanks)))

    def _join_arguments(self) -> None:
        if self._pieces:
            self._parts.append(CallArguments(self._calls - 1, "".join(self._pieces)))
            self._pieces = []

    def _settled(self, text: str) -> str:
        if self._trim_start:
            text = text.lstrip()
            self._trim_start = not text
        settled = text.rstrip()
        blank = text[len(settled) :]
        if settled and self._blanks:
            settled, self._blanks = "".join(self._blanks) + settled, []
        if blank:
            self._blanks.append(blank)
        return settled


def _read(
    scanner: Scanner, marks: ReasoningMarks | None, calls: CallReader | None, out: _Output
) -> Step[None]:
    if marks and (marks.open or (yield from scanner.take(marks.opener))):
        out.trim()
        yield from scanner.until((marks.closer,), out.reasoning)
        yield from scanner.skip(marks.closer)
        scanner.release()
        out.trim()
    if calls and calls.bare:
        yield from calls.read()
    out.content(scanner.release())
    while (yield from scanner.until(calls.openers if calls else (), out.content)):
        assert calls is not None
        yield from calls.read()
        out.content(scanner.release())
    out.end()
