"""Makes random routers favour some experts, so that a cache gets the hit rates of a trained model.

A router's rows are scaled unequally, and an expert with a longer row is more often among the best. That needs
no bias, so it works in every architecture and in llama.cpp too. The favourites never change with the text.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from sluice.errors import InputError
from sluice.planner.estimate import served_share

FITTED_SHARE = 0.25  # The hit rate is matched for a cache of this share of the experts.
HALF_LIFE_TOKENS = 16  # as in csrc/offload/demand.h
TOKENS, WARM_UP_TOKENS, LAYERS = 384, 64, 4
MAX_SPREAD, SEARCH_STEPS = 3.0, 10


@cache
def row_gains(count: int, used: int, skew: float) -> np.ndarray:
    """Return the factors of a router's rows, in ascending order. See `served_share` for `skew`."""
    wanted, low, high = served_share(FITTED_SHARE, skew), 0.0, MAX_SPREAD
    if hit_rate(_gains(count, high), used, FITTED_SHARE) < wanted:
        raise InputError(f"no random router of {used} in {count} experts has a skew of {skew:g}; give less")
    for _ in range(SEARCH_STEPS):
        middle = (low + high) / 2
        too_even = hit_rate(_gains(count, middle), used, FITTED_SHARE) < wanted
        low, high = (middle, high) if too_even else (low, middle)
    return _gains(count, high)


def hit_rate(gains: np.ndarray, used: int, share: float) -> float:
    """Simulate a cache of the experts with the highest decayed frequency, on independent tokens."""
    rng, slots = np.random.default_rng(0), round(share * LAYERS * len(gains))
    logits = rng.standard_normal((TOKENS, LAYERS, len(gains))) * gains
    chosen = (logits >= np.partition(logits, -used)[..., -used, None]).reshape(TOKENS, -1)
    frequencies, hits = np.zeros(chosen.shape[1]), []
    for token in chosen:
        hits.append(token[np.argpartition(-frequencies, slots)[:slots]].sum())
        frequencies = frequencies * 0.5 ** (1 / HALF_LIFE_TOKENS) + token
    return float(np.mean(hits[WARM_UP_TOKENS:])) / (LAYERS * used)


def _gains(count: int, spread: float) -> np.ndarray:
    """The factors are log-normal. The largest is 1, so that no sigmoid saturates."""
    quantiles = np.array([NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])
    return np.exp(spread * (quantiles - quantiles[-1])).astype(np.float32)
