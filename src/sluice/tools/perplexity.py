"""Perplexity of a text, through the kernels that generation uses."""

import math
from dataclasses import dataclass

import torch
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


def perplexity(engine: Engine, text: str, *, second_half: bool = False) -> Perplexity:
    """Cut the text into windows of the engine's context, and score all but the first token of each.

    `second_half` follows llama-perplexity: only whole windows, and only the tokens after their middle.
    """
    tokens, size = engine.encode(text), engine.context
    first = size // 2 + 1 if second_half else 1
    shortest = max(size, first + 1) if second_half else 2
    windows = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    windows = [window for window in windows if len(window) >= shortest]
    if not windows:
        raise InputError(
            f"the text has {len(tokens):,} tokens, and a window (-c {size}) needs at least {shortest:,}; "
            "give a longer text or another context"
        )

    opening = engine.encode("")[:1]  # the begin token, for models that have one
    parts = []
    with progress("Scoring", sum(len(window) - 1 for window in windows)) as advance:
        for window in windows:
            targets, scored = torch.tensor(window[1:]), 0
            for logits in engine.iter_logits(opening + window[len(opening) : -1]):
                losses = cross_entropy(logits, targets[scored : scored + len(logits)], reduction="none")
                parts.append(losses[max(0, first - 1 - scored) :])
                scored += len(logits)
                advance(len(logits))

    losses = torch.cat(parts).double()
    value = losses.mean().exp().item()
    error = value * losses.std(correction=0).item() / math.sqrt(max(1, len(losses) - 1))
    return Perplexity(value, error, len(tokens), len(losses), len(windows), size)
