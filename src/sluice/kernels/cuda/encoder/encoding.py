"""The encoders' ops on a card. Their matmuls come from the table, and leave each bias to the next kernel."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from sluice.kernels.cuda.common.rows import CHUNK
from sluice.kernels.cuda.encoder import packed
from sluice.kernels.cuda.matmul.matrices import output_kind
from sluice.kernels.cuda.runtime.driver import Card
from sluice.kernels.cuda.runtime.launch import Argument, Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights.strips import WARP
from sluice.kernels.encoding import EncoderOps, Linear, Pooling, Unary
from sluice.kernels.operands import AttentionSpec, Matrix, Norm
from sluice.kernels.step import StepBuffers
from sluice.util.rounding import ceil_div

THREADS = 256
ACTIVATED_ROWS = 4  # the rows that a thread of `activate_halves` takes
ROWS_PER_MULTIPROCESSOR = 64  # A matmul's tiles then fill the card evenly, and a small card's step is short.


class CudaEncoderOps(EncoderOps):
    def __init__(
        self,
        card: Card,
        linear: Linear,
        add: Callable[[Iterable[Launch]], None],
        scratch: Callable[[], Scratch],
    ) -> None:
        super().__init__(linear)
        self._card, self._add, self._scratch = card, add, scratch
        self.step_rows = ROWS_PER_MULTIPROCESSOR * card.multiprocessors

    def add_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        self._launch("add_rows", (len(out), 1), table, indices, out, out.shape[1])

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, out: Tensor) -> None:
        self._norm("layer_norm", x, None, norm, bias, out)

    def add_and_norm(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, stream: Tensor, norm: Norm, norm_bias: Tensor
    ) -> None:
        branch = self._scratch().normalized(*stream.shape)  # A matmul without a norm does not use it.
        self._linear(x, (matrix,), branch)
        self._norm("add_and_norm", branch, bias, norm, norm_bias, stream)

    def activated_linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, bias: Tensor | None, unary: Unary
    ) -> None:
        self._linear(x, (matrix,), out)
        kernel, threads = "activate_floats", out.numel()
        if out.dtype == torch.float16:
            kernel, threads = "activate_halves", ceil_div(len(out), ACTIVATED_ROWS) * matrix.rows // CHUNK
        self._launch(kernel, (ceil_div(threads, THREADS), 1), out, bias, *out.shape, unary)

    def attention(self, qkv: Tensor, spec: AttentionSpec, step: StepBuffers, out: Tensor) -> None:
        self._add(packed.launches(self._card, qkv, None, spec, step, out))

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
        early, late = (bias, None) if packed.changes_heads(spec) else (None, bias)
        self._linear(x, matrices, qkv, bias=early)
        self._add(packed.launches(self._card, qkv, late, spec, step, out))

    def pool(self, x: Tensor, step: StepBuffers, pooling: Pooling, out: Tensor) -> None:
        count, columns = out.shape
        kinds = pooling, x.dtype == torch.float16, output_kind(out, accumulate=False)
        self._launch("pool", (count, ceil_div(columns, THREADS)), x, step.spans, out, columns, *kinds)

    def _norm(
        self, kernel: str, x: Tensor, x_bias: Tensor | None, norm: Norm, bias: Tensor, out: Tensor
    ) -> None:
        arguments = x, x_bias, norm.weight, bias, out, *out.shape, float(norm.epsilon)
        chunks = ceil_div(out.shape[1], WARP * CHUNK)
        self._launch(kernel, (ceil_div(len(out) * WARP, THREADS), 1), *arguments, chunks=chunks)

    def _launch(self, kernel: str, grid: tuple[int, int], *arguments: Argument, chunks: int = 1) -> None:
        self._add(
            [Launch(Module.of("encoder_rows.cu", CHUNKS=chunks), kernel, (*grid, 1), THREADS, arguments)]
        )
