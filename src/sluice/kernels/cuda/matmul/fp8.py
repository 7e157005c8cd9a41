"""Launches of `fp8.cu`, around cuBLAS's E4M3 GEMM."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from sluice.kernels.cuda.common.rows import add_bias, half_inputs
from sluice.kernels.cuda.matmul.targets import ROW_MULTIPLE, ROW_THREADS, Target, is_aligned, targets_of
from sluice.kernels.cuda.ops import Matmul, Variants
from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.runtime.launch import Call, Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights.strips import STRIP_ROWS, WARP, from_row
from sluice.kernels.operands import Matrix
from sluice.kernels.shapes import Glu
from sluice.util.arena import Arena, Layout, layout_bytes
from sluice.util.rounding import ceil_div

CAPABILITY = 89
WEIGHT_THREADS = 8 * WARP
E4M3_MAX, HALF_MAX = 448, 65504
MAX_PARTS = 8  # the most parts into which a matrix is cut to fit the scratch memory


def module(glu: Glu = Glu.SWIGLU) -> Module:
    return Module.of("fp8.cu", GLU=glu)


def _layout(tokens: int, rows: int, columns: int) -> Layout:
    """Lay out the inputs' codes, scales and factors, then the weights' codes and scales, and the sums."""
    return [
        (torch.float8_e4m3fn, (tokens, columns)),
        (torch.float32, (tokens,)),
        (torch.float32, (2, 4)),  # cuBLAS needs each factor aligned to 16 bytes
        (torch.float8_e4m3fn, (rows, columns)),
        (torch.float32, (rows,)),
        (torch.float16, (tokens, rows)),
    ]


def _part_rows(matrix: Matrix, parts: int) -> int:
    return ceil_div(matrix.rows, parts * ROW_MULTIPLE) * ROW_MULTIPLE


def variants(driver: Driver, scratch: Scratch, op: Matmul) -> Variants[Matmul]:
    layouts = (_layout(op.tokens, _part_rows(matrix, MAX_PARTS), op.columns) for matrix in op.matrices)
    fits = max(map(layout_bytes, layouts)) <= len(scratch.workspace)
    return {"": partial(_calls, driver, scratch)} if fits and is_aligned(op) else {}


def _calls(driver: Driver, scratch: Scratch, op: Matmul) -> Iterator[Call]:
    x, norming = half_inputs(scratch, op)
    yield from norming
    (tokens, columns), workspace, kernels = x.shape, scratch.workspace, module(op.glu)
    shrinkage = 2.0 ** math.ceil(math.log2(E4M3_MAX**2 * columns / HALF_MAX))
    inputs = Arena(workspace).take_all(_layout(tokens, 0, columns))[:3]
    yield Launch(kernels, "narrow_inputs", (tokens, 1, 1), ROW_THREADS, (x, *inputs, columns, shrinkage))
    for target in targets_of(op):
        sizes = (_part_rows(target.matrix, parts) for parts in range(1, MAX_PARTS + 1))
        size = next(rows for rows in sizes if layout_bytes(_layout(tokens, rows, columns)) <= len(workspace))
        for first_row in range(0, target.matrix.rows, size):
            rows = min(size, target.matrix.rows - first_row)
            yield from _part(driver, kernels, target, first_row, rows, workspace)
    yield from add_bias(op)


def _part(
    driver: Driver, kernels: Module, target: Target, first_row: int, rows: int, workspace: Tensor
) -> list[Call]:
    layout = _layout(len(target.out), rows, target.matrix.columns)
    inputs, token_units, factors, weights, row_units, sums = Arena(workspace).take_all(layout)
    narrowing = from_row(target.matrix, first_row), weights, row_units, target.matrix.columns
    rescaling = target.argument(first_row), sums, token_units, row_units, rows
    return [
        Launch(kernels, "narrow_weights", (rows // STRIP_ROWS, 1, 1), WEIGHT_THREADS, narrowing),
        partial(driver.fp8_matmul, inputs, weights.T, factors[0, 0], factors[1, 0], sums),
        Launch(kernels, "rescale", (len(inputs), 1, 1), ROW_THREADS, rescaling),
    ]
