"""Launches of `source/fp8.cu`, around cuBLAS's E4M3 product."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sluice.kernels.cuda.launch import Call, Launch, Module
from sluice.kernels.cuda.narrow.path import ROW_MULTIPLE, ROW_THREADS, Path, Target
from sluice.kernels.cuda.scratch import Layout, carve, layout_bytes
from sluice.kernels.cuda.strips import STRIP_ROWS, WARP, from_row
from sluice.kernels.operands import Matrix
from sluice.quant.weight import Weight
from sluice.rounding import ceil_div

CAPABILITY = 89
MODULE = Module.of("fp8.cu")
WEIGHT_THREADS = 8 * WARP
E4M3_MAX, HALF_MAX = 448, 65504
MAX_PARTS = 8  # of a matrix, when there is no room for all of it


def _layout(tokens: int, rows: int, columns: int) -> Layout:
    """The inputs' codes, units and factors; then the weights' codes and units, and the sums."""
    return [
        (torch.float8_e4m3fn, (tokens, columns)),
        (torch.float32, (tokens,)),
        (torch.float32, (2, 4)),  # cuBLAS wants each on 16 bytes
        (torch.float8_e4m3fn, (rows, columns)),
        (torch.float32, (rows,)),
        (torch.float16, (tokens, rows)),
    ]


def _part_rows(matrix: Matrix, parts: int) -> int:
    return ceil_div(matrix.rows, parts * ROW_MULTIPLE) * ROW_MULTIPLE


class Fp8Path(Path):
    name, tolerance = "FP8", 0.08
    min_elements, min_multiplications = 1 << 24, 1 << 34

    def rounds_again(self, weight: Weight) -> bool:
        """A matrix has a scale for each row or for each block, and its first rows show which."""
        rows = torch.empty(ROW_MULTIPLE, weight.row_bytes, dtype=torch.uint8)
        weight.fill(0, rows)
        scales = rows.view(torch.float32)[:, :: weight.format.block_bytes // torch.float32.itemsize]
        return bool((scales != scales[:, :1]).any())

    def least_room(self, tokens: int, matrix: Matrix) -> int:
        return layout_bytes(_layout(tokens, _part_rows(matrix, MAX_PARTS), matrix.columns))

    def calls(self, x: Tensor, targets: Sequence[Target], room: Tensor) -> list[Call]:
        tokens, columns = x.shape
        shrinkage = 2.0 ** math.ceil(math.log2(E4M3_MAX**2 * columns / HALF_MAX))
        inputs = carve(room, _layout(tokens, 0, columns))[:3]
        calls: list[Call] = [
            Launch(MODULE, "narrow_inputs", (tokens, 1, 1), ROW_THREADS, (x, *inputs, columns, shrinkage))
        ]
        for target in targets:
            sizes = (_part_rows(target.matrix, parts) for parts in range(1, MAX_PARTS + 1))
            size = next(rows for rows in sizes if layout_bytes(_layout(tokens, rows, columns)) <= len(room))
            for first_row in range(0, target.matrix.rows, size):
                calls += self._part(
                    tokens, target, first_row, min(size, target.matrix.rows - first_row), room
                )
        return calls

    def _part(self, tokens: int, target: Target, first_row: int, rows: int, room: Tensor) -> list[Call]:
        columns = target.matrix.columns
        inputs, token_units, factors, weights, row_units, sums = carve(room, _layout(tokens, rows, columns))
        narrowing = from_row(target.matrix, first_row), weights, row_units, columns
        rescaling = target.argument(first_row), sums, token_units, row_units, rows
        return [
            Launch(MODULE, "narrow_weights", (rows // STRIP_ROWS, 1, 1), WEIGHT_THREADS, narrowing),
            partial(self._driver.fp8_matmul, inputs, weights.T, factors[0, 0], factors[1, 0], sums),
            Launch(MODULE, "rescale", (tokens, 1, 1), ROW_THREADS, rescaling),
        ]
