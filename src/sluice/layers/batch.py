"""What a layer is given when a step is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from sluice.kernels.backend import Backend
from sluice.kernels.step import StepBuffers


@dataclass(frozen=True)
class Batch:
    ops: Backend
    step: StepBuffers
    hidden: Tensor  # the residual stream, float32 [rows, hidden_size]
    buffers: Mapping[str, Tensor]  # flat, shared by all layers, and sized by `Parameters.activation`
    cache: Tensor  # every layer's KV pages

    def activation(self, name: str, width: int) -> Tensor:
        rows = len(self.hidden)
        return self.buffers[name][: rows * width].view(rows, width)
