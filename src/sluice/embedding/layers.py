"""An encoder: an embedding, layers that attend both ways, a pooling, and any matrices after it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sluice.kernels.backend import MAX_HEAD_SIZE
from sluice.kernels.encoding import EncoderOps, Pooling, Unary
from sluice.kernels.operands import AttentionSpec, Norm
from sluice.layers.attention import AttentionBlock
from sluice.layers.batch import Batch, Run
from sluice.layers.decoder import run_layers
from sluice.layers.embedding import Embedding
from sluice.layers.mlp import MlpBlock
from sluice.layers.parameters import Parameters
from sluice.specs import encoders
from sluice.specs.blocks import Attention, Block, Mlp
from sluice.specs.config import OUTPUT_NORM
from sluice.specs.encoders import EncoderConfig, PostNormAttention, PostNormMlp
from sluice.util.fields import REDOWNLOAD

HEAD_BUFFERS = ("attended", "qkv")  # The layers have done with these when the head takes them in turn.


@dataclass(frozen=True)
class Places:
    """Each row's position and token type, as int32. `last` is what `Backend.embed` takes, and is not read."""

    positions: Tensor
    types: Tensor
    last: Tensor


def _ops(batch: Batch) -> EncoderOps:
    assert batch.ops.encoding
    return batch.ops.encoding


def _normed_stream(parameters: Parameters) -> Callable[[Batch], Tensor]:
    """Where a LayerNorm ends every block, matmuls read the stream as it is, so it has their inputs' type."""
    if parameters.backend.activation_dtype == torch.float32:
        return lambda batch: batch.hidden
    stream = parameters.activation("stream", parameters.config.hidden_size)
    return lambda batch: batch.view(stream)


def _layer_norm(parameters: Parameters, name: str) -> tuple[Norm, Tensor]:
    return parameters.norm(f"{name}.weight"), parameters.floats(f"{name}.bias")


class _PostNormAttention:
    def __init__(self, parameters: Parameters, block: PostNormAttention, layer: int) -> None:
        parameters.check_head_size("heads", block.head_size, MAX_HEAD_SIZE)
        self._qkv = parameters.matmul(*(f"blk.{layer}.attn_{part}.weight" for part in "qkv"))
        self._output = parameters.matmul(f"blk.{layer}.attn_output.weight")
        self._qkv_bias, self._output_bias = parameters.bias(self._qkv), parameters.bias(self._output)
        self._norm = _layer_norm(parameters, f"blk.{layer}.{encoders.ATTENTION_NORM}")
        sizes = block.heads, block.kv_heads, block.head_size
        self._spec = AttentionSpec(*sizes, block.scale, parameters.rotary(block.rope), causal=False)
        self._stream = _normed_stream(parameters)
        self._projected = parameters.activation("qkv", block.query_width + 2 * block.key_width)
        self._attended = parameters.activation("attended", block.query_width)

    def __call__(self, batch: Batch) -> None:
        ops, x = _ops(batch), self._stream(batch)
        projected, attended = batch.view(self._projected), batch.view(self._attended)
        ops.project_and_attend(x, self._qkv, self._qkv_bias, projected, self._spec, batch.step, attended)
        ops.add_and_norm(attended, self._output[0], self._output_bias, x, *self._norm)


class _PostNormMlp:
    def __init__(self, parameters: Parameters, block: PostNormMlp, layer: int) -> None:
        parts = ("gate", "up") if block.gated else ("up",)
        self._first = parameters.matmul(*(f"blk.{layer}.ffn_{part}.weight" for part in parts))
        self._down = parameters.matmul(f"blk.{layer}.ffn_down.weight")
        self._up_bias = None if block.gated else parameters.bias(self._first)
        self._down_bias = parameters.bias(self._down)
        self._norm = _layer_norm(parameters, f"blk.{layer}.{encoders.MLP_NORM}")
        self._stream = _normed_stream(parameters)
        self._gated, self._neurons = block.gated, parameters.activation("qkv", block.width)

    def __call__(self, batch: Batch) -> None:
        x, neurons, up = self._stream(batch), batch.view(self._neurons), self._first[-1]
        if self._gated:
            batch.ops.gated_linear(x, self._first[0], up, neurons, norm=None)
        else:
            _ops(batch).activated_linear(x, up, neurons, bias=self._up_bias, unary=Unary.GELU)
        _ops(batch).add_and_norm(neurons, self._down[0], self._down_bias, x, *self._norm)


class _TwoWayAttention(AttentionBlock):
    """A decoder's attention block, without its cache."""

    def attend(self, batch: Batch) -> None:
        attended = batch.view(self.attended)
        _ops(batch).attention(batch.view(self.projected), self.spec, batch.step, attended)
        self.residual.add_product(batch, attended, self.output, self.output_bias)


BLOCKS: Mapping[type[Block], Callable[[Parameters, Any, int], Run]] = {
    PostNormAttention: _PostNormAttention,
    PostNormMlp: _PostNormMlp,
    Attention: _TwoWayAttention,
    Mlp: MlpBlock,
}


class Encoder:
    def __init__(self, parameters: Parameters, pooling: Pooling) -> None:
        assert isinstance(parameters.config, EncoderConfig)
        config, self._pooling = parameters.config, pooling
        if missing := [name for name in config.tensors() if name not in parameters]:
            raise parameters.refuse(f"tensor {missing[0]} is missing; {REDOWNLOAD}")
        self._embed = Embedding(parameters)
        self._positions = parameters.floats(encoders.POSITIONS) if config.positions else None
        self._types = parameters.floats(encoders.TOKEN_TYPES) if config.token_types else None
        self._first_norm = _layer_norm(parameters, encoders.EMBEDDING_NORM) if config.post_norm else None
        self._stream = _normed_stream(parameters) if config.post_norm else lambda batch: batch.hidden
        self._layers = [
            [BLOCKS[type(block)](parameters, block, number) for block in layer]
            for number, layer in enumerate(config.layers)
        ]
        self._last_norm = None if config.post_norm else parameters.stream_norm(OUTPUT_NORM)
        widths, self._head = [config.hidden_size, *(each.rows for each in config.head)], []
        self._pooled, *results = (
            parameters.activation(HEAD_BUFFERS[at % 2], width, None if config.head[at:] else torch.float32)
            for at, width in enumerate(widths)
        )
        for each, result in zip(config.head, results, strict=True):
            matrices = parameters.matmul(f"{each.name}.weight")
            self._head.append((matrices[0], parameters.bias(matrices), each.unary, result))
        parameters.check_all_used()

    def run(self, batch: Batch, places: Places) -> None:
        """Record the ops that leave every token's last state in the stream."""
        self._embed(batch, places.last)
        for table, indices in ((self._types, places.types), (self._positions, places.positions)):
            if table is not None:
                _ops(batch).add_rows(table, indices[: len(batch.hidden)], batch.hidden)
        if self._first_norm:
            _ops(batch).layer_norm(batch.hidden, *self._first_norm, self._stream(batch))
        run_layers(self._layers, batch)
        if self._last_norm:
            batch.ops.rms_norm(batch.hidden, self._last_norm, batch.hidden)

    def read_out(self, batch: Batch, count: int) -> Tensor:
        """Record the ops that make the results of the first `count` spans, and return where those will be."""
        x = batch.space.view(self._pooled, count)
        _ops(batch).pool(self._stream(batch), batch.step, self._pooling, x)
        for matrix, bias, unary, result in self._head:
            out = batch.space.view(result, count)
            _ops(batch).activated_linear(x, matrix, out, bias=bias, unary=unary)
            x = out
        return x
