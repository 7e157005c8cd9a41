"""The frame that every architecture fills: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sluice.checkpoint.config import ModelConfig
from sluice.checkpoint.record import EMBEDDING, OUTPUT
from sluice.kernels.backend import Backend
from sluice.layers.batch import Batch
from sluice.layers.parameters import Parameters

Layer = Sequence[Callable[[Batch], None]]  # its blocks, each of which adds to the residual stream


class Decoder:
    def __init__(self, parameters: Parameters, config: ModelConfig, layers: Sequence[Layer]) -> None:
        shape = config.vocabulary, config.hidden_size
        self.layers = layers
        self.embedding = parameters.matrix(EMBEDDING, *shape)
        self.norm = parameters.norm("output_norm.weight", config.hidden_size)
        tied = OUTPUT not in parameters
        self.head = self.embedding if tied else parameters.matrix(OUTPUT, *shape)

    def project(self, ops: Backend, hidden: Tensor, logits: Tensor) -> None:
        ops.linear(hidden, (self.head,), logits, norm=self.norm)
