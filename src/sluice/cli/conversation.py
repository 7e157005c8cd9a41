"""The state of a chat: its system prompt, its settings and its turns."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from sluice.cli.images import text_of
from sluice.cli.session import Answer, Message, Session
from sluice.errors import ContextError
from sluice.sampling.options import MAX_TOKENS

ANSWER_SHARE = 1 / 4  # Earlier turns leave this share of the context free, unless `max_tokens` needs less.
IMAGE_CHARACTERS = 2000  # An image counts as a text of this length.

Turn = tuple[Message, Message]  # a message of the user, and its answer


@dataclass
class Conversation:
    """The oldest turns are dropped when the context is full.

    The system message always stays, and turns go whole, so the roles alternate as templates require. Dropping
    a turn changes the start of the prompt, so all the rest has to be computed again. Half of the history
    therefore goes at once, and the turns that follow find their prefix in the cache.
    """

    system: str | None
    options: dict[str, Any]
    turns: list[Turn] = field(default_factory=list)
    dropped: int = 0  # how many of the first turns the model no longer sees

    @property
    def transcript(self) -> list[Message]:
        """Every message, the dropped ones included."""
        return self._messages(self.turns)

    def ask(self, session: Session, question: Message) -> Answer:
        """Start the answer. A question that does not fit even alone is refused, and drops nothing.

        Only the engine knows how long a prompt is once it is compressed, so each history is simply tried.
        """
        kept = self.turns[self.dropped :]
        while True:
            try:
                answer = session.ask([*self._messages(kept), question], self.options)
            except ContextError:
                if not kept:
                    raise
            else:
                if not kept or answer.tokens_read <= self._longest_prompt(session.context):
                    self.dropped = len(self.turns) - len(kept)
                    return answer
                answer.end()
            kept = _newer_half(kept)

    def _longest_prompt(self, context: int) -> int:
        return context - min(self.options.get("max_tokens", MAX_TOKENS.default), int(context * ANSWER_SHARE))

    def _messages(self, turns: Sequence[Turn]) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return opening + [message for turn in turns for message in turn]


def _newer_half(turns: list[Turn]) -> list[Turn]:
    """Return the newest turns that hold no more than half of the characters."""
    image = " " * IMAGE_CHARACTERS
    ends = list(accumulate(sum(len(text_of(message, image)) for message in turn) for turn in turns))
    return turns[bisect_left(ends, ends[-1] / 2) + 1 :]
