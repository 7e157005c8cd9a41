"""The rows that `Backend.score` writes, and the same work in PyTorch."""

import torch
from torch import Tensor

MAX_TOP = 20
SCORE_WORDS = 1 + 2 * MAX_TOP  # the scored token's value, the likeliest tokens' values, and their ids
BLOCK_ROWS = 8  # Scoring this many rows at a time bounds the temporary memory.


def score(logits: Tensor, tokens: Tensor, out: Tensor) -> None:
    for first in range(0, len(logits), BLOCK_ROWS):
        here = slice(first, min(first + BLOCK_ROWS, len(logits)))
        values = logits[here].log_softmax(-1)
        scored = values.gather(1, tokens[here, None].long().clamp(0, values.shape[1] - 1))
        best, ids = values.topk(MAX_TOP)
        torch.cat([scored.view(torch.int32), best.view(torch.int32), ids.int()], 1, out=out[here])
