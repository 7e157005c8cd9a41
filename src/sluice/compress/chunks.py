"""A window of tokens as the chunks and step tables that each layer goes through."""

from collections.abc import Sequence

import numpy as np

from sluice.compress import blocks
from sluice.compress.blocks import BLOCK_TOKENS
from sluice.kernels.step import PADDING, PADDING_ROW, PAGE_TOKENS, ROW_FIELDS, SPAN_FIELDS, UNUSED_SPAN

WHOLE, BY_BLOCK = KINDS = range(2)  # of step: one span for a chunk, or one for each of its blocks


def table_words(rows: int) -> int:
    """A chunk's table is its rows and then its spans."""
    return rows * ROW_FIELDS + rows // BLOCK_TOKENS * SPAN_FIELDS


class Window:
    """Token t has cell t of the cache, and all chunks but the last have `rows` tokens."""

    def __init__(
        self, tokens: np.ndarray, queries: Sequence[int], budget: int | None, rows: int, list_pages: int
    ) -> None:
        """A block's page list has room for `list_pages`."""
        self.length, self.queries, self.budget = len(tokens), np.sort(np.asarray(queries)), budget or 0
        self.chunks = [range(at, min(at + rows, self.length)) for at in range(0, self.length, rows)]
        self.sparse = blocks.sparse_blocks(budget, int(self.queries[0]))
        self.rules = blocks.page_rules(self.sparse.stop if self.sparse else 0, self.budget)
        self._rows, self._tokens, self._list_pages = rows, tokens, list_pages
        self.tables = np.array([[self._table(kind, chunk) for chunk in self.chunks] for kind in KINDS])

    def sparse_in(self, chunk: range) -> range:
        first, end = chunk.start // BLOCK_TOKENS, chunk.stop // BLOCK_TOKENS
        return range(max(first, self.sparse.start), min(end, self.sparse.stop))

    def queries_in(self, chunk: range) -> slice:
        return slice(*np.searchsorted(self.queries, [chunk.start, chunk.stop]).tolist())

    def _table(self, kind: int, chunk: range) -> np.ndarray:
        """Where pages are chosen, the chunk's keys are stored beforehand, so spans may come in any order.

        The last go first: the question's have the most keys, and would leave a card idle if they ran alone.
        """
        table = np.empty(table_words(self._rows), np.int32)
        rows, spans = np.split(table, [self._rows * ROW_FIELDS])
        rows, spans = rows.reshape(-1, ROW_FIELDS), spans.reshape(-1, SPAN_FIELDS)
        rows[:], spans[:] = PADDING_ROW, UNUSED_SPAN
        own = rows[: len(chunk)]
        own[:, 0], own[:, 3] = self._tokens[chunk.start : chunk.stop], 0
        own[:, 1] = own[:, 2] = np.arange(chunk.start, chunk.stop)
        if kind == WHOLE:
            spans[0] = 0, len(chunk), chunk.start, 0, 0 if chunk.start else PADDING, 0
            return table
        firsts = range(0, len(chunk), BLOCK_TOKENS)
        for index, first in enumerate(firsts[::-1] if self.sparse_in(chunk) else firsts):
            block, position = own[first : first + BLOCK_TOKENS], chunk.start + first
            past = self.budget * PAGE_TOKENS if position // BLOCK_TOKENS in self.sparse else position
            spans[index, :4] = first, len(block), past, first // BLOCK_TOKENS * self._list_pages
            block[:, 3] = index
        return table
