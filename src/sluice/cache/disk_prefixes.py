"""One model's prefixes on disk. Each piece is a file, named by a hash of all that it depends on.

So there is no index to keep, prefixes share their common pages, and a longer prefix adds only its own. All
of this waits for the disk, and so never runs on the loop's thread.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path

import numpy as np

from sluice.cache.disk_folder import ENTRY_NAME, HEADER_BYTES, DiskFolder
from sluice.cache.keys import PrefixKey
from sluice.cache.pieces import END, Piece, StateLayout
from sluice.kernels.step import PAGE_TOKENS

BATCH_BYTES = 32 << 20  # The loop copies this much between two steps, or one piece if that is larger.
READ_THREADS = 4
RECENT_ENDS = 6  # A conversation's ends before these, other than its first, are the first to be evicted.

Batch = dict[Piece, np.ndarray]  # the bytes of some pieces, in a buffer that the next batch reuses


class DiskPrefixes:
    def __init__(self, root: Path, identity: bytes, layout: StateLayout, limit: int) -> None:
        """`identity` stands for the model, and for the settings that change its state."""
        self._identity, self._layout = hashlib.sha256(identity + repr(layout).encode()).digest(), layout
        self.folder = DiskFolder(root, self._identity.hex()[:32], limit)

    def longest(self, key: PrefixKey, least: int) -> int:
        """Return the longest prefix of `key` whose files exist, or 0 if none has at least `least` tokens."""
        layout, names, reach = self._layout, self.folder.names(), len(key)

        def exists(piece: Piece) -> bool:
            return self._name(key, piece) in names

        pages = range(PAGE_TOKENS, reach + 1, PAGE_TOKENS)
        if layout.page_bytes[0]:
            reach = next((end - 1 for end in pages if not exists(Piece(0, end))), reach)
        lengths = (each for each in {*pages, *_end_lengths(names)} if least <= each <= reach)
        whole = (
            each for each in sorted(lengths, reverse=True) if all(map(exists, layout.pieces(each, each)))
        )
        return next(whole, 0)

    def load(self, key: PrefixKey, known: int, take: Callable[[Batch], bool]) -> bool:
        """Pass `take` the pieces of `key`, but for `known` tokens of full attention, while it returns True.

        Return whether it took all. After a damaged file the rest go unchecked, so they are removed with it.
        """
        names = {piece: self._name(key, piece) for piece in self._layout.pieces(len(key), known)}
        with ThreadPoolExecutor(READ_THREADS, "sluice-prompt-read") as readers:
            for batch in self._batches(names):
                files, buffers = [names[piece] for piece in batch], [each.data for each in batch.values()]
                sound = list(readers.map(self.folder.read, files, buffers))
                if not all(sound):
                    every = list(names.values())
                    for name in every[every.index(files[sound.index(False)]) :]:
                        self.folder.remove(name)
                    return False
                if not take(batch):
                    return False
        return True

    def save(self, key: PrefixKey, fill: Callable[[Batch], int], *, resumable: bool) -> bool:
        """Write the pieces of `key` that are not there yet. `fill` says how many of a batch it could fill.

        Unless `resumable`, write only the full pages of full attention. Return False if not all fit the
        limit. As much is then written as fits, if a part is of any use.
        """
        layout, now = self._layout, time.time_ns()
        pieces = list(layout.pieces(len(key)))
        totals = accumulate(HEADER_BYTES + layout.size(piece) for piece in pieces)
        fitting = len(list(takewhile(lambda total: total <= self.folder.limit, totals)))
        if fitting < len(pieces) and not layout.resumes_anywhere:
            return False
        names = {each: self._name(key, each) for each in pieces[:fitting] if resumable or each.table == 0}
        missing = [piece for piece, name in names.items() if not self.folder.mark_used(name, now)]
        if resumable:
            self._rank_earlier_ends(key, now)
        keep = set(names.values())
        for batch in self._batches(missing):
            filled = list(batch)[: fill(batch)]
            self.folder.write({names[piece]: batch[piece].data for piece in filled}, now, keep)
            if len(filled) < len(batch):
                break
        return fitting == len(pieces)

    def _rank_earlier_ends(self, key: PrefixKey, now: int) -> None:
        """Every turn leaves an end, which may be large. The old ones must not crowd out other conversations.

        The first is likely to be the end of a system prompt, which new conversations start from.
        """
        names, name = self.folder.names(), partial(self._name, key)
        ends = (Piece(END, length) for length in sorted(_end_lengths(names)) if length < len(key))
        own = [end for end in ends if name(end) in names]
        for end in own[1:-RECENT_ENDS]:
            self.folder.mark_used(name(end), 0)
        for piece in self._layout.pieces(own[0].length, own[0].length) if own else ():
            self.folder.mark_used(name(piece), now)

    def _name(self, key: PrefixKey, piece: Piece) -> str:
        place = f"{piece.length}-{'end' if piece.table == END else piece.table}"
        digest = hashlib.sha256(self._identity + place.encode() + key.digest(piece.length))
        return f"{place}-{digest.hexdigest()[:32]}.kv"

    def _batches(self, pieces: Iterable[Piece]) -> Iterator[Batch]:
        sizes = {piece: self._layout.size(piece) for piece in pieces}
        buffer = np.empty(max([min(BATCH_BYTES, sum(sizes.values())), *sizes.values()]), np.uint8)
        batch: Batch = {}
        used = 0
        for piece, size in sizes.items():
            if batch and used + size > BATCH_BYTES:
                yield batch
                batch, used = {}, 0
            batch[piece] = buffer[used : used + size]
            used += size
        if batch:
            yield batch


def _end_lengths(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for name in names if "-end-" in name and (match := ENTRY_NAME.fullmatch(name))}
