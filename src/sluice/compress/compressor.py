"""Shortening texts to the spans that a small model finds relevant to a question."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sluice.compress.layout import Windows
from sluice.compress.scorer import Run, Scorer
from sluice.compress.spans import GAP, Spans


class Compressor:
    def __init__(self, scorer: Scorer, run: Run[Any]) -> None:
        self._tokenizer = scorer.tokenizer
        self._windows = Windows(scorer, run)
        self._gap_tokens = self._count([GAP])

    def shorten(self, parts: Sequence[str], question: str, keep: float) -> list[str]:
        """A result for each part: in all at most `keep` of their tokens, as the scorer counts them."""
        located = self._tokenizer.locate(parts)
        filled = [index for index, (ids, _) in enumerate(located) if len(ids)]
        results = list(parts)
        if keep >= 1 or not filled:
            return results
        located = [located[index] for index in filled]
        tokens = np.concatenate([ids for ids, _ in located])
        spans = Spans([parts[index] for index in filled], located, self._gap_tokens)
        budget = room = int(keep * len(tokens))
        order = spans.ranked(self._windows.score(tokens, question), budget)
        while (excess := self._count(texts := spans.join(order, room)) - budget) > 0:
            room -= excess  # text beside a cut can take more tokens than it did
        for index, text in zip(filled, texts, strict=True):
            results[index] = text
        return results

    def _count(self, texts: Sequence[str]) -> int:
        return sum(len(ids) for ids, _ in self._tokenizer.locate(texts))
