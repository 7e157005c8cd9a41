"""Turns a conversation into a prompt with the model's own chat template."""

import secrets
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

from sluice.catalog.presets import Preset
from sluice.errors import InputError
from sluice.text.parsers.headers import ROLE
from sluice.text.parsers.replies import PlainParser, Reply, ReplyParser
from sluice.text.parsers.reply_parser import MessageParser, StreamingParser
from sluice.text.template.capabilities import nearest_level
from sluice.text.template.chat_options import ChatOptions
from sluice.text.template.chat_prompt import ChatPrompt, ReasoningMarks, SnapshotPositions
from sluice.text.template.images import ChatImages
from sluice.text.template.messages import Message, checked_message, map_text
from sluice.text.template.shaping import shape
from sluice.text.template.template import Template
from sluice.text.tokenizer.tokenizer import Tokenizer
from sluice.text.tool_calls.grammar import CallGrammars
from sluice.text.tool_calls.message_grammar import MessageGrammars
from sluice.text.tool_calls.syntaxes import Syntax
from sluice.text.tool_calls.tools import Tool
from sluice.vision import Vision

# These stand in for future messages. No real text starts so, and the line break merges with any before it.
_UNKNOWN = "\n¤"
_CALL = {"id": "000000000", "type": "function", "function": {"name": "f", "arguments": {}}}
_QUESTION = {"role": "user", "content": _UNKNOWN}
_ANSWER = {"role": "assistant", "content": _UNKNOWN}
_RESULT = {"role": "tool", "content": _UNKNOWN, "tool_call_id": _CALL["id"]}
_NEXT_TURN: list[Mapping[str, Any]] = [_ANSWER, _QUESTION]
_NEXT_TOOL_CALLS: list[list[Mapping[str, Any]]] = [
    [{**_ANSWER, "tool_calls": [_CALL]}, _RESULT],
    [{**_ANSWER, "tool_calls": [_CALL], "reasoning_content": _UNKNOWN}, _RESULT],
]
_REACH = 256  # A change can alter the tokens of this many characters on either side of it.
_CUT = "\ue000cut\ue000"  # This marks the end of a message that the reply continues.


class ChatTemplate:
    def __init__(
        self,
        model: str,
        source: str | None,
        roles: Mapping[str, str],
        tokenizer: Tokenizer,
        *,
        tool_source: str | None = None,
        assumed: str = "",
        in_go: bool = False,
        preset: Preset = Preset(),  # noqa: B008 (it is frozen)
        grammar_schema: Callable[[Any], Any] = lambda schema: schema,
    ) -> None:
        """`tool_source` serves requests with tools. `assumed` names a `source` that is only a guess."""
        plain, with_tools = (
            Template(f"the chat template of {model}", text, roles, tokenizer, in_go=in_go) if text else None
            for text in (source, tool_source)
        )
        self._plain, self._with_tools = plain or with_tools, with_tools or plain
        self.available = self._plain is not None
        self._model, self._assumed, self._preset = model, assumed, preset
        self._tokenizer = tokenizer
        self._grammar_schema = grammar_schema
        # This is the model's vision tower, or else the reason why it is given no images.
        self.vision: Vision | str = f"{model} reads only text; leave the images out"

    def warm_up(self) -> None:
        """Compile and probe the templates now. What is wrong with one is reported when it is used."""
        for template in filter(None, (self._plain, self._with_tools)):
            _ = template.capabilities

    def prepare(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        check_size: Callable[[str], None] = lambda text: None,
    ) -> ChatPrompt:
        """Return the prompt, which ends by opening the assistant's turn. It is tokenized on first use.

        Only the template can write a control token. `options` holds unchecked values for any of CHAT_OPTIONS,
        and None selects the default. Before anything is rendered, `check_size` may refuse the text that every
        template prints.
        """
        images = ChatImages(self.vision, self._tokenizer)
        try:
            checked = _with_preset([checked_message(each, images.mark) for each in messages], self._preset)
            printed = "\n".join(each["content"] for each in checked if each["role"] in ("user", "tool"))
            check_size(images.without_marks(printed))
            chosen = ChatOptions.of(options)
            template = self._with_tools if chosen.shown else self._plain
            conversation = [self._prepared(message, template, chosen.has_tools) for message in checked]
            tools, variables = self._escaped([chosen.shown, chosen.variables])
        except RecursionError:
            raise InputError("the messages or options are nested too deeply; flatten them") from None
        if not conversation:
            raise InputError("the conversation is empty; give at least one message")
        if template is None:
            raise InputError(
                f"{self._model} has no Jinja chat template; give one with --chat-template, "
                "or use an instruct model or `sluice generate --raw`"
            )
        if self._assumed:
            template.warn(f"{self._model} has no Jinja chat template, so Sluice assumes {self._assumed}")
        if chosen.effort:
            variables = {**nearest_level(template.effort_levels, chosen.effort), **variables}

        images.read()

        def render(messages: Sequence[Message]) -> str:
            return _printed(template, messages, tools, chosen.has_tools, variables, images)

        if chosen.continues:
            text, reasoning = _continued(template, conversation, render)
        else:
            text, reasoning = _opened(template, render(conversation), chosen.reasoning)
        images.check_printed(template, text)
        syntax, allowed = template.syntax, chosen.allowed
        controls = template.controls if allowed or syntax.headers else {}
        shown = reasoning.tags if reasoning else ()
        given = syntax, allowed, chosen.parallel, controls, self._grammar_schema
        headers, may_reason = syntax.headers, chosen.reasoning is not False
        whole = MessageGrammars(*given, headers, may_reason) if headers else None
        id_stem = f"call_{secrets.token_hex(10)}"  # Every parser of this reply must give the same ids.
        tokenize = cache(partial(images.tokenize, text))
        return ChatPrompt(
            images.without_marks(text),
            tokenize,
            cache(lambda: _snapshot_positions(conversation, text, len(tokenize().tokens), render, images)),
            partial(_parser, reasoning, syntax, allowed, chosen.parallel, id_stem),
            frozenset(token for tag, token in controls.items() if tag not in shown),
            reasoning,
            (whole or CallGrammars(*given)) if allowed else None,
            chosen.must_call,
            chosen.continues,
            {name: tool.schema for name, tool in allowed.items() if tool.strict or chosen.must_call},
            whole if text.endswith(ROLE) else None,
            bool(images),
        )

    def _prepared(self, checked: Message, template: Template | None, has_tools: bool) -> Message:
        """Escape a message. A tool's result is untrusted, so its tool-call tags are escaped too."""
        if template and checked["role"] == "assistant":
            checked = _unpacked(checked, template)
        if has_tools and checked["role"] == "tool":
            return {**self._escaped(checked), "content": self._tokenizer.escape_markup(checked["content"])}
        return {**self._escaped(checked)}

    def _escaped(self, value: Any) -> Any:
        return map_text(self._tokenizer.escape, value)


def _snapshot_positions(
    conversation: list[Message],
    text: str,
    length: int,
    render: Callable[[Sequence[Message]], str],
    images: ChatImages,
) -> SnapshotPositions:
    """Find how many of the prompt's `length` tokens later prompts share, by rendering likely sequels.

    A template may rewrite the opening of the assistant's turn, or drop reasoning from further back.
    """

    def repeated(kept: list[Message], sequel: Sequence[Mapping[str, Any]]) -> int | None:
        try:
            later = render([*kept, *map(checked_message, sequel)])
        except InputError:  # The template refuses that conversation, so it will never be a prompt.
            return None
        return max(0, length - _tokens_lost(text, later, images))

    roles = [message["role"] for message in conversation]
    sequels = [_NEXT_TURN, *_NEXT_TOOL_CALLS] if roles[-1] == "tool" else [_NEXT_TURN]
    turns = filter(None, (repeated(conversation, sequel) for sequel in sequels))
    opening = None if "assistant" in roles else repeated(conversation[:-1], [_QUESTION])
    return SnapshotPositions(opening or 0, tuple(turns))


def _tokens_lost(text: str, other: str, images: ChatImages) -> int:
    """Count the tokens of `text` after the prefix that it shares with `other`, tokenizing only those."""
    same = _shared_length(text, other)
    start = max(0, same - _REACH)
    ours, theirs = (images.tokenize(each).tokens for each in (text[start:], other[start : same + _REACH]))
    return len(ours) - _shared_length(ours, theirs)


def _with_preset(messages: list[Message], preset: Preset) -> list[Message]:
    """Put the stored messages after the opening system messages, or else after the stored system prompt."""
    own = list(takewhile(lambda message: message["role"] == "system", messages))
    system = [{"role": "system", "content": preset.system}] if preset.system and not own else []
    return messages and [*own, *map(checked_message, [*system, *preset.messages]), *messages[len(own) :]]


def _parser(
    marks: ReasoningMarks | None, syntax: Syntax, tools: Mapping[str, Tool], parallel: bool, id_stem: str
) -> ReplyParser:
    if marks or tools:
        return (MessageParser if syntax.headers else StreamingParser)(marks, syntax, tools, parallel, id_stem)
    return PlainParser()


def _unpacked(message: Message, template: Template) -> Message:
    """Parse a past answer that is a reply's raw text. Once its tags are escaped, the template cannot."""
    marks, text = template.reasoning, message["content"]
    if not (marks and marks.recurs):
        return message
    headers = (*marks.headers.answers, marks.headers.aside) if marks.headers else ()
    if not text.lstrip().startswith((marks.opener, *map(str.lstrip, headers))):
        return message
    parser = _parser(marks, template.syntax, {}, parallel=True, id_stem="")
    reply = Reply.of(parser.push(text) + parser.finish())
    reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    return {**reasoning, **message, "content": reply.content}


def _printed(
    template: Template,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    has_tools: bool,
    variables: Mapping[str, Any],
    images: ChatImages,
) -> str:
    """Render the messages. If the template fails on a valid schema, describe the tools in a message."""
    able, render = template.capabilities, partial(images.render, template)
    try:
        text = render({**variables, **shape(messages, tools, has_tools, able)})
    except InputError:
        if not (tools and able.tools and able.syntax):
            raise
        text = render({**variables, **shape(messages, tools, has_tools, replace(able, tools=False))})
        template.warn(f"{template.title} fails on the schemas of some tools, so Sluice describes them itself")
    if tools and able.syntax is None:
        template.warn(f"{template.title} has no known syntax of tool calls, so Sluice asks for a generic one")
    return text


def _opened(template: Template, text: str, wanted: bool | None) -> tuple[str, ReasoningMarks | None]:
    """Return the prompt and the reply's reasoning marks. Unwanted reasoning that it opens is closed."""
    marks, ending = template.reasoning, text[-_REACH:].rstrip()
    if marks is None:
        return text, None
    if marks.headers and wanted is False and text.endswith(ROLE):  # Such a template has no switch.
        return text + marks.headers.reasoning + marks.closer + ROLE, marks
    is_open = ending.endswith(marks.opener + marks.label)
    closed = replace(marks, closed=True) if marks.recurs else None
    if ending.endswith(marks.closer):
        return text, closed
    if is_open and wanted is False:
        return f"{text}\n{marks.closer}\n\n", closed
    return text, replace(marks, open=is_open)


def _continued(
    template: Template, conversation: list[Message], render: Callable[[Sequence[Message]], str]
) -> tuple[str, ReasoningMarks | None]:
    """Return the prompt up to the end of the last message's content, and the reply's reasoning marks."""
    *earlier, last = conversation
    if last["role"] != "assistant" or "tool_calls" in last:
        raise InputError(
            "continue_final_message is set, but the last message is not the assistant's text; add that"
        )
    text, cut, _ = render([*earlier, {**last, "content": last["content"] + _CUT}]).rpartition(_CUT)
    if not cut:
        raise InputError(f"{template.title} drops the last message; do not continue it")
    marks, content = template.reasoning, last["content"]
    if marks and content.lstrip().startswith(marks.opener) and marks.closer not in content:
        return text, replace(marks, open=True)
    return text, marks if marks and marks.recurs else None


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect(lengths, False, key=lambda length: first[:length] != second[:length])
