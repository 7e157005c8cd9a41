"""The prompt of `generate`: the text of the command line, after any text that is piped in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sluice.cli import terminal
from sluice.cli.text_input import (
    STANDARD_INPUT,
    has_input,
    input_is_redirected,
    read_start,
    read_text,
    typed_text,
)
from sluice.errors import ContextError, InputError

if TYPE_CHECKING:
    from sluice import Engine

SILENT_PIPE = 'Nothing has come from standard input, so it is left out; add "-" to wait for it.'


class Prompt:
    """It is checked before the model loads, and read afterwards, when it is known how much can fit."""

    def __init__(self, arguments: Sequence[str]) -> None:
        texts = [argument for argument in arguments if argument != STANDARD_INPUT]
        if len(texts) > 1:
            raise InputError(
                f"there is a second prompt, {texts[1]!r:.80}; "
                "put -m before a model, and quotes around text with spaces"
            )
        self._typed = typed_text(texts[0]) if texts else ""
        self._waits = STANDARD_INPUT in arguments
        if not self._typed and self._piped() is False:
            raise _empty()

    def read(self, engine: "Engine") -> str:
        if (piped := self._piped()) is None:
            terminal.note(SILENT_PIPE)
        text = _piped_text(engine).removesuffix("\n") if piped else ""
        if not self._typed:
            if not text:
                raise _empty()
            return text
        if text := text.rstrip():
            return f"{text}\n\n{self._typed}"
        if self._waits:
            terminal.note("Standard input holds no text, so the prompt is answered without it.")
        return self._typed

    def _piped(self) -> bool | None:
        """A parent process may leave a pipe open and never write to it, so only "-" waits for one."""
        return (self._waits or input_is_redirected()) and has_input(wait=self._waits)


def _piped_text(engine: "Engine") -> str:
    if (most := engine.max_prompt_characters) is None:
        return read_text(STANDARD_INPUT)
    if len(text := read_start(STANDARD_INPUT, most + 1)) > most:
        raise ContextError(
            f"standard input has over {most:,} characters, too many for a context of {engine.context}; "
            "shorten it or raise --context"
        )
    return text


def _empty() -> InputError:
    return InputError(
        "the prompt is empty; give some text as PROMPT or pipe it in, and see `sluice generate --help`"
    )
