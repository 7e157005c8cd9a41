"""A conversation as the tokens that the model's own template makes of it."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from sluice.errors import InputError
from sluice.text.chat_prompt import ChatPrompt, Landmarks
from sluice.text.replies import PlainParser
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


class ChatTemplate:
    def __init__(
        self, model: str, source: str | None, roles: Mapping[str, str], tokenizer: Tokenizer
    ) -> None:
        self.available = source is not None
        self._model = model
        self._source = source
        self._variables = {**roles, "tools": None, "documents": None, "add_generation_prompt": True}
        self._tokenizer = tokenizer

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Ends with the opening of the assistant's turn. Only the template can write a control token."""
        return self._tokens(self._text(self._prepared(messages)))

    def prepare(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> ChatPrompt:
        """`options` has any of CHAT_OPTIONS, unchecked, with None for the default."""
        tokens = self.encode(messages)
        return ChatPrompt(tokens, lambda: self.landmarks(messages, len(tokens)), PlainParser)

    def landmarks(self, messages: Sequence[Mapping[str, Any]], length: int) -> Landmarks:
        """For a conversation that encodes to `length` tokens, found by rendering what might follow it.

        A template may rewrite the opening of the assistant's turn, or drop reasoning from further back.
        """
        prepared = self._prepared(messages)
        text = self._text(prepared)

        def repeated(*later: Mapping[str, Any]) -> int | None:
            try:
                return max(0, length - self._tokens_lost(text, self._text(later)))
            except InputError:  # the template refuses that conversation, so it will never be a prompt
                return None

        roles = [message["role"] for message in prepared]
        sequels = [_NEXT_TURN, *_NEXT_TOOL_CALLS] if roles[-1] == "tool" else [_NEXT_TURN]
        turns = filter(None, (repeated(*prepared, *sequel) for sequel in sequels))
        opening = None if "assistant" in roles else repeated(*prepared[:-1], _QUESTION)
        return Landmarks(opening or 0, tuple(turns))

    def _prepared(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        return self._escaped(list(map(_checked, messages)))

    def _text(self, prepared: Sequence[Mapping[str, Any]]) -> str:
        render = self._render
        if not prepared:
            raise InputError("the conversation is empty; give at least one message")
        return render({**self._variables, "messages": list(prepared)})

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special=False)  # a template prints the BOS itself

    def _tokens_lost(self, text: str, other: str) -> int:
        """How many tokens of `text` come after those it shares with `other`. Only the end is tokenized."""
        same = _shared_length(text, other)
        start = max(0, same - _REACH)
        ours, theirs = self._tokens(text[start:]), self._tokens(other[start : same + _REACH])
        return len(ours) - _shared_length(ours, theirs)

    @cached_property
    def _render(self) -> Callable[[Mapping[str, Any]], str]:
        if self._source is None:
            raise InputError(
                f"{self._model} has no chat template; use an instruct model, or `sluice generate --raw`"
            )
        from sluice.text.sandbox import compile_template  # Jinja is slow to import

        return compile_template(self._source, self._model)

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


def _checked(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template prints whatever it is given, so content that is not text would reach the model as Python."""
    match message:
        case {"role": str(), "content": str()}:
            return message
        case {"role": str(), "content": [*parts]}:
            return {**message, "content": "".join(map(_text_of, parts))}
        case {"role": str(), "tool_calls": [_, *_]} if message.get("content") is None:
            return {**message, "content": ""}
    raise InputError(f"{message!r:.80} is no message; give it a role and a content, both as text")


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InputError(f"{part!r:.80} is not text; give parts of the form {{'type': 'text', 'text': ...}}")
