"""The host's side of `matrices.cuh`: one launch's matrices, and where their results go."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from sluice.kernels.cuda.runtime.launch import Argument
from sluice.kernels.cuda.weights.strips import STRIP_COLUMNS, STRIP_ROWS, strip_bytes
from sluice.kernels.operands import Matrix
from sluice.kernels.shapes import Glu
from sluice.util.rounding import ceil_div

MAX_MATRICES = 4
TILE_ROWS = 2 * STRIP_ROWS
STORE_HALF, STORE_FLOAT, ADD_FLOAT = range(3)


def output_kind(out: Tensor, accumulate: bool) -> int:
    return ADD_FLOAT if accumulate else STORE_HALF if out.dtype == torch.float16 else STORE_FLOAT


class MatmulSizes:
    """The sizes of a matmul whose `matrices` share one input."""

    matrices: Sequence[Matrix]
    out: Tensor

    @property
    def tokens(self) -> int:
        return len(self.out)

    @property
    def rows(self) -> int:
        return sum(matrix.rows for matrix in self.matrices)

    @property
    def columns(self) -> int:
        return self.matrices[0].columns


@dataclass(frozen=True, eq=False)
class Gemm(MatmulSizes):
    """The matrices and the output of one launch. If `gated`, the matrices are a gate and an up projection."""

    matrices: Sequence[Matrix]
    out: Tensor
    bias: Tensor | None = None
    accumulate: bool = False
    gated: bool = False
    first_output: int = 0
    glu: Glu = Glu.SWIGLU
    low_rank: tuple[Argument, ...] | None = None  # the `LowRank` of `low_rank.cuh`

    @staticmethod
    def side_by_side(
        matrices: Sequence[Matrix], out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> "list[Gemm]":
        gemms, output = [], 0
        for first in range(0, len(matrices), MAX_MATRICES):
            gemms.append(Gemm(matrices[first : first + MAX_MATRICES], out, bias, accumulate, False, output))
            output += gemms[-1].rows
        return gemms

    @property
    def row_strips(self) -> int:
        return ceil_div(self.columns, STRIP_COLUMNS)

    @property
    def strip_bytes(self) -> int:
        """The bytes per strip of the widest format."""
        return max(strip_bytes(matrix.format) for matrix in self.matrices)

    @property
    def macros(self) -> dict[str, int | str]:
        adapted = {"LOW_RANK": 1} if self.low_rank else {}
        return {"FORMATS": ", ".join(self._formats), "GATED": self.gated, "GLU": self.glu, **adapted}

    def blocks(self, block_rows: int) -> int:
        """Count the thread blocks. A block's rows belong to one matrix, or half to gate and half to up."""
        if self.gated:
            return ceil_div(self.rows, block_rows)
        return sum(ceil_div(matrix.rows, block_rows) for matrix in self.matrices)

    def share(self, multiprocessors: int, tile_rows: int = TILE_ROWS) -> int:
        """Return the fewest tiles per block with which each block has its own multiprocessor."""
        blocks = max(multiprocessors, MAX_MATRICES)
        return next(tiles for tiles in count(1) if self.blocks(tiles * tile_rows) <= blocks)

    def arguments(self, x: Tensor, block_rows: int) -> tuple[Argument, ...]:
        entries: list[Argument] = []
        output, block = self.first_output, 0
        for matrix in self.matrices:
            entries.append((matrix.data, self._formats.index(matrix.format.name), matrix.rows, output, block))
            output, block = output + matrix.rows, block + ceil_div(matrix.rows, block_rows)
        unreached = [(None, 0, 0, 0, self.blocks(block_rows))] * (MAX_MATRICES - len(entries))
        sizes = self.tokens, self.columns, self.out.stride(0), output_kind(self.out, self.accumulate)
        return *entries, *unreached, x, self.bias, self.out, *sizes, *filter(None, [self.low_rank])

    @property
    def _formats(self) -> list[str]:
        names = [matrix.format.name for matrix in self.matrices]
        return names if self.gated else sorted(set(names))
