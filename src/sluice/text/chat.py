"""A conversation as the tokens that the model's own template makes of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from sluice.errors import InputError
from sluice.text.tokenizer import Tokenizer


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
        render = self._render
        if not messages:
            raise InputError("the conversation is empty; give at least one message")
        text = render({**self._variables, "messages": self._escaped(list(map(_checked, messages)))})
        return self._tokenizer.encode(text, special=False)  # a template prints the BOS itself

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
