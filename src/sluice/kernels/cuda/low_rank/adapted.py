"""A matmul with a low-rank update, as the table's matmuls and launches of this folder's kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from sluice.kernels.cuda.common import rows
from sluice.kernels.cuda.matmul.matrices import MAX_MATRICES, TILE_ROWS
from sluice.kernels.cuda.ops import Matmul
from sluice.kernels.cuda.runtime.launch import Argument, Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.operands import AdaptedMatmul, Matrix, OffloadedMatrix
from sluice.kernels.shapes import Glu
from sluice.util.rounding import ceil_div

MAX_FUSED_TOKENS = 32  # Every kernel of the table that serves so few tokens adds B's product itself.
DOWN_THREADS, UP_THREADS = 512, 256
MAX_HELD_CHUNKS = 16  # the weights that a thread of `reduce` has registers for
FEW_BLOCKS = 16  # More blocks of `reduce` are no faster, and each of them reads its token.


def parts(scratch: Scratch, op: AdaptedMatmul, *, tuning: bool) -> Iterator[Launch | Matmul]:
    """A short step has one launch for A, which also norms. Any other has a matmul for A and a launch for B.

    The tuner knows nothing of updates, so it gets the matmuls of both ways without them.
    """
    x = op.x if op.norm is None else scratch.normalized(*op.x.shape)
    gated, glu, in_place = op.glu is not None, op.glu or Glu.SWIGLU, op.out.data_ptr() == x.data_ptr()
    base = Matmul(x, op.matrices, op.out, None, op.bias, op.accumulate, gated, in_place, glu=glu)
    base = replace(base, may_round=not op.precise)
    fuses = len(op.matrices) <= MAX_MATRICES and not isinstance(op.matrices[0], OffloadedMatrix)
    if fuses and tuning:
        yield base.resized(min(len(x), MAX_FUSED_TOKENS))
    elif fuses and len(x) <= MAX_FUSED_TOKENS:
        yield _reduce(op, x)
        yield replace(base, low_rank=_low_rank(op.ups, op.reduced))
        return
    if op.norm:
        yield rows.rms_norm(op.x, op.norm, x)
    yield Matmul(x, (op.down,), op.reduced)
    results = op.room.flatten()[: len(x) * base.rows].view(len(x), -1) if gated else op.out
    yield replace(base, out=results, gated=False)
    for first in range(0, len(op.ups), MAX_MATRICES):
        yield _expand(op, results, slice(first, first + MAX_MATRICES))


def _low_rank(ups: Sequence[Matrix], reduced: Tensor) -> tuple[Argument, ...]:
    """Return the `LowRank` of `low_rank.cuh`."""
    firsts = accumulate((up.columns for up in ups), initial=0)
    entries = [(up.data, first, up.columns) for up, first in zip(ups, firsts, strict=False)]
    return *entries, *[(None, 0, 0)] * (MAX_MATRICES - len(ups)), reduced, reduced.stride(0)


def _reduce(op: AdaptedMatmul, normalized: Tensor) -> Launch:
    (tokens, columns), rank = op.x.shape, op.down.rows
    chunks = ceil_div(columns, DOWN_THREADS * rows.CHUNK)
    fitting = [count for count in (1, 2, 4, 8) if count == 1 or count * chunks <= MAX_HELD_CHUNKS]
    block_rows = next((count for count in fitting if tokens * rank <= count * FEW_BLOCKS), fitting[-1])
    module = Module.of("low_rank_down.cu", ROWS=block_rows, CHUNKS=chunks, NORMED=op.norm is not None)
    weight, epsilon = (op.norm.weight, float(op.norm.epsilon)) if op.norm else (None, 0.0)
    arguments = op.down.data, op.x, weight, normalized, op.reduced, rank, columns, epsilon
    return Launch(module, "reduce", (rank // block_rows, tokens, 1), DOWN_THREADS, arguments)


def _expand(op: AdaptedMatmul, results: Tensor, part: slice) -> Launch:
    ups, before, gated = op.ups[part], op.ups[: part.start], op.glu is not None
    sizes = [*(up.rows for up in ups), *[0] * (MAX_MATRICES - len(ups))]
    starts = accumulate(sizes, initial=sum(up.rows for up in before))
    low_rank = _low_rank(ups, op.reduced[:, sum(up.columns for up in before) :])
    layout = len(results), results.stride(0), results.dtype == torch.float16
    arguments: tuple[Argument, ...] = low_rank, results, op.out, *starts, *layout
    grid = ceil_div(max(sizes), UP_THREADS), ceil_div(len(results), TILE_ROWS), 1 if gated else len(ups)
    module = Module.of("low_rank_up.cu", GATED=gated, GLU=op.glu or Glu.SWIGLU)
    return Launch(module, "expand", grid, UP_THREADS, arguments)
