"""What a layer is given when a step is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.kernels.backend import Backend
from sluice.kernels.step import StepBuffers


@dataclass(frozen=True)
class Activation:
    """A use of a buffer that all layers share. Uses of one buffer overwrite each other."""

    buffer: str
    width: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True)
class Batch:
    ops: Backend
    step: StepBuffers
    hidden: Tensor  # the residual stream, float32 [rows, hidden_size]
    buffers: Mapping[str, Tensor]  # flat bytes, sized by `Parameters.activation`
    cache: Tensor  # KV pages, by `Parameters.cache_layer`
    states: Tensor  # recurrent states, by `Parameters.recurrent_layer`

    def view(self, activation: Activation) -> Tensor:
        rows = len(self.hidden)
        used = self.buffers[activation.buffer][: rows * activation.row_bytes]
        return used.view(activation.dtype).view(rows, activation.width)
