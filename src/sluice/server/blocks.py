"""Writes a reply as content blocks that are opened, filled and closed, for Messages and Responses."""

import json
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from sluice.engine.events import End, Event
from sluice.server.answers import Answer, StreamedResponse, StreamWriter, WholeResponse
from sluice.server.http.wire import dumps
from sluice.server.jobs import Job
from sluice.server.runs import Run
from sluice.text.parsers.replies import CallArguments, CallStart, Content, Reasoning


@dataclass
class Block:
    """Text, reasoning or a tool call, as the type of `first` says. A call's text is its arguments."""

    index: int
    first: Content | Reasoning | CallStart
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # The token limit ended the block.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """The call's parsed arguments, or None if they are no JSON object, as when it was cut off."""
        try:
            arguments = json.loads(self.text)
            dumps(arguments)  # This refuses the infinities that the parser lets through.
        except (ValueError, RecursionError):
            return None
        return arguments if isinstance(arguments, dict) else None


class BlockWriter(StreamWriter):
    """A writer for one choice, which can also build the non-streaming reply."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.blocks: list[Block] = []

    def write(self, choice: int, events: list[Event]) -> str:
        return "".join(map(self._write_one, events))

    @abstractmethod
    def block_opening(self, block: Block) -> str: ...

    @abstractmethod
    def block_piece(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def block_closing(self, block: Block) -> str: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """Returns the non-streaming body of a reply that has ended."""

    def _write_one(self, event: Event) -> str:
        last = self.blocks[-1] if self.blocks else None
        written = ""
        if isinstance(event, End) and last:
            last.cut = event.finish_reason != "stop"
            return self.block_closing(last)
        if isinstance(event, CallStart) or (
            isinstance(event, Content | Reasoning) and not (last and type(last.first) is type(event))
        ):
            written = self.block_closing(last) if last else ""
            self.blocks.append(last := Block(len(self.blocks), event))
            written += self.block_opening(last)
        if isinstance(event, Content | Reasoning | CallArguments) and last:
            last.pieces.append(event.text)
            written += self.block_piece(last, event.text)
        return written


def respond(job: Job, new_writer: Callable[[Run], BlockWriter], *, stream: bool) -> Response:
    """Returns the job's response. A whole reply goes through the writer too, so it matches a streamed one."""

    def render(run: Run, answers: list[Answer]) -> dict[str, Any]:
        writer = new_writer(run)
        writer.write(0, answers[0].events)
        return writer.whole()

    return StreamedResponse(job, new_writer) if stream else WholeResponse(job, render)
