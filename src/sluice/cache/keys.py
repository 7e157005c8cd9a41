"""The keys of the prefix cache, which are chains of hashes."""

import hashlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sluice.kernels.step import PAGE_TOKENS

DIGEST_BYTES, ID_BYTES = 32, 4
PAGE_BYTES = PAGE_TOKENS * ID_BYTES


@dataclass(frozen=True, eq=False)
class PrefixKey:
    """All that a sequence's cached state depends on besides the model: its tokens, and any salts.

    A salt stands for an input that the tokens do not show, such as a user's `cache_salt`, an adapter or an
    image. It belongs to the position from which that input acts. Each full page has a digest of its tokens,
    its salts and the digest before it, so two keys agree up to the end of a page if its digests do.
    """

    ids: bytes  # the tokens, as little-endian int32
    salts: Mapping[int, bytes]
    digests: Sequence[bytes]

    @staticmethod
    def of(tokens: Sequence[int], salts: Mapping[int, bytes] | None = None) -> "PrefixKey":
        ids, salts, digests = np.array(tokens, dtype="<i4").tobytes(), salts or {}, [bytes(DIGEST_BYTES)]
        extra: dict[int, bytes] = {}
        for position, salt in sorted(salts.items()):
            page, offset = divmod(position, PAGE_TOKENS)
            extra[page] = extra.get(page, b"") + bytes([offset]) + hashlib.sha256(salt).digest()
        for page in range(len(ids) // PAGE_BYTES):
            own = ids[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
            digests.append(hashlib.sha256(digests[-1] + own + extra.get(page, b"")).digest())
        return PrefixKey(ids, salts, digests[1:])

    def __len__(self) -> int:
        return len(self.ids) // ID_BYTES

    def head(self, length: int) -> "PrefixKey":
        return PrefixKey(self.ids[: length * ID_BYTES], self.salts, self.digests[: length // PAGE_TOKENS])

    def digest(self, length: int) -> bytes:
        """Return a digest of the first `length` tokens and their salts, even where they end inside a page."""
        start = length // PAGE_TOKENS * PAGE_TOKENS
        before = self.digests[start // PAGE_TOKENS - 1] if start else b""
        if start == length:
            return before
        salts = sorted(each for each in self.salts.items() if start <= each[0] < length)
        own = self.ids[start * ID_BYTES : length * ID_BYTES]
        return hashlib.sha256(repr((before, own, salts)).encode()).digest()

    def agrees_until(self, other: "PrefixKey", length: int) -> bool:
        """Say whether the keys share their first `length` tokens. One digest tells most keys apart."""
        last = slice(max(0, length // PAGE_TOKENS - 1), length // PAGE_TOKENS)
        return self.digests[last] == other.digests[last] and self.common_length(other) >= length

    def common_length(self, other: "PrefixKey") -> int:
        """The digests find the first page that differs, and its lowest differing bit finds the token."""
        ours, theirs, start = self.digests, other.digests, 0
        if ours[:1] == theirs[:1]:
            pages = range(min(len(ours), len(theirs)))
            start = PAGE_BYTES * bisect_left(pages, True, key=lambda page: ours[page] != theirs[page])
        end = min(start + PAGE_BYTES, len(self.ids), len(other.ids))
        our_page, their_page = self.ids[start:end], other.ids[start:end]
        if bits := int.from_bytes(our_page, "little") ^ int.from_bytes(their_page, "little"):
            end = start + ((bits & -bits).bit_length() - 1) // 8
        if self.salts == other.salts:
            return end // ID_BYTES
        salted = (at for at in (*self.salts, *other.salts) if self.salts.get(at) != other.salts.get(at))
        return min(end // ID_BYTES, *salted)
