"""The ops that only encoders need. The rules are those of `backend.py`.

An encoder's step holds whole sequences end to end. Each span starts at position 0, and there are no pages.
"""

from abc import ABC, abstractmethod
from enum import IntEnum

from torch import Tensor

from sluice.kernels.operands import AttentionSpec, Matrix, Norm
from sluice.kernels.step import StepBuffers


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


class EncoderOps(ABC):
    @abstractmethod
    def add_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        """float32 `out[r]` += `table[indices[r]]`. The indices are int32."""

    @abstractmethod
    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> None:
        """float32 `x` = `norm(x - mean(x)) + bias`, for each row."""

    @abstractmethod
    def activated_linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, bias: Tensor | None, unary: Unary
    ) -> None:
        """`out` = `unary(x @ matrix.T + bias)`. Either may be float32 or `activation_dtype`."""

    @abstractmethod
    def attention(self, qkv: Tensor, spec: AttentionSpec, step: StepBuffers, out: Tensor) -> None:
        """Norm and rotate, and attend both ways within each span. The tensors are as in `Backend.attention`.

        With a `window`, a token sees that many tokens on each side. The spec is not `causal`, and has no
        gates, sinks, value norm or second rotary table.
        """

    @abstractmethod
    def pool(self, x: Tensor, step: StepBuffers, pooling: Pooling, out: Tensor) -> None:
        """float32 `out[s]` = the pooled rows of span s in float32 `x`. None of those spans is unused."""
