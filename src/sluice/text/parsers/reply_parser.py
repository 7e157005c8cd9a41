"""Splits a reply into reasoning, content and tool calls as it arrives."""

from collections.abc import Mapping

from sluice.text.parsers.headers import Header
from sluice.text.parsers.replies import CallArguments, CallStart, Content, Part, Reasoning
from sluice.text.parsers.scanner import Scanner, Step
from sluice.text.template.chat_prompt import ReasoningMarks
from sluice.text.tool_calls.json_arguments import JsonReader
from sluice.text.tool_calls.reader import CallReader
from sluice.text.tool_calls.syntaxes import Syntax
from sluice.text.tool_calls.tools import Tool


class StreamingParser:
    """Without `tools`, nothing is read as a call. A call's id is `id_stem` followed by the call's number."""

    def __init__(
        self,
        reasoning: ReasoningMarks | None,
        syntax: Syntax,
        tools: Mapping[str, Tool],
        parallel: bool,
        id_stem: str,
    ) -> None:
        self._scanner, self._out = Scanner(), _Output(parallel, id_stem)
        self._syntax, self._tools = syntax, tools
        self._steps = self._read(reasoning)

    def push(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._steps, None)
        return self._out.take()

    def finish(self, cut: bool = False) -> list[Part]:
        self._scanner.end(cut)
        return self.push("")

    def _read(self, marks: ReasoningMarks | None) -> Step[None]:
        scanner, out = self._scanner, self._out
        answer_end: tuple[str, ...] = ()
        if marks and (marks.open or (yield from scanner.take(marks.opener))):
            yield from self._reasoning(marks, "" if marks.open else marks.label)
            if marks.answer_tags and (yield from scanner.take(marks.answer_tags[0])):
                answer_end = marks.answer_tags[1:]
        yield from self._answer(scanner, answer_end, marks.tags if marks else ())
        while marks and (tag := (yield from scanner.skip(*marks.tags))):
            if tag == marks.opener:
                yield from self._reasoning(marks, marks.label)
            yield from self._answer(scanner, answer_end, marks.tags)
        out.end()

    def _answer(
        self, scanner: Scanner, answer_end: tuple[str, ...] = (), until: tuple[str, ...] = ()
    ) -> Step[None]:
        """Read content and calls, up to any of `until`. A tag in `answer_end` is dropped if it comes last."""
        out = self._out
        calls = CallReader(self._syntax, self._tools, scanner, out)
        openers = calls.openers if self._tools else ()
        if self._tools and (self._syntax.bare or any(slip.only_first for slip in self._syntax.slips)):
            yield from calls.read()
        while (yield from scanner.until((*openers, *answer_end, *until), out.content)):
            if (yield from scanner.sees(*until)):
                return
            if tag := (yield from scanner.skip(*answer_end)):
                if (yield from scanner.take_end()):
                    out.trim()
                else:
                    out.content(tag)
            elif not (yield from calls.read()):
                out.content((yield from scanner.skip(*openers)))

    def _reasoning(self, marks: ReasoningMarks, label: str) -> Step[None]:
        """Read the reasoning. Its closing tag ends it even inside a call, so it has its own scanner."""
        scanner, inner = self._scanner, Scanner()
        self._out.new_section()
        if label and not (yield from scanner.skip(label)):
            yield from scanner.take_end(label)
        steps = self._reasoning_or_calls(inner) if self._tools else inner.until((), self._out.reasoning)
        yield from scanner.section((marks.closer,), inner, steps, marks_cut=True)
        yield from scanner.skip(marks.closer)
        self._out.new_section()

    def _reasoning_or_calls(self, scanner: Scanner) -> Step[None]:
        """Read the reasoning's text. Whole calls that end the turn count as calls, and others as quotes."""
        trial = CallReader(self._syntax, self._tools, scanner, _Output(parallel=True, id_stem=""))
        while (yield from scanner.until(trial.openers, self._out.reasoning)):
            start = scanner.place
            while (yield from trial.read()) and trial.whole:
                if (yield from scanner.take_end()) and not scanner.cut:
                    scanner.rewind(start)
                    calls = CallReader(self._syntax, self._tools, scanner, self._out)
                    while (yield from calls.read()):
                        pass
                    return
            self._out.reasoning(scanner.since(start) or (yield from scanner.skip(*trial.openers)))


class MessageParser(StreamingParser):
    """The parser for a reply that consists of messages with headers."""

    def _read(self, marks: ReasoningMarks | None) -> Step[None]:
        assert marks and marks.headers
        scanner, headers = self._scanner, marks.headers
        header = Header(private=True) if marks.open else (yield from headers.read(scanner))
        while True:
            body = Scanner()
            if not (yield from scanner.section(headers.boundaries, body, self._message(header, body))):
                break
            header = yield from headers.read(scanner)
        self._out.end()

    def _message(self, header: Header, body: Scanner) -> Step[None]:
        out, has_tags = self._out, bool(self._tools) and not self._syntax.bare
        if header.tool and self._tools:
            yield from self._addressed_call(header.tool, body)
        if not (yield from body.peek()):
            return
        if header.private or out.has_text:
            out.new_section()
        if header.private:
            yield from self._reasoning_or_calls(body) if has_tags else body.until((), out.reasoning)
            out.new_section()
        elif has_tags:
            yield from self._answer(body)
        else:
            yield from body.until((), out.content)

    def _addressed_call(self, name: str, body: Scanner) -> Step[None]:
        """Read a message to a tool as a call if it holds a JSON object, or nothing."""
        yield from body.blanks()
        if (yield from body.sees("{")):
            self._out.start_call(name)
            yield from JsonReader(body, (), self._out.arguments).value()
            yield from body.blanks()
        elif body.exhausted and not body.cut:
            self._out.start_call(name)
            self._out.arguments("{}")


class _Output:
    """Collects the parts. White space is held back, since it is dropped around reasoning and calls."""

    def __init__(self, parallel: bool, id_stem: str) -> None:
        self._parallel, self._id_stem = parallel, id_stem
        self._parts: list[Part] = []
        self._pieces: list[str] = []  # the pieces of the current call's arguments
        self._blanks: list[str] = []
        self._calls = 0
        self._trim_start = False
        self._gaps: dict[type, str] = {}  # what precedes the next text of each kind that has had any

    @property
    def has_text(self) -> bool:
        return bool(self._gaps)

    def take(self) -> list[Part]:
        self._join_arguments()
        parts, self._parts = self._parts, []
        return parts

    def trim(self) -> None:
        """Drop the white space on both sides of this point."""
        self._blanks, self._trim_start = [], True

    def new_section(self) -> None:
        """Trim here, and set later reasoning or content apart from the earlier by an empty line."""
        self.trim()
        self._gaps = dict.fromkeys(self._gaps, "\n\n")

    def reasoning(self, text: str) -> None:
        self._text(Reasoning, text)

    def content(self, text: str) -> None:
        self._text(Content, text)

    def start_call(self, name: str) -> None:
        self._join_arguments()
        self._blanks, self._trim_start = [], Content not in self._gaps
        if self._parallel or not self._calls:
            self._parts.append(CallStart(self._calls, f"{self._id_stem}{self._calls:04x}", name))
        self._calls += 1

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self._calls == 1):
            self._pieces.append(text)

    def end(self) -> None:
        if self._blanks and not self._calls:
            self._parts.append(Content("".join(self._blanks)))

    def _text(self, kind: type[Reasoning | Content], text: str) -> None:
        if text := self._settled(text):
            self._join_arguments()
            self._parts.append(kind(self._gaps.get(kind, "") + text))
            self._gaps[kind] = ""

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
