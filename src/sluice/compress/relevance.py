"""How much each query attends to each token: the most that any head of the scoring layers does."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_QUERIES = 64
TABLES = 2  # float32 `[queries, tokens]` tensors that `Relevance` may hold at once, which the plan counts
DEPTH = 0.75  # the share of layers that score. The last ones find nothing more, and the first half too little


def scoring_layers(attention_layers: Sequence[int]) -> Sequence[int]:
    """Those of a model's attention layers that score. Nothing after the last is loaded or run."""
    return attention_layers[: math.ceil(DEPTH * len(attention_layers))]


class Relevance:
    def __init__(self, queries: int, tokens: int, device: torch.device) -> None:
        self._peaks = torch.zeros(queries, tokens, device=device)

    def add(self, logits: Tensor) -> None:
        """Take some heads of a layer: float32 `[heads, queries, tokens]`, scaled, -inf after each query.

        They may be overwritten, and should be, since a copy is not in the plan.
        """
        weights = torch.softmax(logits, -1, out=logits)
        torch.maximum(self._peaks, weights.amax(0), out=self._peaks)

    def result(self) -> Tensor:
        """`[queries, tokens]`, with the queries in the order of their positions."""
        return self._peaks
