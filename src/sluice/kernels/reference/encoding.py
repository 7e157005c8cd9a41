"""The encoders' ops in float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu

from sluice.kernels.encoding import EncoderOps, Linear, Pooling, Unary
from sluice.kernels.operands import AttentionSpec, Matrix, Norm
from sluice.kernels.reference.ops import linear, normalize, rotate
from sluice.kernels.reference.recording import Recorder, recorded
from sluice.kernels.step import StepBuffers


class ReferenceEncoderOps(Recorder, EncoderOps):
    def __init__(self, linear: Linear, add: Callable[[Callable[[], object]], None]) -> None:
        Recorder.__init__(self, add)
        EncoderOps.__init__(self, linear)

    @recorded
    def add_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        out += table[indices]

    @recorded
    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, out: Tensor) -> None:
        out.copy_(normalize(x - x.mean(-1, keepdim=True), norm) + bias)

    @recorded
    def activated_linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, bias: Tensor | None, unary: Unary
    ) -> None:
        y = linear(x, (matrix,), None, bias)
        out.copy_(gelu(y) if unary is Unary.GELU else y.tanh() if unary is Unary.TANH else y)

    @recorded
    def attention(self, qkv: Tensor, spec: AttentionSpec, step: StepBuffers, out: Tensor) -> None:
        for first_row, count in step.spans[step.spans[:, 1] > 0, :2].tolist():
            here, positions = slice(first_row, first_row + count), torch.arange(count)
            heads = qkv[here].view(count, -1, spec.head_size)
            queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
            queries = rotate(normalize(queries, spec.query_norm), spec.rotary[:count], spec.rotary_stride)
            keys = rotate(normalize(keys, spec.key_norm), spec.rotary[:count], spec.rotary_stride)
            keys, values = (each.repeat_interleave(spec.heads // spec.kv_heads, 1) for each in (keys, values))
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * spec.scale
            scores.masked_fill_((positions - positions[:, None]).abs() > (spec.window or count), -torch.inf)
            out[here] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)

    @recorded
    def pool(self, x: Tensor, step: StepBuffers, pooling: Pooling, out: Tensor) -> None:
        for number, (first_row, count) in enumerate(step.spans[: len(out), :2].tolist()):
            rows = x[first_row : first_row + count]
            out[number] = rows.mean(0) if pooling is Pooling.MEAN else rows[-(pooling is Pooling.LAST)]
