"""Log-probabilities of tokens, found on the device so that only a few numbers reach the host."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_TOP = 20
BLOCK_ROWS = 8  # Scoring this many rows at a time bounds the temporary memory.
WORDS = 1 + 2 * MAX_TOP  # the scored token's value, the likeliest tokens' values, and their ids


@dataclass(frozen=True, slots=True)
class Score:
    """An answer keeps one for each token, so the likeliest tokens are in arrays rather than in objects."""

    logprob: float
    top_ids: "array[int]"
    top_logprobs: "array[float]"


def start_scoring(logits: Tensor, tokens: Tensor, rows: Collection[int], out: Tensor) -> None:
    """Begin to fill the given rows of `out`, which is int32 `[outputs, WORDS]`."""
    for first in sorted({row // BLOCK_ROWS * BLOCK_ROWS for row in rows}):
        here = slice(first, min(first + BLOCK_ROWS, max(rows) + 1))
        values = logits[here].log_softmax(-1)
        sampled = values.gather(1, tokens[here, None].long().clamp(0, values.shape[1] - 1))
        best, ids = values.topk(MAX_TOP)
        words = torch.cat([sampled.view(torch.int32), best.view(torch.int32), ids.int()], 1)
        out[here].copy_(words, non_blocking=True)


def rehearse(vocabulary: int, device: torch.device) -> None:
    """Load the scoring kernels. PyTorch loads each at its first run, and chooses by the number of rows."""
    logits = torch.zeros(BLOCK_ROWS, vocabulary, dtype=torch.float32, device=device)
    tokens = torch.zeros(BLOCK_ROWS, dtype=torch.int32, device=device)
    for rows in (1, BLOCK_ROWS):
        start_scoring(logits, tokens, range(rows), torch.empty(rows, WORDS, dtype=torch.int32, device="cpu"))


def read_score(words: Tensor, top: int) -> Score:
    values, ids = words[: 1 + MAX_TOP].view(torch.float32).tolist(), words[1 + MAX_TOP :].tolist()
    return Score(values[0], array("i", ids[:top]), array("f", values[1 : 1 + top]))
