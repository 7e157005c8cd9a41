"""A window of tokens as the chunks and step tables that each layer goes through."""

from collections.abc import Sequence

import numpy as np

from sluice.compress import blocks
from sluice.compress.blocks import BLOCK_TOKENS
from sluice.compress.carving import round_up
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
        self.tables = np.stack([self._table(kind) for kind in KINDS])  # [kinds, chunks, words]

    def sparse_in(self, chunk: range) -> range:
        first, end = chunk.start // BLOCK_TOKENS, chunk.stop // BLOCK_TOKENS
        return range(max(first, self.sparse.start), min(end, self.sparse.stop))

    def queries_in(self, chunk: range) -> slice:
        return slice(*np.searchsorted(self.queries, [chunk.start, chunk.stop]).tolist())

    def _table(self, kind: int) -> np.ndarray:
        padded, span_rows = (
            round_up(self.length, self._rows),
            BLOCK_TOKENS if kind == BY_BLOCK else self._rows,
        )
        at = np.arange(self.length)
        rows = np.tile(np.array(PADDING_ROW, np.int32), (padded, 1))
        rows[: self.length, :4] = np.stack([self._tokens, at, at, at % self._rows // span_rows], 1)
        spans = np.tile(np.array(UNUSED_SPAN, np.int32), (padded // BLOCK_TOKENS, 1))
        for first in range(0, self.length, span_rows):
            block, row = first // BLOCK_TOKENS, first % self._rows
            past = self.budget * PAGE_TOKENS if kind == BY_BLOCK and block in self.sparse else first
            count, first_page = min(span_rows, self.length - first), row // BLOCK_TOKENS * self._list_pages
            slots = (PADDING, PADDING) if kind == BY_BLOCK else (0 if first else PADDING, 0)
            spans[block] = row, count, past, first_page, *slots
        return np.concatenate([table.reshape(len(self.chunks), -1) for table in (rows, spans)], 1)
