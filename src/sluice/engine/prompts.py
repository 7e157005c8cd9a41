"""Renders and tokenizes a prompt, and checks that it fits the context."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sluice.engine.loaded import LoadedModel
from sluice.errors import ContextError, InputError
from sluice.sampling.grammar import Grammar
from sluice.text.infill import Gap, InfillPrompt
from sluice.text.template.chat_prompt import ChatPrompt
from sluice.text.tokenizer.counting import count_beyond

HOPELESS = 16  # A prompt this many times too long once compressed is refused without advice on `keep`.


class Encoded(NamedTuple):
    """The tokens that the model reads."""

    tokens: list[int]
    chat: ChatPrompt | None = None
    original_tokens: int | None = None  # the prompt's length before compression, if it was compressed
    infill: InfillPrompt | None = None


class RenderedPrompt:
    """A prompt that has been through any chat template but is not tokenized yet, which takes far longer."""

    def __init__(
        self,
        loaded: LoadedModel,
        content: str | list[Any],
        chat_options: Mapping[str, Any] | None = None,
        check_size: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`content` is a text, a list of token ids or, with `chat_options`, a list of messages.

        `check_size` sees the text, and first a part of a conversation's, so that a huge one is not rendered.
        """
        self.loaded, self.content, self.chat_options = loaded, content, chat_options
        self.chat: ChatPrompt | None = None
        self.text = ""  # empty for token ids
        if isinstance(content, str):
            self.text = content
        elif chat_options is not None:
            self.chat = loaded.template.prepare(content, chat_options, check_size)
            self.text = self.chat.text
        check_size(self.text)

    def encode(self) -> Encoded:
        if self.chat:
            return Encoded(self.chat.tokens, self.chat)
        return Encoded(
            self.loaded.tokenizer.encode(self.text) if isinstance(self.content, str) else self.content
        )


class PreparedPrompt:
    """A prompt that several answers may share. Only one thread may use it at a time."""

    compresses = False  # whether the first call of `encoded` waits for the compression scorer
    truncated = False  # whether text was left out so that it fits the context
    answer_tokens = 1  # the room that it must leave in the context

    def __init__(self, rendered: RenderedPrompt, prepared_at: float, whole: Encoded | None = None) -> None:
        """`whole` is the tokenized prompt. Without it, the prompt is tokenized when that is first needed."""
        self.loaded, self._rendered = rendered.loaded, rendered
        self.prepared_at = prepared_at  # the `time.perf_counter` value from before the rendering
        self.cancelled = threading.Event()  # Any thread may set it, to give up on the prompt.
        self.grammar: Grammar | None = None  # The first answer compiles it for all choices.
        self._tokenized = whole

    def encoded(self) -> Encoded:
        """Return the tokens that the model will read, or raise if they leave no room for an answer."""
        check_fits(self.loaded, len(self._whole.tokens), self.answer_tokens)
        return self._whole

    @property
    def _whole(self) -> Encoded:
        if self._tokenized is None:  # Python 3.11's `cached_property` would make all prompts share a lock.
            self._tokenized = self._rendered.encode()
        return self._tokenized


def prepare_infill(loaded: LoadedModel, gap: Gap, answer_tokens: int | None = None) -> PreparedPrompt:
    """With `answer_tokens`, the text is cut to leave about that much of the context, and is not refused."""
    started, context = time.perf_counter(), loaded.plan.context
    if loaded.infill is None:
        raise InputError(
            f"{loaded.plan.model} has no fill-in-the-middle tokens, so it cannot take a suffix; "
            "use a model that has them, such as Qwen or Granite"
        )
    if answer_tokens is None:
        refuse_oversized(loaded, gap.prefix + gap.suffix)
        infill = loaded.infill.prompt(gap)
    else:
        refuse_oversized(loaded, gap.typed)
        infill = loaded.infill.fitted(gap, context, answer_tokens)
    prompt = PreparedPrompt(
        RenderedPrompt(loaded, infill.tokens), started, Encoded(infill.tokens, infill=infill)
    )
    prompt.truncated = infill.truncated
    return prompt


def refuse_oversized(loaded: LoadedModel, text: str, keep: float = 1) -> None:
    """Refuse a text that is plainly too long, without the time and memory that tokenizing all of it takes."""
    context = loaded.plan.context
    limit = context if keep == 1 else math.ceil(context * HOPELESS / keep)
    if (count := count_beyond(loaded.tokenizer, text, limit)) is not None:
        compressed = "" if keep == 1 else f" even when compressed to keep {keep:g}"
        raise ContextError(
            f"the prompt has about {count} tokens, too many for a context of {context}{compressed}; "
            "shorten it or raise --context"
        )


def check_fits(loaded: LoadedModel, length: int, answer_tokens: int) -> None:
    if not length:
        raise InputError("the prompt is empty; give at least one token")
    if length + answer_tokens > loaded.plan.context:
        raise ContextError(
            f"the prompt has {length} tokens, too many for a context of {loaded.plan.context}; "
            "shorten it or raise --context"
        )
