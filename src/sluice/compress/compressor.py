"""Shortens texts to the spans that a small model finds relevant to a question."""

from collections.abc import Sequence

import numpy as np

from sluice.compress.relevance import MAX_QUERIES
from sluice.compress.scorer import Run, Scorer
from sluice.compress.spans import GAP, Spans
from sluice.util.rounding import ceil_div

BREAK = "\n\n"
STOCK_QUESTION = "What is it, where is it, and how many of them are there?"
QUESTION_TOKENS = 256  # A longer question keeps only its start and its end.
OVERLAP = 128  # tokens that a window shares with the next one
SHARE = 4  # Each question, and the overlap, takes at most 1 / SHARE of a window.
LEAST_ATTENTION = 1e-9


class Compressor:
    """Scores a long text in windows, each of which ends with a stock question and then the real one.

    Some tokens draw attention whatever is asked. So a token's score is how much more attention the real
    question gives it than the stock one does, and that ratio also compares well between windows.
    """

    def __init__(self, scorer: Scorer, run: Run) -> None:
        self._scorer, self._run, self._tokenizer = scorer, run, scorer.tokenizer
        self._opening = self._tokenizer.encode(BREAK)  # It absorbs the attention that any first token draws.
        self._stock = self._asked(STOCK_QUESTION, MAX_QUERIES // 2)
        self._gap_tokens = self._count([GAP])

    def shorten(self, parts: Sequence[str], question: str, keep: float) -> list[str]:
        """Return the parts, shortened to at most the share `keep` of all their tokens in the scorer."""
        located = self._tokenizer.locate(parts)
        filled = [index for index, (ids, _) in enumerate(located) if len(ids)]
        results = list(parts)
        if keep >= 1 or not filled:
            return results
        located = [located[index] for index in filled]
        tokens = np.concatenate([ids for ids, _ in located])
        spans = Spans([parts[index] for index in filled], located, self._gap_tokens)
        budget = allowed = int(keep * len(tokens))
        order = spans.ranked(self._score(tokens, question), budget)
        while (excess := self._count(texts := spans.join(order, allowed)) - budget) > 0:
            allowed -= excess  # Text beside a cut can take more tokens than it did before.
        for index, text in zip(filled, texts, strict=True):
            results[index] = text
        return results

    def _count(self, texts: Sequence[str]) -> int:
        return sum(len(ids) for ids, _ in self._tokenizer.locate(texts))

    def _score(self, tokens: np.ndarray, question: str) -> np.ndarray:
        """Return the logarithm of the ratio for each of `tokens`. Where windows overlap, the larger wins."""
        opening, stock, asked = self._opening, self._stock, self._asked(question, QUESTION_TOKENS)
        spread = np.linspace(len(asked) - 1, 0, min(len(asked), MAX_QUERIES - len(stock)), dtype=int)[::-1]
        queries = np.concatenate([np.arange(len(stock)), len(stock) + spread])
        capacity = self._scorer.window - len(opening) - len(stock) - len(asked)
        ratios = np.zeros(len(tokens), np.float32)
        for start, end in _windows(len(tokens), capacity, min(OVERLAP, capacity // SHARE)):
            text = [*opening, *tokens[start:end].tolist()]
            table = self._scorer.score([*text, *stock, *asked], (len(text) + queries).tolist(), self._run)
            usual, actual = (
                rows.mean(0) + LEAST_ATTENTION
                for rows in np.split(table[:, len(opening) : len(text)], [len(stock)])
            )
            np.maximum(ratios[start:end], actual / usual, out=ratios[start:end])
        return np.log(ratios)

    def _asked(self, question: str, most: int) -> list[int]:
        tokens: list[int] = self._tokenizer.locate([BREAK + question])[0].ids.tolist()
        most = min(most, self._scorer.window // SHARE)
        return tokens if len(tokens) <= most else tokens[: most // 2] + tokens[most // 2 - most :]


def _windows(length: int, capacity: int, overlap: int) -> list[tuple[int, int]]:
    """Return the fewest equal windows of at most `capacity` tokens that cover `length` tokens."""
    count = max(1, ceil_div(length - overlap, capacity - overlap))
    size = ceil_div(length + (count - 1) * overlap, count)
    starts = [index * (length - size) // max(1, count - 1) for index in range(count)]
    return [(start, start + size) for start in starts]
