"""Weights made of other weights. Nothing is read until the result is, and then only a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sluice.quant.encode import reencoded
from sluice.quant.formats import F16, F32
from sluice.quant.weight import Weight

REORDER_BYTES = 16 << 20


def _runs(first_row: int, out: Tensor, length: int) -> Iterator[tuple[int, int, Tensor]]:
    """Cut `out` at each multiple of `length` rows: each piece after its run and first row in that."""
    while len(out):
        run, within = divmod(first_row, length)
        piece, out = out[: length - within], out[length - within :]
        yield run, within, piece
        first_row += len(piece)


def stacked(matrices: Sequence[Weight]) -> Weight:
    """Matrices of one shape and format as `[count, rows, columns]`."""

    def fill(first_row: int, out: Tensor) -> None:
        for number, within, piece in _runs(first_row, out, matrices[0].rows):
            matrices[number].fill(within, piece)

    return Weight(matrices[0].format, (len(matrices), *matrices[0].shape), fill)


def dealt(weight: Weight, first: int, second: int) -> tuple[Weight, Weight]:
    """Rows that go `first` to one stack, then `second` to another, and so on, as those two stacks."""
    period = first + second

    def share(start: int, rows: int) -> Weight:
        def fill(first_row: int, out: Tensor) -> None:
            for number, within, piece in _runs(first_row, out, rows):
                weight.fill(number * period + start + within, piece)

        return Weight(weight.format, (weight.rows // period, rows, weight.columns), fill)

    return share(0, first), share(first, second)


def flattened(weight: Weight) -> Weight:
    return replace(weight, shape=(weight.rows, weight.columns))


def transposed(stack: Weight) -> Weight:
    """Each matrix of a stack transposed. Blocks cannot be, so a quantized stack becomes F16."""
    if stack.format.block_size > 1:
        stack = reencoded(stack, F16)
    count, rows, columns = stack.shape

    def fill(first_row: int, out: Tensor) -> None:
        matrix = torch.empty(rows, stack.row_bytes, dtype=torch.uint8)
        for number, within, piece in _runs(first_row, out, columns):
            stack.fill(number * rows, matrix)
            wanted = matrix.view(rows, columns, -1)[:, within : within + len(piece)]
            piece.view(len(piece), rows, -1).copy_(wanted.transpose(0, 1))

    return Weight(stack.format, (count, columns, rows), fill)


def mapped(weight: Weight, function: Callable[[Tensor], Tensor]) -> Weight:
    """A small tensor as F32, with `function` applied to all of it."""

    def fill(first_row: int, out: Tensor) -> None:
        values = function(weight.decode()).reshape(weight.rows, weight.columns)
        out.view(torch.float32).copy_(values[first_row : first_row + len(out)])

    return Weight(F32, weight.shape, fill)


def halves_first(weight: Weight, head_size: int) -> Weight:
    """A matrix or bias that stores output i of each head beside output i + d/2, with those in order again."""

    def stored_at(outputs: Tensor) -> Tensor:
        within = outputs % head_size
        return outputs - within + within % (head_size // 2) * 2 + within // (head_size // 2)

    def fill(first_row: int, out: Tensor) -> None:
        stride = max(1, REORDER_BYTES // weight.row_bytes)
        for at in range(0, len(out), stride):
            piece = out[at : at + stride]
            sources = stored_at(torch.arange(len(piece)) + first_row + at)
            low, high = int(sources.min()), int(sources.max())
            stored = torch.empty(high - low + 1, weight.row_bytes, dtype=torch.uint8)
            weight.fill(low, stored)
            torch.index_select(stored, 0, sources - low, out=piece)

    if len(weight.shape) == 1:
        return mapped(weight, lambda bias: bias[stored_at(torch.arange(len(bias)))])
    return replace(weight, fill=fill)
