"""The ops that only encoders need. The rules are those of `backend.py`.

An encoder's step holds whole sequences end to end. Each span starts at position 0, and there are no pages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum

from torch import Tensor

from sluice.kernels.operands import AttentionSpec, Matrix, Norm
from sluice.kernels.step import StepBuffers

Linear = Callable[..., None]  # `Backend.linear`


class Unary(IntEnum):
    """An activation without a gate. GELU is the exact one."""

    NONE = 0
    GELU = 1
    TANH = 2


class Pooling(IntEnum):
    """The rows of a sequence that make its vector."""

    MEAN = 0
    FIRST = 1
    LAST = 2


def check_packed(spec: AttentionSpec) -> None:
    extras = spec.sinks, spec.value_norm, spec.query_rotary
    if spec.causal or spec.gated or spec.shares_kv or any(each is not None for each in extras):
        raise ValueError("no kernel serves packed attention with a decoder's options")


class EncoderOps(ABC):
    """An op with a body here is two others, which a back end may fuse."""

    step_rows: int | None = None  # the tokens that fill the device, unless that depends on the threads

    def __init__(self, linear: Linear) -> None:
        self._linear = linear

    @abstractmethod
    def add_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        """float32 `out[r]` += `table[indices[r]]`. The indices are int32."""

    @abstractmethod
    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, out: Tensor) -> None:
        """`out` = `norm(x - mean(x)) + bias`, for each row of float32 `x`.

        `out` is in `activation_dtype`, and is `x` itself if that is float32.
        """

    def add_and_norm(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, stream: Tensor, norm: Norm, norm_bias: Tensor
    ) -> None:
        """`stream` = the LayerNorm of `stream + x @ matrix.T + bias`. Both are in `activation_dtype`."""
        self._linear(x, (matrix,), stream, bias=bias, accumulate=True)
        self.layer_norm(stream, norm, norm_bias, stream)

    @abstractmethod
    def activated_linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, bias: Tensor | None, unary: Unary
    ) -> None:
        """`out` = `unary(x @ matrix.T + bias)`.

        `x` is in `activation_dtype`. So is `out`, with a multiple of 8 columns, or else it is float32.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, spec: AttentionSpec, step: StepBuffers, out: Tensor) -> None:
        """Norm and rotate, and attend both ways within each span. The tensors are as in `Backend.attention`.

        With a `window`, a token sees that many tokens on each side. The spec is not `causal`, and has no
        gates, sinks, value norm or second rotary table.
        """

    def project_and_attend(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        bias: Tensor | None,
        qkv: Tensor,
        spec: AttentionSpec,
        step: StepBuffers,
        out: Tensor,
    ) -> None:
        """Run `attention` on the products of `x`, for which `qkv` is room."""
        self._linear(x, matrices, qkv, bias=bias)
        self.attention(qkv, spec, step, out)

    @abstractmethod
    def pool(self, x: Tensor, step: StepBuffers, pooling: Pooling, out: Tensor) -> None:
        """`out[s]` = the pooled rows of span s in `x`. Either may be float32 or `activation_dtype`.

        Only the spans with which `Backend.bucket` pads their number may be unused.
        """
