"""A conversation made ready for the model, with all that is needed to constrain and read its reply."""

from collections.abc import Callable
from dataclasses import dataclass

from sluice.text.replies import ReplyParser

CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning", "template_options")


@dataclass(frozen=True)
class Landmarks:
    """How many of a prompt's tokens later prompts will repeat."""

    opening: int = 0  # those of another conversation with the same system prompt
    turns: tuple[int, ...] = ()  # those that continue this conversation


@dataclass(frozen=True)
class ReasoningMarks:
    opener: str
    closer: str
    open: bool  # the prompt has opened the reasoning; otherwise the reply may


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    landmarks: Callable[[], Landmarks]  # renders the conversation several times more
    parser: Callable[[], ReplyParser]  # it is also given `markers`, which are control tokens, spelled out
    markers: frozenset[int] = frozenset()
    reasoning: ReasoningMarks | None = None  # None if this reply will have none
    call_grammar: str | None = None  # Lark, of all that follows the reasoning in a reply of calls, if one may
    must_call: bool = False
    continues: bool = False  # the prompt holds the start of the reply


@dataclass(frozen=True)
class RenderedChat:
    """A conversation as text, in which what users wrote is escaped."""

    text: str
    continues: bool
    tokenize: Callable[[], ChatPrompt]
