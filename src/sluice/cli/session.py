"""What a chat needs of a model, whether that is loaded in this process or in a server."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TextIO

from sluice.cli import terminal

Message = dict[str, Any]  # in OpenAI's form


class Piece(NamedTuple):
    text: str
    is_reasoning: bool


@dataclass(frozen=True)
class Figures:
    """The counts and timings of an answer that has ended."""

    prompt_tokens: int
    kept_tokens: int | None
    cached_tokens: int
    new_tokens: int
    finish_reason: str | None
    ttft_s: float | None
    decode_tok_s: float | None
    tokens_per_step: float | None = None
    json_fields: dict[str, Any] = field(default_factory=dict)  # for `chat --json`, which uses no server

    @property
    def context_used(self) -> int:
        return (self.kept_tokens or self.prompt_tokens) + self.new_tokens


class Answer(Protocol):
    def __iter__(self) -> Iterator[Piece]: ...

    @property
    def tokens_read(self) -> int:
        """The prompt's length after any compression."""

    def end(self) -> Figures | None:
        """Stop the answer if it is still going. A server gives no figures for one that was stopped."""


class Session(Protocol):
    name: str

    @property
    def description(self) -> str:
        """Where the model runs, in words that follow "on"."""

    @property
    def context(self) -> int: ...

    @property
    def max_prompt_characters(self) -> int | None: ...

    def check(self) -> None:
        """Raise what can be known to be wrong with the model without loading it."""

    def load(self) -> None:
        """Make the model ready to chat, or raise."""

    def release(self) -> None:
        """Free this process's memory. The model is loaded again if it is used again."""

    def ask(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Answer:
        """Start an answer. `options` are those of `Engine.chat`."""

    def check_message(self, message: Message) -> None:
        """Raise if the model could not read this as the only message."""

    def note_setup(self, *, verbose: bool) -> None: ...

    def stats(self, rows: Mapping[str, str]) -> str:
        """Return the text of /stats, with the chat's own `rows` in it."""


class Display:
    """Writes an answer to `output` as it comes, and its reasoning, set apart, to standard error."""

    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._pieces: list[Piece] = []
        self._in_reasoning = self._in_line = False

    def show(self, answer: Answer) -> None:
        try:
            for piece in answer:
                self._pieces.append(piece)
                self._turn_to(reasoning=piece.is_reasoning)
                if piece.is_reasoning:
                    terminal.note(piece.text, end="")
                else:
                    self._in_line = True
                    terminal.write(piece.text, self._output, end="")
        finally:
            self._turn_to(reasoning=False)
            if self._in_line or not sys.exception():
                terminal.write("", self._output)

    @property
    def message(self) -> Message:
        """What has been shown, as the assistant's message."""
        content = "".join(piece.text for piece in self._pieces if not piece.is_reasoning)
        reasoning = "".join(piece.text for piece in self._pieces if piece.is_reasoning)
        return {"role": "assistant", "content": content} | (
            {"reasoning_content": reasoning} if reasoning else {}
        )

    def _turn_to(self, *, reasoning: bool) -> None:
        if reasoning != self._in_reasoning:
            self._in_reasoning = reasoning
            terminal.note("\n" * self._in_line + "[Reasoning]" if reasoning else "\n[End of reasoning]\n")
