"""Matmuls by cuBLAS, on weights that are unpacked to float16 a panel at a time."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from sluice.kernels.cuda.common import rows
from sluice.kernels.cuda.ops import Matmul, Transfer, Variants
from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.runtime.launch import Call, Launch
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights import strips
from sluice.kernels.cuda.weights.strips import STRIP_ROWS
from sluice.kernels.operands import Matrix
from sluice.util.rounding import ceil_div


def variants(driver: Driver, scratch: Scratch, op: Matmul) -> Variants[Matmul]:
    return {"": partial(calls, driver, scratch)}


def calls(driver: Driver, scratch: Scratch, op: Matmul) -> Iterator[Call]:
    x, norming = rows.half_inputs(scratch, op)
    yield from norming
    if op.gated:
        (ups,) = scratch.borrow(rows.ups_layout(*op.out.shape))
        yield from _by_panels(driver, scratch.panel(op.columns), op, x, [op.out, ups])
        yield rows.apply_gate(op.glu, op.out, ups, op.out)
    else:
        yield from _by_panels(driver, scratch.panel(op.columns), op, x, [op.out])
        yield from rows.add_bias(op)


def _by_panels(driver: Driver, panel: Tensor, op: Matmul, x: Tensor, outs: list[Tensor]) -> Iterator[Call]:
    """Unpack as many rows as the panel holds, multiply by them, and repeat, filling `outs` in turn."""
    filled = 0

    def multiply() -> Call:
        nonlocal filled
        count, filled, out = filled, 0, outs.pop(0)
        if count < out.shape[1]:
            outs.insert(0, out[:, count:])
        return partial(driver.matmul, x, panel[:count].T, out[:, :count], op.accumulate)

    unpack: Callable[[Matrix, int, Tensor], Launch] = _unpack_piece if op.stream else strips.unpack
    for matrix, before, after in op.stream(op.matrices) if op.stream else map(Transfer, op.matrices):
        yield from before
        part_rows = ceil_div(matrix.rows, ceil_div(matrix.rows, len(panel)) * STRIP_ROWS) * STRIP_ROWS
        for first_row in range(0, matrix.rows, part_rows):
            count = min(part_rows, matrix.rows - first_row)
            if filled + count > min(len(panel), outs[0].shape[1]):
                yield multiply()
            yield unpack(matrix, first_row, panel[filled : filled + count])
            filled += count
        yield from after
    yield multiply()


def _unpack_piece(piece: Matrix, first_row: int, out: Tensor) -> Launch:
    return strips.unpack_rows(piece.format, piece.data, first_row, out)
