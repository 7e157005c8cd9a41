"""The encoders' ops on the CPU. Each checks its operands and appends one native call."""

from collections.abc import Callable

from torch import Tensor

from sluice.kernels.cpu.operands import Tape
from sluice.kernels.cpu.shapes import check_attention
from sluice.kernels.encoding import EncoderOps, Linear, Pooling, Unary, check_packed
from sluice.kernels.operands import AttentionSpec, Matrix, Norm
from sluice.kernels.step import StepBuffers


class CpuEncoderOps(EncoderOps):
    def __init__(self, linear: Linear, tape: Callable[[], Tape]) -> None:
        super().__init__(linear)
        self._tape = tape

    def add_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        tape, (rows, columns) = self._tape(), out.shape
        of = tape.operands
        tape.calls.add_rows(
            of.address(table, len(table), columns),
            len(table),
            columns,
            of.words(indices, rows),
            rows,
            of.address(out, rows, columns),
        )

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor, out: Tensor) -> None:
        if out.data_ptr() != x.data_ptr():
            raise ValueError("the CPU norms rows in place")
        tape, (rows, columns) = self._tape(), x.shape
        of = tape.operands
        tape.calls.layer_norm(
            of.address(x, rows, columns), rows, columns, of.norm(norm, columns), of.address(bias, columns)
        )

    def activated_linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, bias: Tensor | None, unary: Unary
    ) -> None:
        tape, (rows, columns) = self._tape(), x.shape
        of = tape.operands
        tape.calls.activated_matmul(
            of.address(x, rows, columns),
            rows,
            of.matrix(matrix, columns),
            of.address(bias, matrix.rows),
            unary,
            of.address(out, rows, matrix.rows),
        )

    def attention(self, qkv: Tensor, spec: AttentionSpec, step: StepBuffers, out: Tensor) -> None:
        tape, rows, size, pairs = self._tape(), len(step.rows), spec.head_size, spec.rotary.shape[-1]
        of = tape.operands
        check_attention(spec)
        check_packed(spec)
        tape.calls.packed_attention(
            of.address(qkv, rows, spec.row_heads * size),
            spec.heads,
            spec.kv_heads,
            size,
            spec.scale,
            of.address(spec.rotary, len(spec.rotary), 2, pairs),
            len(spec.rotary),
            (pairs, spec.pair_distance),
            of.norm(spec.query_norm, size),
            of.norm(spec.key_norm, size),
            spec.window,
            of.step(step),
            of.address(out, rows, spec.heads * size),
        )

    def pool(self, x: Tensor, step: StepBuffers, pooling: Pooling, out: Tensor) -> None:
        tape, (count, columns) = self._tape(), out.shape
        of = tape.operands
        rows = of.address(x, len(step.rows), columns)
        tape.calls.pool(rows, columns, of.step(step), count, pooling, of.address(out, count, columns))
