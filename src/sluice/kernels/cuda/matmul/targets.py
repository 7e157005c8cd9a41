"""The host's side of `low_precision.cuh`, and what the FP8 and FP4 kernels have in common."""

from dataclasses import dataclass

from torch import Tensor

from sluice.kernels.cuda.ops import Matmul
from sluice.kernels.cuda.runtime.launch import Argument
from sluice.kernels.operands import Matrix

STORE, STORE_FLOATS, ADD, GATE = range(4)
ROW_THREADS = 256
ROW_MULTIPLE = 16
OUT_MULTIPLE = 8  # Results are written in chunks of this many elements.


@dataclass(frozen=True)
class Target:
    """A matrix, the columns that its results go to, and whether they are stored, added or gated."""

    matrix: Matrix
    out: Tensor
    kind: int

    def argument(self, first_row: int = 0) -> Argument:
        return self.out[:, first_row:], self.out.stride(0), self.kind


def targets_of(op: Matmul) -> list[Target]:
    if op.gated:
        return [Target(op.matrices[0], op.out, STORE), Target(op.matrices[1], op.out, GATE)]
    outs = op.out.split([matrix.rows for matrix in op.matrices], 1)
    kind = ADD if op.accumulate else STORE_FLOATS if op.stores_floats else STORE
    return [Target(*pair, kind) for pair in zip(op.matrices, outs, strict=True)]


def is_aligned(op: Matmul) -> bool:
    whole_rows = all(matrix.rows % ROW_MULTIPLE == 0 for matrix in op.matrices)
    return whole_rows and op.out.stride(0) % OUT_MULTIPLE == op.out.storage_offset() % OUT_MULTIPLE == 0
