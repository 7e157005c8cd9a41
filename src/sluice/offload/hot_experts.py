"""Remembers across restarts which experts a model chooses most, and reads them while the engine is idle.

The file has one byte for each expert, which says what share of many tokens chose it. It has no token, and
nothing about the order of the choices.
"""

import hashlib
import logging
import time
import zlib
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from sluice.util.cache_folder import cache_folder, write_whole

if TYPE_CHECKING:
    from sluice.kernels.offload.store import OffloadStore

MAGIC = b"sluice hot experts 1\n"  # The number is the format's version.
CHECKSUM_BYTES = 4
LEVELS = 255  # A byte is the square root of a share, in this many steps.
REMEMBERED_TOKENS = 2048  # Earlier runs together count as this many tokens.
MIN_NEW_TOKENS = 128  # Fewer say little about the model, and too much about one text.
SAVE_SECONDS = 60
BATCH_BYTES = 64 << 20  # A request that arrives waits behind no more than this, or one expert.
POLL_SECONDS = 0.001


class HotExperts:
    """Make it before the first step, while the model's files are open. Then only the loop may use it."""

    def __init__(self, store: "OffloadStore") -> None:
        overflow = store.layout.overflow
        self._store, self._choices_per_token = store, overflow.used * len(overflow.layers)
        self._count = sum(gates.shape[0] for gates, *_ in overflow.layers)
        key = hashlib.sha256()
        for stack in (stack for layer in overflow.layers for stack in layer):
            key.update(repr((stack.format.name, stack.shape)).encode() + stack.read(0, 1).numpy().tobytes())
        self._path, self._header = cache_folder("experts") / key.hexdigest(), MAGIC + key.digest()
        self._saved_tokens, self._next_save, self._warned = 0.0, 0.0, False

        self._remembered, self._unread = self._read(), deque[list[int]]()
        if self._remembered is not None:
            store.native.expect(self._remembered.tolist())
            hottest = np.argsort(-self._remembered, kind="stable")[: np.count_nonzero(self._remembered)]
            size = max(1, BATCH_BYTES // max(map(sum, store.layout.caches)))
            self._unread.extend(hottest[at : at + size].tolist() for at in range(0, len(hottest), size))

    def use_idle_moment(self) -> bool:
        """Read a few more experts into empty slots. Return False if there is nothing to do."""
        if not self._unread:
            if time.monotonic() >= self._next_save:
                self.save()
            return False
        if self._store.native.preload(self._unread[0]):
            self._unread.popleft()
        else:
            time.sleep(POLL_SECONDS)
        return True

    def save(self) -> None:
        counts = np.array(self._store.native.choices(), np.float64)
        tokens = counts.sum() / self._choices_per_token
        if tokens < self._saved_tokens + MIN_NEW_TOKENS:
            return
        self._saved_tokens, self._next_save = tokens, time.monotonic() + SAVE_SECONDS
        if self._remembered is not None:
            counts, tokens = counts + self._remembered * REMEMBERED_TOKENS, tokens + REMEMBERED_TOKENS
        levels = np.rint(np.sqrt(np.minimum(counts / tokens, 1)) * LEVELS).astype(np.uint8)
        try:
            write_whole(self._path, _with_checksum(self._header + levels.tobytes()))
        except OSError as error:
            if not self._warned:
                logging.getLogger("sluice").warning(
                    f"cannot write to {self._path.parent} ({error.strerror}), so the next start will not "
                    "know which experts are hot; set SLUICE_CACHE to a folder that can be written"
                )
            self._warned = True

    def _read(self) -> ndarray | None:
        """Return each expert's share of the tokens, unless the file is missing, damaged or foreign."""
        with suppress(OSError), self._path.open("rb") as file:
            content = file.read(len(self._header) + self._count + CHECKSUM_BYTES + 1)
            levels = content[len(self._header) : -CHECKSUM_BYTES]
            if len(levels) == self._count and content == _with_checksum(self._header + levels):
                return (np.frombuffer(levels, np.uint8) / LEVELS) ** 2
        return None


def _with_checksum(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "little")
