"""The records that ops take besides plain tensors."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from sluice.quant.formats import Format


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix `[rows, columns]`, still quantized. Only its back end knows the layout of `data`."""

    format: Format
    rows: int
    columns: int
    data: Tensor


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm: `x / sqrt(mean(x²) + epsilon) * weight`, with a float32 weight."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """One layer's attention.

    `rotary` is float32 `[positions, 2, pairs]`, cosines then sines. Dimension i of a head turns with
    i + pairs, and dimensions from 2 * pairs on stay as they are. The norms act on each head before it is
    rotated. With a `window`, a token at position p sees only the keys after p - window.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Tensor
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int = 0


class Setting(IntEnum):
    """The columns of `SamplerState.settings`."""

    TEMPERATURE = 0
    TOP_K = 1  # 0: no limit
    TOP_P = 2
    MIN_P = 3
    REPETITION = 4
    PRESENCE = 5
    FREQUENCY = 6
    ADJUSTED = 7  # 0: the slot has no bias or penalty, and its rows of `bias` and `counts` are not touched


@dataclass(frozen=True, eq=False)
class SamplerState:
    """What the sampler keeps on the device, one row a slot.

    settings  float32 [slots, len(Setting)]
    seeds     int64   [slots]
    bias      float32 [slots, vocabulary]
    counts    int32   [slots, vocabulary]   twice the times a token was generated, plus 1 if in the prompt
    last      int32   [slots]               the token sampled last
    """

    settings: Tensor
    seeds: Tensor
    bias: Tensor
    counts: Tensor
    last: Tensor


class Flag(IntEnum):
    """The words of a hand-off's int32 flags, which lie in host memory that the device can reach."""

    REQUESTED = 0
    ANSWERED = 1
    TIMED_OUT = 2


@dataclass(frozen=True)
class Limits:
    """The largest operands a back end will meet, from which it sizes its scratch memory."""

    rows: int  # tokens in a step
    outputs: int  # spans in a step, and rows of logits
    context: int  # tokens in a sequence
    width: int  # columns of any matrix, and the summed rows of any product but the logits
    matrix_elements: int  # of the matrices in any one product but the logits
    heads: int
    head_size: int
    vocabulary: int
    hidden_size: int  # of the residual stream, the only input that a product norms
    weight_bytes: int = 0  # `matrix_bytes` summed over the matrices that will be loaded
