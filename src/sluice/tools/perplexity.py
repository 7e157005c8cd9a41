"""Perplexity of a text, through the kernels that generation uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sluice.engine.engine import Engine
from sluice.errors import InputError
from sluice.progress import progress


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
    """Of values that come a block at a time, and are not kept."""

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
    """A text in windows of `context` tokens, which are scored from their token `first` on."""

    def __init__(
        self, encode: Callable[[str], list[int]], text: str, context: int, second_half: bool
    ) -> None:
        tokens = encode(text)
        self.first = context // 2 + 1 if second_half else 1
        shortest = max(context, self.first + 1) if second_half else 2
        self.windows = [
            tokens[start : start + context] for start in range(0, len(tokens) - shortest + 1, context)
        ]
        if not self.windows:
            raise InputError(
                f"the text has {len(tokens):,} tokens, and a window (-c {context}) needs at least "
                f"{shortest:,}; give a longer text or another context"
            )
        self._tokens, self._context = len(tokens), context
        self._opening = encode("")[:1]  # the begin token, for models that have one

    def predictions(self, engine: Engine, windows: Sequence[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
        """A few rows of logits at a time, and the scored tokens that they predict."""
        with progress(f"Scoring with {engine.name}", sum(len(window) - 1 for window in windows)) as advance:
            for window in windows:
                targets, done = torch.tensor(window[1:]), 0
                for logits in engine.iter_logits(self._opening + window[len(self._opening) : -1]):
                    if (skipped := max(0, self.first - 1 - done)) < len(logits):
                        yield logits[skipped:], targets[done + skipped : done + len(logits)]
                    done += len(logits)
                    advance(len(logits))

    def perplexity(self, losses: Mean) -> Perplexity:
        value = torch.tensor(losses.value, dtype=torch.float64).exp().item()  # which may be infinite
        error = value * losses.standard_error
        return Perplexity(value, error, self._tokens, losses.count, len(self.windows), self._context)


def perplexity(engine: Engine, text: str, *, second_half: bool = False) -> Perplexity:
    """Cut the text into windows of the engine's context, and score all but the first token of each.

    `second_half` follows llama-perplexity: only whole windows, and only the tokens after their middle.
    """
    windowed, losses = WindowedText(engine.encode, text, engine.context, second_half), Mean()
    for logits, targets in windowed.predictions(engine, windowed.windows):
        losses.add(cross_entropy(logits, targets, reduction="none"))
    return windowed.perplexity(losses)
