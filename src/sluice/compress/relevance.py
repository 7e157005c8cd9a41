"""How much a question attends to each token: the maximum over layers and heads, and the mean over queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_QUERIES = 64
ROTATED = False  # whether queries and keys are compared after RoPE. In a windowed layer they never are.
TABLES = 2  # float32 `[queries, tokens]` tensors that `Relevance` may hold at once, which the plan counts


def scoring_layers(attention_layers: Sequence[int]) -> Sequence[int]:
    """Those of a model's attention layers that score. Nothing after the last is loaded or run."""
    return attention_layers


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
        return self._peaks.mean(0)
