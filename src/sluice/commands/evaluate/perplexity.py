"""Measures the perplexity of a text through the kernels that generation uses."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sluice.checkpoint import open_checkpoint
from sluice.commands.evaluate.long_text import Encode, token_pieces
from sluice.engine.engine import Engine
from sluice.errors import InputError
from sluice.settings import check_settings
from sluice.util.progress import progress

DEFAULT_WINDOW = 8192  # tokens; a longer window would give a lower perplexity for the same text


@dataclass(frozen=True)
class Perplexity:
    """`standard_error` treats the scored tokens as independent samples."""

    perplexity: float
    standard_error: float
    tokens: int
    scored_tokens: int
    windows: int
    context: int


class Mean:
    """The running mean and standard error of values that arrive in blocks and are not kept."""

    def __init__(self) -> None:
        self.count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, values: Tensor) -> None:
        self.count += len(values)
        self._sum += values.double().sum().item()
        self._squares += values.double().square().sum().item()

    @property
    def value(self) -> float:
        return self._sum / self.count

    @property
    def standard_error(self) -> float:
        variance = max(self._squares / self.count - self.value**2, 0.0)
        return math.sqrt(variance / max(1, self.count - 1))


class WindowedText:
    """A text cut into windows of `context` tokens, each of which is scored from index `first` on.

    The text is tokenized lazily as `windows` is read, so `windows` can be iterated only once.
    """

    def __init__(self, encode: Encode, text: str, context: int, second_half: bool) -> None:
        self.first = context // 2 + 1 if second_half else 1
        self._context, self._tokens, self._count = context, 0, 0
        self._opening = encode("")[:1]  # the BOS token, for models that have one
        self.expected_tokens = 0  # the whole text's tokens, estimated from the part read so far
        shortest = max(context, self.first + 1) if second_half else 2
        windows = self._cut(encode, text, shortest)
        if (opening_window := next(windows, None)) is None:
            raise InputError(
                f"the text has {self._tokens:,} tokens, and a window (-c {context}) needs at least "
                f"{shortest:,}; give a longer text or another context"
            )
        self.longest = len(opening_window)
        self.windows = chain([opening_window], windows)

    def _cut(self, encode: Encode, text: str, shortest: int) -> Iterator[Tensor]:
        waiting = torch.empty(0, dtype=torch.int32)
        for tokens, characters in token_pieces(encode, text):
            self._tokens += len(tokens)
            self.expected_tokens = self._tokens * len(text) // max(1, characters)
            waiting = torch.cat([waiting, torch.tensor(tokens, dtype=torch.int32)])
            while len(waiting) >= (shortest if characters == len(text) else max(shortest, self._context)):
                window, waiting = waiting[: self._context], waiting[self._context :]
                self._count += 1
                yield window

    def predictions(
        self, engine: Engine, windows: Iterable[Tensor], expected_tokens: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields a few rows of logits at a time, with the scored tokens that they predict."""
        with progress(f"Scoring with {engine.name}", expected_tokens) as advance:
            for window in windows:
                targets, done = window[1:].long(), 0
                advance(1)
                for logits in engine.iter_logits(self._opening + window[len(self._opening) : -1].tolist()):
                    if (skipped := max(0, self.first - 1 - done)) < len(logits):
                        yield logits[skipped:], targets[done + skipped : done + len(logits)]
                    done += len(logits)
                    advance(len(logits))

    def perplexity(self, losses: Mean) -> Perplexity:
        value = torch.tensor(losses.value, dtype=torch.float64).exp().item()  # This may be infinite.
        error = value * losses.standard_error
        return Perplexity(value, error, self._tokens, losses.count, self._count, self._context)


def with_window(model: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with no draft, and with a context, whose default depends on the free memory."""
    settings = {**settings, "draft": "none"}
    if (checked := check_settings(settings)).context is not None:
        return dict(settings)
    with closing(open_checkpoint(model, quant=checked.quant)) as checkpoint:
        window = min(DEFAULT_WINDOW, checkpoint.config.max_context, checked.cache_tokens or DEFAULT_WINDOW)
    return {**settings, "context": window}


def perplexity(engine: Engine, text: str, *, second_half: bool = False) -> Perplexity:
    """Cuts the text into windows of the engine's context, and scores all but the first token of each.

    `second_half` follows llama-perplexity: it scores only whole windows, and only the tokens after their
    middle.
    """
    windowed, losses = WindowedText(engine.encode, text, engine.context, second_half), Mean()
    for logits, targets in windowed.predictions(engine, windowed.windows, windowed.expected_tokens):
        losses.add(cross_entropy(logits, targets, reduction="none"))
    return windowed.perplexity(losses)
