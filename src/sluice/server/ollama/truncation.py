"""Drops the oldest turns of a conversation that has outgrown the context, as Ollama's clients expect."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

from sluice.engine.engine import Engine
from sluice.engine.prompts import PreparedPrompt
from sluice.errors import ContextError
from sluice.server.errors import log
from sluice.server.images import Messages, readable
from sluice.server.jobs import Job

# An answer cannot go beyond the context, so it is left one part in this many of that, up to MAX_ROOM tokens.
ROOM_SHARE, MAX_ROOM = 8, 2048
STRIDE_BYTES_PER_TOKEN = 0.5  # In English, this makes a stride about an eighth of the context.
IMAGE_BYTES = 2048  # An image counts as a text of this length.


@dataclass(frozen=True)
class TruncatingJob(Job):
    """Nothing is dropped if the client asked for a longer context than the engine has.

    `asked_context` may read the model's header, so it is called only for a conversation that is too long.
    """

    asked_context: Callable[[], int] = lambda: 0

    def prepare(self, engine: Engine) -> list[PreparedPrompt]:
        messages = readable(self.messages or (), engine)
        cuts = _cuts(messages, max(1, int(engine.context * STRIDE_BYTES_PER_TOKEN)))
        room = min(self.options.get("max_tokens") or MAX_ROOM, MAX_ROOM, engine.context // ROOM_SHARE)

        @cache
        def prepared(cut: int) -> list[PreparedPrompt]:
            return Job.prepare(replace(self, messages=_from(messages, cut)), engine)

        def fits(cut: int) -> bool:
            try:
                (prompt,) = prepared(cut)
                return prompt.compresses or len(prompt.encoded().tokens) + room <= engine.context
            except ContextError:
                return False

        if not cuts or fits(0) or self.asked_context() > engine.context:
            return prepared(0)
        cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
        dropped = len(messages) - len(_from(messages, cut))
        log.warning("Dropping the oldest %d messages to fit a context of %d tokens.", dropped, engine.context)
        return prepared(cut)


def _cuts(messages: Messages, stride: int) -> list[int]:
    """Returns the places from which the conversation may be kept. The last is that of its latest turn.

    The others lie about `stride` bytes apart, counted from the start. So the next few turns will choose the
    same one, and find their prompts in the prefix cache.
    """
    questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
    later = range(_latest_question(messages) + 2, len(messages))  # An agent's calls may fill the context too.
    starts = questions[1:] + [at for at in later if messages[at]["role"] == "assistant"]
    ends = list(accumulate(map(_size, messages)))
    firsts = {ends[at - 1] // stride: at for at in reversed(starts)}
    return sorted({*firsts.values(), *starts[-1:]})


def _size(message: Mapping[str, Any]) -> int:
    if isinstance(message["content"], str):
        return len(str(message).encode())
    return sum(len(part["text"].encode()) if "text" in part else IMAGE_BYTES for part in message["content"])


def _from(messages: Messages, cut: int) -> Messages:
    """Returns the messages from `cut` on, after any earlier that are the system's or the latest question."""
    question = _latest_question(messages)
    return [
        each for at, each in enumerate(messages) if at >= cut or at == question or each["role"] == "system"
    ]


def _latest_question(messages: Messages) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] == "user"), default=-1)
