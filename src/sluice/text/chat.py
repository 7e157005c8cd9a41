"""A conversation as the tokens that the model's own template makes of it."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from sluice.errors import InputError
from sluice.text.abilities import Abilities, probe
from sluice.text.calls.grammar import call_grammar
from sluice.text.calls.syntaxes import GENERIC
from sluice.text.chat_options import ChatOptions
from sluice.text.chat_prompt import ChatPrompt, Landmarks, ReasoningMarks, RenderedChat
from sluice.text.messages import Message, checked_message
from sluice.text.parsing import StreamingParser
from sluice.text.replies import PlainParser, ReplyParser
from sluice.text.shaping import shape
from sluice.text.tokenizer import Tokenizer

# Stand-ins for messages yet to be written. No real text starts alike, and the line break joins any before it.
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
_REACH = 256  # characters on either side of a change that can be tokenized differently for it
_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_CUT = "\ue000cut\ue000"  # put at the end of a message that the reply continues


class ChatTemplate:
    def __init__(
        self, model: str, source: str | None, roles: Mapping[str, str], tokenizer: Tokenizer
    ) -> None:
        self.available = source is not None
        self._model = model
        self._source = source
        self._variables = {**roles, "documents": None, "add_generation_prompt": True}
        self._tokenizer = tokenizer
        self._reasoning_tags = next(
            (tags for tags in _REASONING_TAGS if any(tag in (source or "") for tag in tags)), None
        )

    def prepare(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> ChatPrompt:
        """`options` has any of CHAT_OPTIONS, unchecked, with None for the default.

        The prompt ends with the opening of the assistant's turn. Only the template can write a control token.
        """
        return self.render(messages, options).tokenize()

    def render(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> RenderedChat:
        """The first half of `prepare`, which for a long conversation is far the quicker."""
        able = self._abilities
        try:
            chosen = ChatOptions.of(options)
            conversation = [self._prepared(message, chosen.has_tools) for message in messages]
            tools, variables = (self._escaped(value) for value in (chosen.shown, chosen.variables))
        except RecursionError:
            raise InputError("the messages or options are nested too deeply; flatten them") from None
        if not conversation:
            raise InputError("the conversation is empty; give at least one message")

        def render(messages: Sequence[Message]) -> str:
            return self._render(variables | shape(messages, tools, chosen.has_tools, able))

        if chosen.continues:
            text, reasoning = self._continued(conversation, render)
        else:
            text, reasoning = self._opened(render(conversation), chosen.reasoning)
        syntax, allowed = able.syntax or GENERIC, chosen.allowed
        controls = self._controls if allowed else {}

        def parser() -> ReplyParser:
            if reasoning or allowed:
                return StreamingParser(reasoning, syntax, allowed, chosen.parallel)
            return PlainParser()

        def tokenize() -> ChatPrompt:
            tokens = self._tokens(text)
            return ChatPrompt(
                tokens,
                lambda: self._landmarks(conversation, text, len(tokens), render),
                parser,
                frozenset(controls.values()),
                reasoning,
                call_grammar(syntax, allowed.values(), chosen.parallel, controls) if allowed else None,
                chosen.must_call,
                chosen.continues,
            )

        return RenderedChat(text, chosen.continues, tokenize)

    def _opened(self, text: str, wanted: bool | None) -> tuple[str, ReasoningMarks | None]:
        """Reasoning that is not wanted, and that the template opens regardless, is closed at once."""
        if self._reasoning_tags is None:
            return text, None
        opener, closer = self._reasoning_tags
        ending = text[-_REACH:].rstrip()
        if ending.endswith(opener) and wanted is False:
            return f"{text}\n{closer}\n\n", None
        if ending.endswith(closer):
            return text, None
        return text, ReasoningMarks(opener, closer, ending.endswith(opener))

    def _continued(
        self, conversation: list[Message], render: Callable[[Sequence[Message]], str]
    ) -> tuple[str, ReasoningMarks | None]:
        """The text up to the end of the last message's content."""
        *earlier, last = conversation
        if last["role"] != "assistant" or "tool_calls" in last:
            raise InputError(
                "continue_final_message is set, but the last message is not the assistant's text; add that"
            )
        text, cut, _ = render([*earlier, {**last, "content": last["content"] + _CUT}]).rpartition(_CUT)
        if not cut:
            raise InputError(f"the chat template of {self._model} drops the last message; do not continue it")
        if self._reasoning_tags:
            opener, closer = self._reasoning_tags
            if last["content"].lstrip().startswith(opener) and closer not in last["content"]:
                return text, ReasoningMarks(opener, closer, open=True)
        return text, None

    def _landmarks(
        self, conversation: list[Message], text: str, length: int, render: Callable[[Sequence[Message]], str]
    ) -> Landmarks:
        """For a conversation whose `text` has `length` tokens, found by rendering what might follow it.

        A template may rewrite the opening of the assistant's turn, or drop reasoning from further back.
        """

        def repeated(kept: list[Message], sequel: Sequence[Mapping[str, Any]]) -> int | None:
            try:
                later = render([*kept, *map(checked_message, sequel)])
            except InputError:  # the template refuses that conversation, so it will never be a prompt
                return None
            return max(0, length - self._tokens_lost(text, later))

        roles = [message["role"] for message in conversation]
        sequels = [_NEXT_TURN, *_NEXT_TOOL_CALLS] if roles[-1] == "tool" else [_NEXT_TURN]
        turns = filter(None, (repeated(conversation, sequel) for sequel in sequels))
        opening = None if "assistant" in roles else repeated(conversation[:-1], [_QUESTION])
        return Landmarks(opening or 0, tuple(turns))

    def _prepared(self, message: Mapping[str, Any], has_tools: bool) -> Message:
        """A tool's result comes from outside the conversation, so it cannot spell a call's tags either."""
        checked = checked_message(message)
        if has_tools and checked["role"] == "tool":
            return {**self._escaped(checked), "content": self._tokenizer.escape_markup(checked["content"])}
        return {**self._escaped(checked)}

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special=False)  # a template prints the BOS itself

    def _tokens_lost(self, text: str, other: str) -> int:
        """How many tokens of `text` come after those it shares with `other`. Only the end is tokenized."""
        same = _shared_length(text, other)
        start = max(0, same - _REACH)
        ours, theirs = self._tokens(text[start:]), self._tokens(other[start : same + _REACH])
        return len(ours) - _shared_length(ours, theirs)

    @cached_property
    def _controls(self) -> dict[str, int]:
        """The ids of those of the syntax's tags that are control tokens."""
        controls = {}
        for tag in (self._abilities.syntax or GENERIC).tags:
            with suppress(InputError):  # the model has no embedding for it
                if (token := self._tokens(tag)[-1]) in self._tokenizer.control_ids:
                    controls[tag] = token
        return controls

    @cached_property
    def _abilities(self) -> Abilities:
        return probe(self._render)

    @cached_property
    def _render(self) -> Callable[[Mapping[str, Any]], str]:
        if self._source is None:
            raise InputError(
                f"{self._model} has no chat template; use an instruct model, or `sluice generate --raw`"
            )
        from sluice.text.sandbox import compile_template  # Jinja is slow to import

        render = compile_template(self._source, self._model)
        return lambda variables: render({**self._variables, **variables})

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return value


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect(lengths, False, key=lambda length: first[:length] != second[:length])
