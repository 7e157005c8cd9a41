"""Keeps a large vocabulary's merges on disk as pairs of ids, since finding them takes up to seconds."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from sluice.util.cache_folder import cache_folder, read_checked, write_checked

VERSION = 1
MIN_TOKENS = 20_000

Pair = tuple[str, str]


def cached_merges(
    find: Callable[[], Iterable[Pair]],
    tokens: Sequence[str],
    kinds: Sequence[int],
    ids: Mapping[str, int],
    source: bytes,
) -> list[Pair]:
    """Return what `find` gives, which must depend only on the tokens, their kinds and `source`."""
    if len(tokens) < MIN_TOKENS:
        return list(find())
    parts = spelled(tokens), repr(kinds).encode(), source
    name = hashlib.sha256(repr([VERSION, *(hashlib.sha256(part).digest() for part in parts)]).encode())
    path = cache_folder("merges") / name.hexdigest()
    if (stored := read_checked(path)) is None:
        stored = array("I", map(ids.__getitem__, chain.from_iterable(find()))).tobytes()
        write_checked(path, stored)
    halves = map(tokens.__getitem__, array("I", stored))  # Copies of the strings would take 40 MB.
    return list(zip(halves, halves, strict=True))


def spelled(texts: Sequence[str]) -> bytes:
    """Join texts with a separator that no vocabulary holds."""
    return "\0\n".join(texts).encode(errors="surrogatepass")
