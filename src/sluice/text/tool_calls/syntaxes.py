"""How each family of models writes a tool call. One entry serves the parser, the grammar and the prompt."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import TYPE_CHECKING

from sluice.text.parsers.headers import Headers
from sluice.text.template.messages import Message

if TYPE_CHECKING:
    from sluice.text.template.capabilities import Capabilities
    from sluice.text.tool_calls.argument_rules import ArgumentRules
    from sluice.text.tool_calls.json_arguments import JsonReader

NAME = "NAME"  # the placeholder for the tool's name in a syntax
SHORT_ID = 9  # Mistral's call ids have this many letters and digits.
TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])")
_MARK = re.compile(rf'{NAME}|<[^<>\s]*?(?:>|(?: name=")?(?={NAME}))|\[[A-Z_]+\]|(?:(?!{NAME})[^<\s])+')

# A syntax's `sign` is a pattern that matches a call to this tool as the template prints it.
PROBE = "probe_tool"


class Body(Enum):
    ENVELOPE = auto()  # a JSON object of the name and the arguments
    JSON = auto()  # the arguments alone


@dataclass(frozen=True)
class Element:
    """An XML-like argument is `opener`, the key, `middle`, the value inside `padding`, `closer` and `gap`."""

    opener: str
    middle: str
    closer: str
    padding: str = ""
    gap: str = ""


@dataclass(frozen=True)
class Notation:
    """A variant of JSON that a syntax has for its arguments."""

    reader: "type[JsonReader]"
    rules: "type[ArgumentRules]"
    tags: str  # the tags that values can hold
    opener: str = "{"
    written: Callable[[str], str] = str  # It spells JSON arguments, for a template that does not print calls.


@dataclass(frozen=True)
class Syntax:
    """A reply's calls lie between `opening` and `closing`, and are separated by `between`.

    Each call is `before`, its body and `after`.
    """

    sign: str
    body: Body | Element
    before: str = ""
    after: str = ""
    between: str = ""
    opening: str = ""
    closing: str = ""
    other_opener: str = ""  # Models write this in place of the first tag of `opening`, or before a bare call.
    arguments_key: str = "arguments"
    numbered: bool = False  # True if the name is written as an id, functions.NAME:INDEX.
    id_tag: str = ""  # The name may be followed by this tag and an id that the model makes up.
    id_key: str = ""  # The envelope may end with such an id under this key.
    result_role: str = "tool"
    tools_in_system: bool = False  # The template takes the tools as JSON in the system message's `tools`.
    # True if prose can look like a call, which then needs a known tool and arguments.
    tentative: bool = False
    only_first: bool = False  # A slip that has no tag counts only at the start of an answer.
    slips: tuple["Syntax", ...] = ()  # the syntaxes that these models use by mistake, which are read too
    notation: Notation | None = None
    headers: Headers | None = None  # the headers, if a reply consists of messages and each call is one
    # This turns a past assistant message into the messages that the template prints whole.
    past_answer: Callable[[Message, "Capabilities"], list[Message]] = lambda message, _: [message]
    whole_tools: bool = False  # The template fails on a tool without a description or parameters.

    @property
    def bare(self) -> bool:
        """Tell whether calls have no tag that sets them apart from other JSON."""
        return not self.opening and not self.before

    @property
    def name_follows_tag(self) -> bool:
        """Tell whether a call opens with only a tag and a word, as prose that mentions the tag does."""
        return marks(self.before)[1:] == (NAME,)

    @property
    def tags(self) -> set[str]:
        around = self.opening + self.before + self.after + self.closing
        inside = self.other_opener + self.id_tag + (self.notation.tags if self.notation else "")
        return set(TAG.findall(around + inside))

    @property
    def openers(self) -> tuple[str, ...]:
        """Return the marks that can start a call."""
        first = (*marks(self.opening)[:1], *marks(self.before)[:1], self.other_opener)
        return () if self.only_first else tuple(mark for mark in first if mark not in ("", NAME))

    @property
    def ends(self) -> tuple[str, ...]:
        """Return the marks that end a call's arguments, even if their brackets are not closed."""
        return (*marks(self.after), *TAG.findall(self.closing), *self.openers)

    def head(self, name: str) -> str:
        """Return the text of a call that comes before its arguments."""
        if self.body is Body.ENVELOPE:
            return f'{self.before}{{"name": "{name}", "{self.arguments_key}": '
        return self.before.replace(NAME, name)

    @property
    def tail(self) -> str:
        return "}" + self.after if self.body is Body.ENVELOPE else self.after

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Write calls from their names and JSON arguments, for a template that does not print calls."""
        spelled = self.notation.written if self.notation else str
        written = [(name, self.head(name) + spelled(arguments) + self.tail) for name, arguments in calls]
        header = self.headers.calls[0].replace(NAME, written[0][0]) if self.headers else ""
        return header + self.opening + self.between.join(call for _, call in written) + self.closing


@cache
def marks(text: str) -> tuple[str, ...]:
    """Split a syntax's text into marks, between which a model may put any white space."""
    return tuple(_MARK.findall(text))


def numbered_id(name: str, index: object) -> str:
    return f"functions.{name}:{index}"


def _deepseek(sign: str, before: str, after: str, between: str) -> Syntax:
    return Syntax(
        sign,
        Body.JSON,
        before=f"<｜tool▁call▁begin｜>{before}",
        after=f"{after}<｜tool▁call▁end｜>",
        between=between,
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    )


def _glm(gap: str) -> Syntax:
    return Syntax(
        f"<tool_call>{PROBE}{gap}<arg_key>",
        Element("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap=gap),
        before=f"<tool_call>{NAME}{gap}",
        after="</tool_call>",
        between=gap,
        slips=(_HERMES,),
    )


_HERMES = Syntax(
    rf'<tool_call>\s*\{{"name": "{PROBE}"',
    Body.ENVELOPE,
    before="<tool_call>\n",
    after="\n</tool_call>",
    between="\n",
)
_FUNCTION = Syntax(
    rf"<tool_call>\s*<function={PROBE}>",
    Element("<parameter=", ">", "</parameter>", padding="\n", gap="\n"),
    before=f"<tool_call>\n<function={NAME}>\n",
    after="</function>\n</tool_call>",
    between="\n",
)
_UNTAGGED = replace(_FUNCTION, before=f"<function={NAME}>\n", tentative=True)
QWEN3 = replace(_HERMES, slips=(_FUNCTION, _UNTAGGED))
QWEN35 = replace(_FUNCTION, slips=(_UNTAGGED, _HERMES))
GLM45, GLM47 = _glm("\n"), _glm("")
PHI4_MINI = Syntax(
    rf'<\|tool\|>\[\{{"name": "{PROBE}"',  # The template prints tools but no calls.
    Body.ENVELOPE,
    between=", ",
    opening="<|tool_call|>[",
    closing="]<|/tool_call|>",
    result_role="tool_response",
    tools_in_system=True,
)
LLAMA3 = Syntax(
    rf'\{{"name": "{PROBE}", "parameters": \{{"probe_key"',
    Body.ENVELOPE,
    between="; ",
    other_opener="<|python_tag|>",
    arguments_key="parameters",
    tentative=True,
)
GRANITE = Syntax(
    r"<\|tool_call\|>",
    Body.ENVELOPE,
    between=", ",
    opening="<tool_call>[",  # The model writes this despite its template, and needs it in past turns.
    closing="]",
    other_opener="<|tool_call|>",
    result_role="tool_response",
)
DEEPSEEK_V31 = _deepseek(f"{PROBE}<｜tool▁sep｜>", f"{NAME}<｜tool▁sep｜>", "", "")
DEEPSEEK_V3 = _deepseek(f"<｜tool▁sep｜>{PROBE}", f"function<｜tool▁sep｜>{NAME}\n```json\n", "\n```", "\n")
KIMI = Syntax(
    r"<\|tool_call_argument_begin\|>",
    Body.JSON,
    before=f"<|tool_call_begin|>{NAME}<|tool_call_argument_begin|>",
    after="<|tool_call_end|>",
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
    numbered=True,
)
MISTRAL = Syntax(
    rf"\[TOOL_CALLS\]{PROBE}\[", Body.JSON, before=f"[TOOL_CALLS]{NAME}[ARGS]", id_tag="[CALL_ID]"
)
MISTRAL_NEMO = Syntax(
    rf'\[TOOL_CALLS\] ?\[\{{"name": "{PROBE}"',
    Body.ENVELOPE,
    between=", ",
    opening="[TOOL_CALLS][",
    closing="]",
    id_key="id",
)
NEMOTRON_2 = Syntax(
    rf'<TOOLCALL>\[\{{"name": "{PROBE}"',
    Body.ENVELOPE,
    between=", ",
    opening="<TOOLCALL>[",
    closing="]</TOOLCALL>",
)
# These need no code of their own. Each other syntax has a file, and `known` lists them all.
DESCRIBED = (
    *(QWEN3, QWEN35, GLM45, GLM47, PHI4_MINI, LLAMA3, GRANITE),
    *(DEEPSEEK_V31, DEEPSEEK_V3, KIMI, MISTRAL, MISTRAL_NEMO, NEMOTRON_2),
)
GENERIC = QWEN3  # The system message teaches this syntax if the template has no known one.
