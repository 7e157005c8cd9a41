"""The paged KV cache, changed only by transactions: reserve, commit, snapshot, restore and release."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from sluice.cache.pool import Pool, Shortfall
from sluice.cache.storage import Storage
from sluice.kernels.cache import CacheShape
from sluice.kernels.step import PAGE_TOKENS
from sluice.util.rounding import ceil_div


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


def passed_pages(window: int, length: int) -> int:
    """Count the leading pages that no token after the first `length` needs. A full page always stays."""
    return max(0, length - max(window, PAGE_TOKENS)) // PAGE_TOKENS if window else 0


@dataclass
class KvSequence:
    """A sequence of `length` committed tokens. Any pages beyond them are reserved for a step to write."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    dropped: int = 0  # the number of leading pages that a sliding window has passed, which `pages` lacks
    placed_at: int | None = None  # the cache's count of overflows when the pages were last put in place

    @property
    def held(self) -> int:
        """The number of committed tokens that are on `pages`."""
        return self.length - self.dropped * PAGE_TOKENS


@dataclass(frozen=True)
class KvSnapshot:
    pages: tuple[int, ...]
    length: int
    dropped: int = 0


class _Change(NamedTuple):
    leaving: list[int]
    returning: list[int]
    copied: int | None
    new: int


class KvCache:
    """The pages of the layers that share a page table. A shared page is copied before it is written.

    Without a `window`, a sequence that has more pages than the device has room for takes all that room, and
    keeps its first pages in RAM. With one, it has to `slide` instead.
    """

    def __init__(
        self, storage: Storage, before_overflow: Callable[[], None] | None = None, *, window: int = 0
    ) -> None:
        """`before_overflow` is called when pages that sequences use are about to move."""
        self.pool, self.window = Pool(storage), window
        self._before_overflow, self._overflows = before_overflow, 0

    @property
    def total_pages(self) -> int:
        """The number of pages that the device has room for."""
        return self.pool.size

    def shortfall(self, sequence: KvSequence, count: int) -> Shortfall:
        """Say why `reserve` fails."""
        return self._shortfall(self._change(sequence, count))

    def reserve(self, sequence: KvSequence, count: int) -> bool:
        """Make `count` tokens after the committed ones writable, or change nothing and return False."""
        has_room = sequence.length + count <= (sequence.dropped + len(sequence.pages)) * PAGE_TOKENS
        if has_room and sequence.placed_at == self._overflows and self._shared_end(sequence) is None:
            return True
        change = self._change(sequence, count)
        if self._shortfall(change).items:
            return False
        if change.leaving:
            if self._before_overflow:
                self._before_overflow()
            self._overflows += 1
        self.pool.exchange(change.leaving, change.returning)
        if change.copied is not None:
            sequence.pages[sequence.held // PAGE_TOKENS] = self.pool.make_own(change.copied)
        sequence.pages += [self.pool.take() for _ in range(change.new)]
        sequence.placed_at = self._overflows
        return True

    def page_table(self, sequence: KvSequence, tokens: int | None = None) -> list[int]:
        """Return the places of a reserved span's pages: all of them, or those of the first `tokens`.

        A kernel may read a little before its window, so the first page that is left stands for dropped ones.
        """
        pages = sequence.pages if tokens is None else sequence.pages[: pages_for(tokens) - sequence.dropped]
        places = self.pool.places(pages)
        return places[:1] * sequence.dropped + places if sequence.dropped else places

    def passed(self, length: int) -> int:
        return passed_pages(self.window, length)

    def slide(self, sequence: KvSequence) -> bool:
        """Release the pages that the sequence's window has passed. Return False if there are none."""
        count = self.passed(sequence.length) - sequence.dropped
        if count > 0:
            self.release(KvSequence(sequence.pages[:count]))
            sequence.pages, sequence.dropped = sequence.pages[count:], sequence.dropped + count
        return count > 0

    def commit(self, sequence: KvSequence, count: int) -> None:
        """Keep the next `count` KV entries. The step that verifies a tree moves its accepted path there."""
        sequence.length += count

    def snapshot(self, sequence: KvSequence | KvSnapshot, length: int, dropped: int = 0) -> KvSnapshot:
        """Hold on to the first `length` committed tokens, except those on the first `dropped` pages."""
        dropped = max(dropped, sequence.dropped)
        pages = sequence.pages[dropped - sequence.dropped : pages_for(length) - sequence.dropped]
        for page in pages:
            self.pool.hold(page)
        return KvSnapshot(tuple(pages), length, dropped)

    def restore(self, snapshot: KvSnapshot, length: int) -> KvSequence:
        """Start a sequence that continues from the snapshot's first `length` tokens."""
        shared = self.snapshot(snapshot, length, self.passed(length))
        for page in shared.pages:
            self.pool.use(page)
        return KvSequence(list(shared.pages), length, shared.dropped)

    def release(self, holder: KvSequence | KvSnapshot) -> None:
        for page in reversed(holder.pages):  # The last is the least likely to be wanted again.
            if isinstance(holder, KvSequence):
                self.pool.leave(page)
            self.pool.drop(page)

    def export(self, snapshot: KvSnapshot, length: int, out: Tensor, shapes: Collection[CacheShape]) -> None:
        """Copy the page that has the last of the first `length` tokens to the host.

        The rest of a partly filled page is cleared, because it may hold another conversation's KV.
        """
        parts = self.pool.read(snapshot.pages[pages_for(length) - 1 - snapshot.dropped], out)
        for part in parts if length % PAGE_TOKENS else ():
            shape = next(shape for shape in shapes if shape.page == part.shape[-3:])
            for codes_or_scales in part.tensor_split([PAGE_TOKENS * shape.format.code_bytes(shape.size)], -1):
                codes_or_scales[..., codes_or_scales.shape[-1] // PAGE_TOKENS * (length % PAGE_TOKENS) :] = 0

    def append(self, sequence: KvSequence, count: int, page: Tensor) -> None:
        """Commit `count` reserved tokens that start a page, with what `export` gave for that page."""
        self.pool.write(sequence.pages[sequence.held // PAGE_TOKENS], page)
        self.commit(sequence, count)

    def _change(self, sequence: KvSequence, count: int) -> _Change:
        pages, place, copied = sequence.pages, self.pool.place, self._shared_end(sequence)
        new = max(0, pages_for(sequence.held + count) - len(pages))
        excess = max(0, min(len(pages) + new - self.total_pages, sequence.length // PAGE_TOKENS))
        if self.window:  # Its pages never overflow to RAM.
            excess = 0
        if sequence.placed_at == self._overflows:  # Only the excess can have changed.
            return _Change(list(pages[max(0, len(pages) - self.total_pages) : excess]), [], copied, new)
        leaving = [page for page in pages[:excess] if place(page) >= 0]
        returning = [page for page in pages[excess:] if place(page) < 0 and page != copied]
        return _Change(leaving, returning, copied, new)

    def _shortfall(self, change: _Change) -> Shortfall:
        leaving, returning, copied, new = change
        return self.pool.shortfall(leaving=len(leaving), returning=len(returning), copied=copied, new=new)

    def _shared_end(self, sequence: KvSequence) -> int | None:
        last, offset = divmod(sequence.length - sequence.dropped * PAGE_TOKENS, PAGE_TOKENS)
        return sequence.pages[last] if offset and self.pool.references(sequence.pages[last]) > 1 else None
