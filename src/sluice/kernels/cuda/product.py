"""Launches of `source/product.cu`: quantized weights times a few tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Argument, Launch, Module, ceil_div
from sluice.kernels.cuda.strips import STRIP_COLUMNS, STRIP_ROWS, WARP, strip_bytes
from sluice.kernels.operands import Matrix

GROUP_TOKENS = 8
MAX_MATRICES = 3
STORE_HALF, STORE_FLOAT, ADD_FLOAT = range(3)
NARROW_STRIP_BYTES = 1680  # up to six bits a weight


@dataclass(frozen=True)
class Shape:
    """The macros that the kernel's header describes."""

    token_groups: int
    tiles: int
    warps: int
    ahead: bool
    resident_blocks: int = 1
    prefetch_strips: int = 0


def choose_shape(card: Card, tokens: int, matrices: Sequence[Matrix]) -> Shape:
    narrow = max(strip_bytes(matrix.format) for matrix in matrices) <= NARROW_STRIP_BYTES
    warps = 8 if matrices[0].columns > 4 * STRIP_COLUMNS else 4
    if tokens <= GROUP_TOKENS:
        return Shape(1, 1, warps, ahead=narrow)
    return Shape(2 if tokens <= 2 * GROUP_TOKENS else 4, 2 if narrow else 1, warps, ahead=False)


def linear(
    card: Card, x: Tensor, matrices: Sequence[Matrix], out: Tensor, bias: Tensor | None, accumulate: bool
) -> list[Launch]:
    launches, first_output = [], 0
    output = ADD_FLOAT if accumulate else STORE_HALF if out.dtype == torch.float16 else STORE_FLOAT
    for first in range(0, len(matrices), MAX_MATRICES):
        group = matrices[first : first + MAX_MATRICES]
        shape, formats = choose_shape(card, len(x), group), sorted({matrix.format.name for matrix in group})
        entries: list[Argument] = []
        blocks = 0
        for matrix in group:
            entries.append(
                (matrix.data, formats.index(matrix.format.name), matrix.rows, first_output, blocks)
            )
            first_output += matrix.rows
            blocks += ceil_div(matrix.rows, 2 * shape.tiles * STRIP_ROWS)
        launches.append(_launch(shape, formats, entries, blocks, x, bias, out, output, gated=False))
    return launches


def gated_linear(card: Card, x: Tensor, gate: Matrix, up: Matrix, out: Tensor) -> Launch:
    shape, formats = choose_shape(card, len(x), (gate, up)), [gate.format.name, up.format.name]
    entries: list[Argument] = [(matrix.data, 0, matrix.rows, 0, 0) for matrix in (gate, up)]
    blocks = ceil_div(gate.rows, shape.tiles * STRIP_ROWS)
    return _launch(shape, formats, entries, blocks, x, None, out, STORE_HALF, gated=True)


def _launch(
    shape: Shape,
    formats: list[str],
    entries: list[Argument],
    blocks: int,
    x: Tensor,
    bias: Tensor | None,
    out: Tensor,
    output: int,
    *,
    gated: bool,
) -> Launch:
    tokens, columns = x.shape
    module = Module.of(
        "product.cu",
        FORMATS=", ".join(formats),
        GATED=gated,
        RAGGED=columns % STRIP_COLUMNS > 0,
        TOKEN_GROUPS=shape.token_groups,
        TILES=shape.tiles,
        WARPS=shape.warps,
        AHEAD=shape.ahead,
        RESIDENT_BLOCKS=shape.resident_blocks,
    )
    unreached = [(None, 0, 0, 0, blocks)] * (MAX_MATRICES - len(entries))
    arguments = (
        *entries,
        *unreached,
        x,
        bias,
        out,
        tokens,
        columns,
        out.shape[1],
        output,
        shape.prefetch_strips,
    )
    grid = blocks, ceil_div(tokens, shape.token_groups * GROUP_TOKENS), 1
    return Launch(module, "product", grid, shape.warps * WARP, arguments)
