"""Divides a prefix's state into pieces that can be stored apart, and shared by every prefix that has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sluice.cache.kv import passed_pages
from sluice.kernels.step import PAGE_TOKENS

END = -1  # In place of a table, this stands for every table's partly filled page and the recurrent state.


class Piece(NamedTuple):
    """One full page of a page table, or a prefix's `END`. It depends on just the first `length` tokens."""

    table: int
    length: int


@dataclass(frozen=True)
class StateLayout:
    page_bytes: tuple[int, ...]  # for each page table; the first has none if every layer slides
    windows: tuple[int, ...]  # for each page table, and 0 for the first
    state_bytes: int

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a snapshot serves all of its prefixes, as it does if every layer has full attention."""
        return not (any(self.windows) or self.state_bytes)

    def size(self, piece: Piece) -> int:
        if piece.table != END:
            return self.page_bytes[piece.table]
        return self.state_bytes + sum(self.page_bytes) * bool(piece.length % PAGE_TOKENS)

    def pieces(self, length: int, known: int = 0) -> Iterator[Piece]:
        """Yield what a sequence needs to go on after `length` tokens, besides `known` of full attention."""
        for table, window in enumerate(self.windows):
            first = passed_pages(window, length) if window else known // PAGE_TOKENS
            if self.page_bytes[table]:
                ends = range((first + 1) * PAGE_TOKENS, length + 1, PAGE_TOKENS)
                yield from (Piece(table, end) for end in ends)
        if self.size(end := Piece(END, length)):
            yield end
