"""Sets of allowed tokens as the bit masks that the sampler reads."""

from collections.abc import Callable, Iterable

import numpy as np

from sluice.errors import InputError

TokenFilter = Callable[[list[int]], Iterable[int] | None]
"""From the ids generated so far to the ids that may come next, or None for any."""

ALLOW_ALL = -1


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def pack_mask(allowed: Iterable[int], vocabulary: int) -> np.ndarray:
    listed = isinstance(allowed, Iterable) and not hasattr(allowed, "__array__")
    ids = np.asarray(list(allowed) if listed else allowed)
    if (
        ids.dtype.kind not in "iu"
        or ids.ndim != 1
        or not ids.size
        or ids.min() < 0
        or ids.max() >= vocabulary
    ):
        raise InputError(f"token_filter must return one or more ids from 0 to {vocabulary - 1}, or None")
    bits = np.zeros(mask_words(vocabulary) * 32, dtype=bool)
    bits[ids] = True
    return np.packbits(bits, bitorder="little").view("<i4")
