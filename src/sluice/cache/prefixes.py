"""The prefix cache: snapshots of earlier sequences, kept until their memory is needed.

The least recently published are evicted first. A model with windows or recurrent state can resume only at
some points, so there `prefer` also moves what a conversation has left behind to the front of that queue.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sluice.cache.groups import CacheGroups, SequenceState, Snapshot
from sluice.cache.keys import PrefixKey
from sluice.cache.recurrent import RecurrentSequence
from sluice.kernels.step import PAGE_TOKENS

MAX_ENTRIES = 256


@dataclass(eq=False)
class _Entry:
    key: PrefixKey
    snapshot: Snapshot
    identity: int | None  # the leading tokens that identify its conversation, or None if many share it
    lasting: bool  # whether it stays when a longer entry has all its pages


class PrefixIndex:
    def __init__(self, groups: CacheGroups) -> None:
        self._groups = groups
        self._entries: list[_Entry] = []  # The first is the next to be evicted.

    def publish(
        self, key: PrefixKey, state: SequenceState, identity: int | None = None, *, lasting: bool = False
    ) -> None:
        """Remember the tokens of `key`, which `state` has committed, in place of entries that they cover."""
        extended = _path(self._matches(key))
        if not len(key) or any(entry.lasting and len(entry.key) == len(key) for entry in extended):
            return
        snapshot = self._groups.snapshot(state, len(key))
        for entry in extended:
            pairs = zip(snapshot.tables, entry.snapshot.tables, strict=True)
            if not entry.lasting and all(new.dropped <= old.dropped for new, old in pairs):
                self._drop(entry)
        self._entries.append(_Entry(key, snapshot, identity and min(identity, len(key)), lasting))
        if len(self._entries) > MAX_ENTRIES:
            self._drop(self._entries[0])

    def retract(self, key: PrefixKey, length: int) -> None:
        """Take back what has been published of `key` beyond its first `length` tokens."""
        for entry in _path(self._matches(key)):
            if len(entry.key) <= length:
                break
            if length and self._groups.serves(entry.snapshot, length):
                entry.key, entry.snapshot = entry.key.head(length), self._groups.cut(entry.snapshot, length)
            else:
                self._drop(entry)

    def longest(self, key: PrefixKey) -> tuple[Snapshot, int] | None:
        """Find the longest prefix of `key` that a sequence can continue from, and its snapshot."""
        matches = ((entry.snapshot, length) for entry, length in self._matches(key).items() if length)
        usable = (each for each in matches if self._groups.serves(*each))
        return max(usable, key=lambda each: each[1], default=None)

    def branch_point(self, key: PrefixKey) -> int:
        """Return the most tokens that another conversation has in common with `key`."""
        matches = self._matches(key).items()
        return max((length for entry, length in matches if length < (entry.identity or 0)), default=0)

    def prefer(self, key: PrefixKey, positions: Iterable[int]) -> None:
        """Note that a conversation is now `key`, and may next be resumed at `positions`.

        The last snapshot up to each position is then evicted last, and the conversation's others first.
        """
        matches = self._matches(key)
        path = _path(matches)
        nearest = [next((entry for entry in path if len(entry.key) <= at), None) for at in positions]
        wanted = [entry for entry in path if entry in nearest or entry.identity is None]
        others = [entry for entry in self._entries if entry not in wanted]
        others.sort(key=lambda entry: entry.identity is None or matches[entry] < entry.identity)
        self._entries = others + wanted

    def snapshots(self) -> list[Snapshot]:
        return [entry.snapshot for entry in list(self._entries)]

    def evict(self, pages: int) -> bool:
        """Cut `pages` pages off the first entry, or drop it if the rest is of no use.

        Return False if there is no entry.
        """
        if not self._entries:
            return False
        entry = self._entries[0]
        length = (len(entry.snapshot.tables[0].pages) - pages) * PAGE_TOKENS
        if length > 0 and self._groups.resumes_anywhere:
            entry.key, entry.snapshot = entry.key.head(length), self._groups.cut(entry.snapshot, length)
        else:
            self._drop(entry)
        return True

    def slide(self) -> bool:
        """Make one entry give up the pages that its windows have passed. Return False if none has any."""
        for entry in self._entries:
            pairs = zip(self._groups.tables, entry.snapshot.tables, strict=True)
            if any(own.dropped < cache.passed(own.length) for cache, own in pairs):
                entry.snapshot = self._groups.cut(entry.snapshot, len(entry.key))
                return True
        return False

    def evict_for(self, state: RecurrentSequence) -> bool:
        """Drop a snapshot whose slot the sequence can then write. Return False if there is none."""
        assert self._groups.slots is not None
        for entry in self._entries:
            slot = entry.snapshot.recurrent
            if self._groups.slots.holders(slot) == 1 + (slot == state.source):
                self._drop(entry)
                return True
        return False

    def _matches(self, key: PrefixKey) -> dict[_Entry, int]:
        return {entry: entry.key.common_length(key) for entry in self._entries}

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._groups.release(entry.snapshot)


def _path(matches: dict[_Entry, int]) -> list[_Entry]:
    """Return the entries that match in whole, longest first."""
    whole = [entry for entry, length in matches.items() if length == len(entry.key)]
    return sorted(whole, key=lambda entry: -len(entry.key))
