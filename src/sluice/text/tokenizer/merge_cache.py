"""Keeps a large vocabulary's merges on disk as pairs of ids, and the latest BPE models in memory."""

import hashlib
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from tokenizers import models

from sluice.util.cache_folder import cache_folder, read_checked, write_checked

VERSION = 1
MIN_TOKENS = 20_000

Pair = tuple[str, str]
FindMerges = Callable[[Mapping[str, int]], list[Pair]]

# Building one is a third of a swap, so two models that take turns keep theirs.
_latest: deque[tuple[object, models.BPE]] = deque(maxlen=2)


def bpe_model(
    tokens: Sequence[str],
    unused: Sequence[int],
    find_merges: FindMerges,
    source: bytes,
    **options: Any,
) -> models.BPE:
    """`find_merges` gets each token's id, and must depend only on those and on `source`."""
    parts = spelled(tokens), repr(unused).encode(), source
    name = hashlib.sha256(
        repr([VERSION, *(hashlib.sha256(each).digest() for each in parts)]).encode()
    ).hexdigest()
    for key, model in list(_latest):
        if key == (name, options):
            return model
    ids = _ids(tokens, set(unused))
    if len(tokens) < MIN_TOKENS:
        return models.BPE(ids, find_merges(ids), **options)
    if (stored := read_checked(path := cache_folder("merges") / name)) is None:
        stored = array("I", map(ids.__getitem__, chain.from_iterable(find_merges(ids)))).tobytes()
        write_checked(path, stored)
    halves = map(tokens.__getitem__, array("I", stored))
    model = models.BPE(ids, list(zip(halves, halves, strict=True)), **options)
    _latest.append(((name, options), model))
    return model


def spelled(texts: Sequence[str]) -> bytes:
    """Join texts with a separator that no vocabulary holds."""
    return "\0\n".join(texts).encode(errors="surrogatepass")


def _ids(tokens: Sequence[str], unused: set[int]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens) if token and index not in unused}
