"""A token's log-probabilities as the host keeps them."""

from array import array
from dataclasses import dataclass

import numpy as np

from sluice.kernels.scores import MAX_TOP


@dataclass(frozen=True, slots=True)
class Score:
    """An answer keeps one for each token, so the likeliest tokens are in arrays rather than in objects."""

    logprob: float
    top_ids: "array[int]"
    top_logprobs: "array[float]"


def read_score(words: np.ndarray, top: int) -> Score:
    """Read a row that `Backend.score` wrote."""
    values, ids = array("f", words[: 1 + top].tobytes()), array("i", words[1 + MAX_TOP :][:top].tobytes())
    return Score(values[0], ids, values[1:])
