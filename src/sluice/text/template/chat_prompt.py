"""A chat prompt, with all that is needed to constrain and parse its reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sluice.text.parsers.headers import Headers
from sluice.text.parsers.replies import ReplyParser
from sluice.text.tool_calls.grammar import CallGrammars
from sluice.text.tool_calls.message_grammar import MessageGrammars
from sluice.vision import Picture

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "reasoning_effort",
    "template_options",
)


@dataclass(frozen=True)
class ImageRun:
    """Consecutive tokens whose embeddings are rows of an image's features."""

    position: int
    count: int
    picture: Picture
    first: int  # the row of the first token

    @property
    def end(self) -> int:
        return self.position + self.count


class Tokenized(NamedTuple):
    tokens: list[int]
    image_runs: Sequence[ImageRun]


@dataclass(frozen=True)
class SnapshotPositions:
    """The lengths, in tokens, of the prompt's prefixes that later prompts will repeat."""

    opening: int = 0  # the prefix shared with other conversations that have the same system prompt
    turns: tuple[int, ...] = ()  # the prefixes shared with this conversation's next prompts


@dataclass(frozen=True)
class ReasoningMarks:
    opener: str
    closer: str
    open: bool = False  # True if the prompt has opened the reasoning. Otherwise the reply may open it.
    answer_tags: tuple[str, str] | None = None  # The model may put these around the answer that follows.
    label: str = ""  # a word after the opener that is no part of the reasoning
    recurs: bool = False  # True if the model may open it anywhere, even after the prompt has closed it.
    closed: bool = False  # True if the prompt has closed it, so that no grammar lets the reply open it.
    headers: Headers | None = None  # the headers, if it is one of the messages that make up a reply

    @property
    def tags(self) -> tuple[str, ...]:
        """Return the tags that may come anywhere in a reply. Its text shows those that are control tokens."""
        return self.headers.tags if self.headers else (self.opener, self.closer) if self.recurs else ()


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # What users wrote is escaped in it, and images are left out.
    tokenize: Callable[[], Tokenized]  # The first call takes far longer than rendering did.
    snapshot_positions: Callable[[], SnapshotPositions]  # This renders the chat several more times.
    # The parser must be given the spelling of each control token in `markers`.
    parser: Callable[[], ReplyParser]
    markers: frozenset[int] = frozenset()
    reasoning: ReasoningMarks | None = None  # None if this reply will have none
    grammars: CallGrammars | None = None  # None if no tool may be called
    must_call: bool = False
    continues: bool = False  # True if the prompt holds the start of the reply.
    # Calls must obey these schemas, by tool name: those of strict tools, or all if a call is forced.
    bound_schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # These grammars cover the reasoning too. A reply has them if it starts with a message's header.
    message_grammars: MessageGrammars | None = None
    has_images: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.tokenize().tokens

    @property
    def call_grammar(self) -> str | None:
        """Return the Lark grammar of a forced reply after its reasoning. It is built on first use."""
        return self.grammars.calls if self.grammars else None

    @property
    def strict_grammar(self) -> str | None:
        """Return the Lark grammar for after the reasoning, if a tool is strict and no call is forced."""
        if self.grammars and self.bound_schemas and not self.must_call:
            return self.grammars.text_and_calls
        return None
