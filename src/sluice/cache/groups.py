"""Changes a model's caches together: KV pages, the pages of sliding windows, and recurrent state."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sluice.cache.kv import KvCache, KvSequence, KvSnapshot
from sluice.cache.pieces import END, Piece, StateLayout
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


class CacheGroups:
    def __init__(
        self,
        kv: KvCache,
        windows: Sequence[KvCache] = (),
        slots: RecurrentSlots | None = None,
        shapes: Collection[CacheShape] = (),
    ) -> None:
        """Only `export` needs `shapes`, which are those of the model's caches and the draft's."""
        self.kv, self.windows, self.slots, self._shapes = kv, windows, slots, shapes
        self.tables = [kv, *windows]
        self.pools: list[Pool] = [each.pool for each in (*self.tables, slots) if each]
        self.layout = StateLayout(
            tuple(cache.pool.item_bytes for cache in self.tables),
            tuple(cache.window for cache in self.tables),
            slots.pool.item_bytes if slots else 0,
        )

    @property
    def resumes_anywhere(self) -> bool:
        return self.layout.resumes_anywhere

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

    def export(self, snapshot: Snapshot, piece: Piece, out: Tensor) -> None:
        """Copy a piece of the snapshot to `out`, which is bytes on the host."""
        pages, state = self.divide(piece, out)
        for table, page in pages.items():
            self.tables[table].export(snapshot.tables[table], piece.length, page, self._shapes)
        if self.slots and len(state):
            self.slots.pool.read(snapshot.recurrent, state)

    def divide(self, piece: Piece, flat: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        """Divide a piece's bytes into its page of each table, and its recurrent state, which may be empty."""
        if piece.table != END:
            return {piece.table: flat}, flat[:0]
        sizes = self.layout.page_bytes if piece.length % PAGE_TOKENS else ()
        *pages, state = flat.split([*sizes, self.layout.state_bytes])
        return dict(enumerate(pages)), state
