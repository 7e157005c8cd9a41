"""Slots of recurrent state, changed only by transactions: reserve, commit, snapshot, restore and release.

A state cannot be shortened, so nothing is rolled back. Nor is one copied on the device: a span reads one slot
and writes another, so a shared slot stays as it is while the sequence moves on to a fresh one.
"""

from dataclasses import dataclass

from sluice.cache.pool import Pool, Shortfall
from sluice.cache.storage import Storage
from sluice.kernels.step import PADDING


@dataclass
class RecurrentSequence:
    """`source` holds the state after the committed tokens. `target` is reserved for the next span."""

    source: int = PADDING
    target: int = PADDING


class RecurrentSlots:
    """Reserve for every span of a step before committing any: a commit can free a slot the step reads."""

    def __init__(self, storage: Storage) -> None:
        self.pool = Pool(storage)

    def holders(self, slot: int) -> int:
        return 0 if slot == PADDING else self.pool.references(slot)

    def shortfall(self, sequence: RecurrentSequence) -> Shortfall:
        """Say why `reserve` fails."""
        source = sequence.source
        if self.holders(source) == 1:
            return self.pool.shortfall(returning=self.pool.place(source) < 0)
        return self.pool.shortfall(new=1) if source == PADDING else self.pool.shortfall(copied=source)

    def reserve(self, sequence: RecurrentSequence) -> bool:
        """Give the sequence a target, or change nothing and return False."""
        if sequence.target != PADDING:
            return True
        if self.shortfall(sequence).items:
            return False
        pool, source = self.pool, sequence.source
        in_ram = source != PADDING and pool.place(source) < 0
        if self.holders(source) == 1:
            pool.exchange((), [source] * in_ram)
        elif in_ram or pool.shortfall(new=1).items:  # In the second case, the snapshot's state goes to RAM.
            sequence.source = pool.make_own(source)
        else:
            sequence.target = pool.take()
            return True
        sequence.target = self.restore(sequence.source).source
        return True

    def route(self, sequence: RecurrentSequence) -> tuple[int, int]:
        """Return the places of the source and the target of a reserved span."""
        source = PADDING if sequence.source == PADDING else self.pool.place(sequence.source)
        return source, self.pool.place(sequence.target)

    def commit(self, sequence: RecurrentSequence) -> None:
        """Accept the whole span that writes the target."""
        self._leave(sequence.source)
        sequence.source, sequence.target = sequence.target, PADDING

    def snapshot(self, sequence: RecurrentSequence) -> int:
        """Share the committed state. No span may be reserved that would overwrite it in place."""
        self.pool.hold(sequence.source)
        return sequence.source

    def restore(self, snapshot: int) -> RecurrentSequence:
        self.pool.hold(snapshot)
        self.pool.use(snapshot)
        return RecurrentSequence(snapshot)

    def release(self, holder: RecurrentSequence | int) -> None:
        if isinstance(holder, int):
            self.pool.drop(holder)
        else:
            self._leave(holder.source)
            self._leave(holder.target)

    def _leave(self, slot: int) -> None:
        if slot != PADDING:
            self.pool.leave(slot)
            self.pool.drop(slot)
