"""Reading text that arrives in pieces as if it were all there.

Each step is a generator that yields when it needs more text, so a parser made of them is plain sequential
code, and cannot tell how its input was cut. No step looks at a character twice, but for the start of a mark.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]

_BLANKS = re.compile(r"\s*")
_STRING_TEXT = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}<`]*')


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text, self._at = "", 0
        self._held: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def hold(self, text: str) -> None:
        if text:
            self._held.append(text)

    def release(self) -> str:
        """What was read since the last release and given to no sink."""
        text, self._held = "".join(self._held), []
        return text

    def sees(self, *marks: str) -> Step[str]:
        """The first of `marks` that comes next, or ""."""
        for mark in marks:
            while (rest := self._text[self._at : self._at + len(mark)]) != mark:
                if self.ended or not mark.startswith(rest):
                    break
                yield
            else:
                return mark
        return ""

    def skip(self, *marks: str) -> Step[str]:
        """As `sees`, and moves past it."""
        mark = yield from self.sees(*marks)
        self._move(len(mark), self.hold)
        return mark

    def blanks(self) -> Step[None]:
        yield from self.run(_BLANKS, self.hold)

    def take(self, *marks: str) -> Step[str]:
        """As `skip`, after any white space."""
        yield from self.blanks()
        return (yield from self.skip(*marks))

    def take_all(self, marks: tuple[str, ...]) -> Step[bool]:
        for mark in marks:
            if not (yield from self.take(mark)):
                return False
        return True

    def ends_within(self, mark: str) -> bool:
        """Whether all that is left of the whole text is the start of `mark`. If so, it is read."""
        rest = self._text[self._at : self._at + len(mark)]
        return self.ended and mark.startswith(rest) and bool(self._move(len(rest), self.hold))

    def run(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        """Reads while `characters`, a repeated class, matches."""
        while True:
            found = characters.match(self._text, self._at)
            assert found is not None
            self._move(found.end() - self._at, sink)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Step[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        self.hold(word := "".join(pieces))
        return word

    def until(self, marks: tuple[str, ...], sink: Sink) -> Step[bool]:
        """Reads up to the first of `marks`, and says whether there was one."""
        search = _mark_or_its_start(marks).search
        while True:
            found = search(self._text, self._at)
            if found and found.lastindex:
                self._move(found.start() - self._at, sink)
                return True
            self._move((found.start() if found and not self.ended else len(self._text)) - self._at, sink)
            if self.ended:
                return False
            yield

    def json_string(self, sink: Sink) -> Step[None]:
        """Reads from the opening quote to the closing one."""
        self._move(1, sink)
        while True:
            yield from self.run(_STRING_TEXT, sink)
            if self.exhausted or self._move(1, sink) == '"':
                return
            while self._at == len(self._text) and not self.ended:
                yield
            self._move(1, sink)

    def json_object(self, sink: Sink) -> Step[None]:
        """Reads from an opening brace to its match, or to a tag or a fence, which JSON cannot have there."""
        depth = 0
        while not self.exhausted and (character := self._text[self._at]) not in "<`":
            if character == '"':
                yield from self.json_string(sink)
            else:
                depth += 1 if self._move(1, sink) == "{" else -1
            if not depth:
                return
            yield from self.run(_BETWEEN_STRINGS, sink)

    def _move(self, count: int, sink: Sink) -> str:
        text = self._text[self._at : self._at + count]
        if text:
            self._at += len(text)
            sink(text)
        return text


@cache
def _mark_or_its_start(marks: tuple[str, ...]) -> re.Pattern[str]:
    starts = sorted({mark[:end] for mark in marks for end in range(1, len(mark))})
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (marks, starts))
    return re.compile(rf"({whole})|(?:{begun})\Z")
