"""Changes a model's caches together: KV pages, the pages of sliding windows, and recurrent state."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sluice.cache.kv import KvCache, KvSequence, KvSnapshot
from sluice.cache.pool import Pool
from sluice.cache.recurrent import RecurrentSequence, RecurrentSlots
from sluice.kernels.cache import CacheShape
from sluice.kernels.step import PADDING, PAGE_TOKENS


@dataclass(eq=False)
class SequenceState:
    """The pages and the recurrent state that one running sequence holds."""

    kv: KvSequence = field(default_factory=KvSequence)
    windows: list[KvSequence] = field(default_factory=list)
    recurrent: RecurrentSequence = field(default_factory=RecurrentSequence)

    @property
    def tables(self) -> list[KvSequence]:
        return [self.kv, *self.windows]


@dataclass(frozen=True)
class Snapshot:
    """A sequence's state at one position, kept so that another sequence can start from there."""

    tables: tuple[KvSnapshot, ...]
    recurrent: int = PADDING

    @property
    def length(self) -> int:
        return self.tables[0].length


@dataclass(frozen=True)
class ExportedState:
    """A snapshot's bytes on the host. Only the same model, draft, KV format and back end can restore them."""

    length: int
    pages: Sequence[Sequence[list[Tensor]]]  # for each page table, the pages that the next token needs
    recurrent: list[Tensor] | None


class CacheGroups:
    def __init__(
        self, kv: KvCache, windows: Sequence[KvCache] = (), slots: RecurrentSlots | None = None
    ) -> None:
        self.kv, self.windows, self.slots = kv, windows, slots
        self.tables = [kv, *windows]
        self.pools: list[Pool] = [each.pool for each in (*self.tables, slots) if each]

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a snapshot serves all of its prefixes, as it does if every layer has full attention."""
        return not (self.windows or self.slots)

    def start(self) -> SequenceState:
        return SequenceState(windows=[KvSequence() for _ in self.windows])

    def snapshot(self, state: SequenceState, length: int) -> Snapshot:
        """Share the first `length` tokens. With recurrent state, they must be all that are committed."""
        tables = (cache.snapshot(own, length) for cache, own in zip(self.tables, state.tables, strict=True))
        return Snapshot(tuple(tables), self.slots.snapshot(state.recurrent) if self.slots else PADDING)

    def serves(self, snapshot: Snapshot, length: int) -> bool:
        """Say whether a sequence can continue from the snapshot's first `length` tokens."""
        pairs = zip(self.tables, snapshot.tables, strict=True)
        has_pages = all(own.dropped <= cache.passed(length) for cache, own in pairs)
        return has_pages and (length == snapshot.length or not self.slots)

    def restore(self, snapshot: Snapshot, length: int) -> SequenceState:
        kv, *windows = (
            cache.restore(own, length) for cache, own in zip(self.tables, snapshot.tables, strict=True)
        )
        recurrent = self.slots.restore(snapshot.recurrent) if self.slots else RecurrentSequence()
        return SequenceState(kv, windows, recurrent)

    def cut(self, snapshot: Snapshot, length: int) -> Snapshot:
        """Trade a snapshot for one of its first `length` tokens, with only the pages the next one needs."""
        pairs = list(zip(self.tables, snapshot.tables, strict=True))
        kept = tuple(cache.snapshot(own, length, cache.passed(length)) for cache, own in pairs)
        for cache, own in pairs:
            cache.release(own)
        return Snapshot(kept, snapshot.recurrent)

    def release(self, holder: SequenceState | Snapshot) -> None:
        tables: Sequence[KvSequence | KvSnapshot] = holder.tables  # A new state has no windows yet.
        for cache, own in zip(self.tables, tables, strict=False):
            cache.release(own)
        if self.slots:
            self.slots.release(holder.recurrent)

    def export(self, snapshot: Snapshot, length: int, shapes: Collection[CacheShape]) -> ExportedState:
        pairs = zip(self.tables, snapshot.tables, strict=True)
        pages = [cache.export(own, length, shapes) for cache, own in pairs]
        return ExportedState(length, pages, self.slots.pool.read(snapshot.recurrent) if self.slots else None)

    def load(
        self, exported: ExportedState, reserve: Callable[[KvCache, KvSequence, int], bool]
    ) -> SequenceState | None:
        """Give an exported state pages of its own, or return None if `reserve` finds no room for them."""
        state = self.start()
        for cache, own, pages in zip(self.tables, state.tables, exported.pages, strict=True):
            own.dropped = cache.passed(exported.length)
            own.length = own.dropped * PAGE_TOKENS
            for page in pages:
                count = min(PAGE_TOKENS, exported.length - own.length)
                if not reserve(cache, own, count):
                    self.release(state)
                    return None
                cache.pool.write(own.pages[-1], page)
                cache.commit(own, count)
        return state
