"""Weights whose rows or columns are another's, in another order. Nothing is read until the result is."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sluice.checkpoint import views
from sluice.quant.formats import F32
from sluice.quant.weight import Weight

DECODED_VALUES = 1 << 20


def gathered(sources: Sequence[Weight], order: Tensor) -> Weight:
    """Row i is row `order[i]` of the matrices `sources`, end to end. They have one format and width."""
    starts = list(accumulate((source.rows for source in sources), initial=0))

    def fill(first_row: int, out: Tensor) -> None:
        wanted, places = order[first_row : first_row + len(out)].sort()
        begins_run = (wanted.diff(prepend=wanted[:1]) != 1) | torch.isin(wanted, torch.tensor(starts))
        stored = torch.empty_like(out)
        for begin, end in pairwise([*begins_run.nonzero().flatten().tolist(), len(out)]):
            row = int(wanted[begin])
            number = sum(start <= row for start in starts) - 1
            sources[number].fill(row - starts[number], stored[begin:end])
        out.index_copy_(0, places, stored)

    return Weight(sources[0].format, (len(order), sources[0].columns), fill)


def in_order(weight: Weight, order: Tensor) -> Weight:
    """A matrix whose row i is its row `order[i]`, or likewise a vector."""
    if len(weight.shape) == 1:
        return views.mapped(weight, lambda vector: vector[order])
    return gathered([weight], order)


def columns_in_order(weight: Weight, order: Tensor) -> Weight:
    """Whose columns are equal runs, each of whole blocks, with run `order[i]` as the i-th."""

    def fill(first_row: int, out: Tensor) -> None:
        weight.fill(first_row, out)
        runs = out.view(len(out), len(order), -1)
        runs.copy_(runs[:, order])

    return Weight(weight.format, weight.shape, fill)


def swapped(outer: int, inner: int, run: int = 1) -> Tensor:
    """The order in which `[outer, inner, run]` items become `[inner, outer, run]`."""
    return torch.arange(outer * inner * run).view(outer, inner, run).transpose(0, 1).flatten()


def decoded(weight: Weight) -> Weight:
    """As F32, which holds the values of every format."""

    def fill(first_row: int, out: Tensor) -> None:
        stride = max(1, DECODED_VALUES // weight.columns)
        for at in range(0, len(out), stride):
            piece = out[at : at + stride]
            blocks = torch.empty(len(piece), weight.row_bytes, dtype=torch.uint8)
            weight.fill(first_row + at, blocks)
            piece.view(torch.float32).copy_(weight.format.decode(blocks))

    return weight if weight.format is F32 else Weight(F32, weight.shape, fill)
