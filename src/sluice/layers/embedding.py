"""The embedding of a step's tokens, and Gemma 4's per-layer embeddings."""

import torch
from torch import Tensor

from sluice.kernels.operands import Norm
from sluice.kernels.shapes import GEGLU_DIVISOR, Glu
from sluice.layers.batch import Activation, Batch
from sluice.layers.parameters import Parameters
from sluice.layers.residual import Residual
from sluice.specs.blocks import PerLayerInput
from sluice.specs.config import EMBEDDING, LAYER_EMBEDDING, LAYER_PROJECTION, LAYER_PROJECTION_NORM, OUTPUT

LAYER_INPUTS = "per-layer inputs"  # This buffer lasts from the embedding to the last layer.


class Embedding:
    def __init__(self, parameters: Parameters) -> None:
        config = parameters.config
        self.table = parameters.embedding(EMBEDDING, tied=OUTPUT not in parameters)
        self._scale = config.embedding_scale / config.residual_scale  # See `Parameters.stream_norm`.
        self._norm = parameters.plain_norm(config.hidden_size) if config.embedding_norm else None
        block = config.first(PerLayerInput)
        self._per_layer = _PerLayerEmbedding(parameters, block) if block else None

    def __call__(self, batch: Batch, last: Tensor) -> None:
        self.tokens(batch, last)
        self.per_layer(batch, last)

    def tokens(self, batch: Batch, last: Tensor) -> None:
        batch.ops.embed(self.table, batch.step, last, batch.hidden, self._scale)
        if self._norm:
            batch.ops.rms_norm(batch.hidden, self._norm, batch.hidden)

    def per_layer(self, batch: Batch, last: Tensor) -> None:
        if self._per_layer:
            self._per_layer(batch, last)


def _layer_inputs(parameters: Parameters, block: PerLayerInput) -> Activation:
    return parameters.activation(LAYER_INPUTS, len(parameters.config.layers) * block.width, torch.float32)


class _PerLayerEmbedding:
    """A layer's input is its share of the token's row in a second table, plus a projection of the embedding.

    The row counts the root of its width times, the projection is normed, and their sum is divided by root 2.
    """

    def __init__(self, parameters: Parameters, block: PerLayerInput) -> None:
        config, self._width = parameters.config, block.width
        self._table = parameters.table(LAYER_EMBEDDING)
        self._projection = parameters.matmul(LAYER_PROJECTION)
        # The projection should be divided by the root of the hidden size, which only the epsilon can tell.
        weight = parameters.floats(LAYER_PROJECTION_NORM, lambda weight: weight * 0.5**0.5)
        self._norm = Norm(weight, config.norm_epsilon * config.hidden_size)
        self._inputs = _layer_inputs(parameters, block)
        self._embedded = parameters.activation("attended", config.hidden_size)
        self._projected = parameters.activation("qkv", self._inputs.width, torch.float32)

    def __call__(self, batch: Batch, last: Tensor) -> None:
        ops, width = batch.ops, self._width
        inputs, embedded, projected = map(batch.view, (self._inputs, self._embedded, self._projected))
        ops.embed(self._table, batch.step, last, inputs, (width / 2) ** 0.5)
        ops.drafting.place(batch.hidden, embedded)
        ops.linear(embedded, self._projection, projected, precise=False)
        ops.rms_norm(projected.view(-1, width), self._norm, inputs.view(-1, width), accumulate=True)


class PerLayerInputBlock:
    def __init__(self, parameters: Parameters, block: PerLayerInput, layer: int) -> None:
        self._gate = parameters.matmul(f"blk.{layer}.inp_gate.weight")
        self._output = parameters.matmul(f"blk.{layer}.proj.weight")
        self._residual = Residual(
            parameters, layer, "post_norm", block.post_norm, glu=Glu.GEGLU, scaled=block.scaled
        )
        self._inputs, self._share = _layer_inputs(parameters, block), (layer * block.width, block.width)
        self._activations = (
            parameters.activation("attended", parameters.config.hidden_size),
            parameters.activation("qkv", block.width, torch.float32),
            parameters.activation("gated", block.width),
        )

    def __call__(self, batch: Batch) -> None:
        ops, (stream, gates, gated) = batch.ops, map(batch.view, self._activations)
        ops.drafting.place(batch.hidden, stream, scale=1 / GEGLU_DIVISOR)  # No norm keeps it in range.
        ops.linear(stream, self._gate, gates, precise=False)
        ops.geglu(gates, batch.view(self._inputs).narrow(1, *self._share), gated, float(GEGLU_DIVISOR))
        self._residual.add_product(batch, gated, self._output)
