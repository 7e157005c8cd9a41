"""Laying a long text out for the scorer: windows that each end with the question."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from sluice.compress.scorer import Run, Scorer
from sluice.errors import InputError

QUESTION_TOKENS = 256  # a longer question keeps its start and its end
OVERLAP = 128  # tokens that a window shares with the next
QUERIES = 8
FRAME_SHARE = 4  # the template, the question and the overlap each take at most one in so many of a window


class Windows:
    def __init__(self, scorer: Scorer, run: Run[Any]) -> None:
        self._scorer = scorer
        self._run = run
        self._opening, self._closing = _frame(scorer)

    def score(self, tokens: np.ndarray, question: np.ndarray) -> np.ndarray:
        """How much each of `tokens` has to do with the question."""
        window = self._scorer.window
        ending = [*_clipped(question.tolist(), min(QUESTION_TOKENS, window // FRAME_SHARE)), *self._closing]
        room = window - len(self._opening) - len(ending)
        scores = np.zeros(len(tokens), np.float32)
        for start, end in layout(len(tokens), room, min(OVERLAP, room // FRAME_SHARE)):
            prompt = [*self._opening, *tokens[start:end].tolist(), *ending]
            queries = range(len(prompt) - min(QUERIES, len(ending)), len(prompt))
            found = self._scorer.score(prompt, queries, self._run)[len(self._opening) : -len(ending)]
            np.maximum(scores[start:end], found / found.mean(), out=scores[start:end])
        return scores


def layout(length: int, room: int, overlap: int) -> list[tuple[int, int]]:
    """The fewest windows of at most `room` that cover `length`, all of one size."""
    count = max(1, -((overlap - length) // (room - overlap)))
    size = -(-(length + (count - 1) * overlap) // count)
    starts = [index * (length - size) // max(1, count - 1) for index in range(count)]
    return [(start, start + size) for start in starts]


def _frame(scorer: Scorer) -> tuple[list[int], list[int]]:
    """The tokens before and after a user's message."""
    with suppress(InputError):  # the model has no template
        one, other = (
            list(scorer.template.prepare([{"role": "user", "content": text}], {"reasoning": False}).tokens)
            for text in ("a", "b")
        )
        opening, closing = _shared(one, other), _shared(one[::-1], other[::-1])[::-1]
        if len(opening) + len(closing) <= scorer.window // FRAME_SHARE:
            return opening, closing
    return scorer.tokenizer.encode(""), []


def _shared(one: list[int], other: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _clipped(tokens: list[int], most: int) -> list[int]:
    return tokens if len(tokens) <= most else tokens[: most // 2] + tokens[most // 2 - most :]
