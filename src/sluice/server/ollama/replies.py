"""Writes a reply in Ollama's format: as one object, or as one object a line."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from sluice.engine.events import End, Event, Logprob
from sluice.engine.generation import Generation
from sluice.server.answers import Answer
from sluice.server.blocks import Block, BlockWriter
from sluice.server.errors import ApiError
from sluice.server.http.wire import dumps
from sluice.server.ollama import context
from sluice.server.ollama.messages import Message
from sluice.server.ollama.request import Asked, Generate
from sluice.server.openai.chat import logprob_entry
from sluice.server.runs import Run
from sluice.text.parsers.replies import CallStart, Content, Reasoning

NANOSECONDS = 10**9


def ollama_error(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    """Swift's clients cannot parse a time that has no fraction of a second."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def reply(
    asked: Asked,
    text: str = "",
    thinking: str = "",
    calls: Iterable[Block] = (),
    *,
    reason: str | None = None,
) -> dict[str, Any]:
    """Returns a reply, or a piece of one if it has no `reason` for its end."""
    extras = {"thinking": thinking, "tool_calls": list(filter(None, map(_call, calls)))}
    said: dict[str, Any] = {name: value for name, value in extras.items() if value}
    if isinstance(asked, Generate):
        said = {"response": text, **said}
    else:
        said = {"message": {"role": "assistant", "content": text, **said}}
    ending = {"done": False} if reason is None else {"done": True, "done_reason": reason}
    return {"model": asked.model, "created_at": timestamp(time.time()), **said, **ending}


def _call(block: Block) -> dict[str, Any] | None:
    """Returns None unless the block is a finished call. Ollama's format cannot hold part of one."""
    if not isinstance(start := block.first, CallStart) or (arguments := block.arguments) is None:
        return None
    return {"id": start.id, "function": {"index": start.index, "name": start.name, "arguments": arguments}}


class LineWriter(BlockWriter):
    """A call is written once it is complete. A token's log-probability goes with the next line."""

    def __init__(self, asked: Asked, arrived: float, run: Run) -> None:
        """`arrived` is the request's time on the `time.perf_counter` clock."""
        super().__init__(run)
        self._asked, self._arrived = asked, arrived
        self._scores: list[Logprob] = []

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return self._line(reply(self._asked))

    def write(self, choice: int, events: list[Event]) -> str:
        text = ""
        for event in events:
            if isinstance(event, Logprob):
                self._scores.append(event)
            else:
                text += super().write(choice, [event])
        return text

    def block_opening(self, block: Block) -> str:
        return ""

    def block_piece(self, block: Block, text: str) -> str:
        if isinstance(block.first, Content):
            return self._line(reply(self._asked, text))
        return self._line(reply(self._asked, thinking=text)) if isinstance(block.first, Reasoning) else ""

    def block_closing(self, block: Block) -> str:
        return self._line(reply(self._asked, calls=[block])) if _call(block) else ""

    def closing(self) -> str:
        return self._line(reply(self._asked, reason=self.run.ends[0].finish_reason) | self._summary())

    def failure(self, error: ApiError) -> str:
        return dumps(ollama_error(error)) + "\n"

    def whole(self) -> dict[str, Any]:
        texts, reason = (self._text(Content), self._text(Reasoning)), self.run.ends[0].finish_reason
        return reply(self._asked, *texts, self.blocks, reason=reason) | self._summary()

    def _text(self, kind: type) -> str:
        return "".join(block.text for block in self.blocks if isinstance(block.first, kind))

    def _line(self, piece: dict[str, Any]) -> str:
        if self._scores:
            piece["logprobs"], self._scores = list(map(logprob_entry, self._scores)), []
        return dumps(piece) + "\n"

    def _summary(self) -> dict[str, Any]:
        asked, usage, generation = self._asked, self.run.usage, self.run.generations[0]
        seconds = {
            "total_duration": time.perf_counter() - self._arrived,
            "load_duration": self.run.load_seconds,
            "prompt_eval_duration": generation.ttft_s or 0,
            "eval_duration": _decoding_seconds(generation, self.run.ends[0]),
        }
        # Apps divide by the durations, so none is 0.
        summary: dict[str, Any] = {name: max(1, round(each * NANOSECONDS)) for name, each in seconds.items()}
        summary |= {
            "prompt_eval_count": usage.prompt,
            "prompt_eval_cached_count": usage.cached,
            "eval_count": usage.completion,
            **usage.kept_field,
        }
        if isinstance(asked, Generate) and not asked.is_raw:
            answer = Message(role="assistant", content=self._text(Content))
            summary["context"] = context.pack([*asked.messages, answer])
        return summary


def _decoding_seconds(generation: Generation, end: End) -> float:
    """Returns the time from the first token to the last. A stop token is taken to need the mean time."""
    if not (speed := generation.decode_tok_s):
        return time.perf_counter() - generation.submitted_at - (generation.ttft_s or 0)
    has_stop_token = end.finish_reason == "stop" and end.stop_string is None
    return (end.tokens - 1 + has_stop_token) / speed


def whole_reply(asked: Asked, arrived: float, run: Run, answers: list[Answer]) -> dict[str, Any]:
    writer = LineWriter(asked, arrived, run)
    writer.write(0, answers[0].events)
    return writer.whole() | ({"logprobs": map(logprob_entry, answers[0].scores)} if asked.logprobs else {})
