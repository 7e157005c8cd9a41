"""The paged KV cache, changed only by transactions: reserve, commit, snapshot, restore and release."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sluice.kernels.step import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass
class KvSequence:
    """`length` committed tokens. Pages beyond them are reserved, and a step may write there."""

    pages: list[int] = field(default_factory=list)
    length: int = 0


@dataclass(frozen=True)
class KvSnapshot:
    pages: tuple[int, ...]
    length: int


class KvCache:
    """Pages are shared by counting references, and a shared page is copied before it is written."""

    def __init__(self, storage: Tensor, *twins: Tensor) -> None:
        """`storage` comes from `Backend.allocate_cache`. A draft keeps its cells in a twin's same pages."""
        self.storage, self._twins = storage, twins
        self._references = [0] * storage.shape[1]
        self._free = list(range(storage.shape[1]))  # a heap: low pages first keeps the rest untouched

    @property
    def total_pages(self) -> int:
        return len(self._references)

    @property
    def used_pages(self) -> int:
        return self.total_pages - len(self._free)

    def shortfall(self, sequence: KvSequence, count: int) -> int:
        """How many more pages must be free before `reserve` can succeed."""
        return max(0, self._missing(sequence, count) + self._ends_shared(sequence) - len(self._free))

    def reserve(self, sequence: KvSequence, count: int) -> bool:
        """Make `count` tokens after the committed ones writable, or change nothing and return False."""
        if sequence.length + count <= len(sequence.pages) * PAGE_TOKENS and not self._ends_shared(sequence):
            return True
        if self.shortfall(sequence, count):
            return False
        if self._ends_shared(sequence):
            last = sequence.length // PAGE_TOKENS
            original, copy = sequence.pages[last], self._take()
            for storage in (self.storage, *self._twins):
                storage[:, copy].copy_(storage[:, original])
            self._drop(original)
            sequence.pages[last] = copy
        sequence.pages += [self._take() for _ in range(self._missing(sequence, count))]
        return True

    def commit(self, sequence: KvSequence, count: int) -> None:
        """Keep the next `count` cells. The step that verifies a tree moves its accepted path there."""
        sequence.length += count

    def snapshot(self, sequence: KvSequence | KvSnapshot, length: int) -> KvSnapshot:
        """Hold on to the first `length` committed tokens."""
        return KvSnapshot(tuple(self._share(sequence.pages, length)), length)

    def restore(self, snapshot: KvSnapshot, length: int) -> KvSequence:
        """A new sequence that continues from the snapshot's first `length` tokens."""
        return KvSequence(self._share(snapshot.pages, length), length)

    def release(self, holder: KvSequence | KvSnapshot) -> None:
        for page in holder.pages:
            self._drop(page)

    @staticmethod
    def _missing(sequence: KvSequence, count: int) -> int:
        return max(0, pages_for(sequence.length + count) - len(sequence.pages))

    def _ends_shared(self, sequence: KvSequence) -> bool:
        last, offset = divmod(sequence.length, PAGE_TOKENS)
        return offset > 0 and self._references[sequence.pages[last]] > 1

    def _share(self, pages: Sequence[int], length: int) -> list[int]:
        shared = list(pages[: pages_for(length)])
        for page in shared:
            self._references[page] += 1
        return shared

    def _take(self) -> int:
        page = heapq.heappop(self._free)
        self._references[page] = 1
        return page

    def _drop(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page] == 0:
            heapq.heappush(self._free, page)
