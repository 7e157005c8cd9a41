"""Slots of recurrent state, changed only by transactions: reserve, commit, snapshot, restore and release.

A state cannot be shortened, so nothing is rolled back. Nor is anything copied: a span reads one slot and
writes another, so a shared slot stays as it is while the sequence moves on to a fresh one.
"""

import heapq
from dataclasses import dataclass

from sluice.kernels.step import PADDING


@dataclass
class RecurrentSequence:
    """`source` holds the state after the committed tokens. `target` is reserved for the next span."""

    source: int = PADDING
    target: int = PADDING


class RecurrentSlots:
    """Reserve for every span of a step before committing any: a commit can free a slot the step reads."""

    def __init__(self, slots: int) -> None:
        self._references = [0] * slots
        self._free = list(range(slots))  # a heap: low slots first keeps the rest untouched

    @property
    def used_slots(self) -> int:
        return len(self._references) - len(self._free)

    def holders(self, slot: int) -> int:
        return 0 if slot == PADDING else self._references[slot]

    def reserve(self, sequence: RecurrentSequence) -> bool:
        """Give the sequence a target, or change nothing and return False."""
        if sequence.target != PADDING:
            return True
        if self.holders(sequence.source) == 1:
            sequence.target = sequence.source
        elif self._free:
            sequence.target = heapq.heappop(self._free)
        else:
            return False
        self._references[sequence.target] += 1
        return True

    def commit(self, sequence: RecurrentSequence) -> None:
        """Accept the whole of the span that writes the target."""
        self._drop(sequence.source)
        sequence.source, sequence.target = sequence.target, PADDING

    def snapshot(self, sequence: RecurrentSequence) -> int:
        """Hold on to the committed state, for which no span may be reserved in place."""
        self._references[sequence.source] += 1
        return sequence.source

    def restore(self, snapshot: int) -> RecurrentSequence:
        self._references[snapshot] += 1
        return RecurrentSequence(snapshot)

    def release(self, holder: RecurrentSequence | int) -> None:
        for slot in (holder,) if isinstance(holder, int) else (holder.source, holder.target):
            self._drop(slot)

    def _drop(self, slot: int) -> None:
        if slot != PADDING:
            self._references[slot] -= 1
            if self._references[slot] == 0:
                heapq.heappush(self._free, slot)
