"""Launches of `source/product.cu`: quantized weights times a few tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Argument, Launch, Module, ceil_div
from sluice.kernels.cuda.strips import STRIP_COLUMNS, STRIP_ROWS, WARP, strip_bytes
from sluice.kernels.operands import Matrix

GROUP_TOKENS = 8
MAX_GROUPS = 4
MAX_SPREAD_TOKENS, SMALL_ELEMENTS = 32, 2 << 20
TILE_ROWS = 2 * STRIP_ROWS
MIN_WARPS = 4
MAX_MATRICES = 4
STORE_HALF, STORE_FLOAT, ADD_FLOAT = range(3)

# By the bytes in a strip, which a lane holds in registers.
SMALL_STRIP_BYTES = 1152  # four bits a weight
NARROW_STRIP_BYTES = 1680  # six
BYTE_STRIP_BYTES = 2176  # eight


@dataclass(frozen=True)
class Shape:
    """The macros that the kernel's header describes."""

    token_groups: int
    tiles: int
    warps: int
    resident_blocks: int
    ahead: bool = False


def choose_shape(card: Card, tokens: int, matrices: Sequence[Matrix]) -> Shape:
    """Small matrices get blocks so large that just their share fits each multiprocessor.

    A kernel starts while the one before still runs, so its blocks go wherever there is room first. Were
    there room for more, some multiprocessors would get several shares and others none.
    """
    size = max(strip_bytes(matrix.format) for matrix in matrices)
    row_strips = ceil_div(matrices[0].columns, STRIP_COLUMNS)
    rows = sum(matrix.rows for matrix in matrices)
    share = ceil_div(rows, TILE_ROWS * card.multiprocessors)
    groups = ceil_div(tokens, GROUP_TOKENS * ceil_div(tokens, MAX_GROUPS * GROUP_TOKENS))
    if tokens <= MAX_SPREAD_TOKENS and rows * matrices[0].columns <= SMALL_ELEMENTS:
        groups = 1  # each group gets blocks of its own, as there are multiprocessors to spare
    if groups == 1:
        most = 4 if size <= SMALL_STRIP_BYTES else 3 if size <= BYTE_STRIP_BYTES else 2
        resident = max(2, min(share, most))
        ahead = resident == 2 and size <= BYTE_STRIP_BYTES
        shape = Shape(groups, tiles=1, warps=8, resident_blocks=resident, ahead=ahead)
    elif share <= 2 and groups == 3:
        shape = Shape(groups, tiles=1, warps=8, resident_blocks=2, ahead=size <= NARROW_STRIP_BYTES)
    elif share <= 2 and (groups > 2 or size > NARROW_STRIP_BYTES):
        shape = Shape(groups, tiles=2, warps=8, resident_blocks=1, ahead=size <= NARROW_STRIP_BYTES)
    elif size > NARROW_STRIP_BYTES:
        shape = Shape(groups, tiles=1, warps=8, resident_blocks=2)
    elif groups > 2:
        shape = Shape(groups, tiles=2, warps=4, resident_blocks=2 if share <= 4 else 3)
    elif share <= 3:
        shape = Shape(groups, tiles=2, warps=16, resident_blocks=1)
    else:
        shape = Shape(groups, tiles=2, warps=4, resident_blocks=4)
    while shape.warps >= 2 * row_strips and shape.warps > MIN_WARPS:
        shape = replace(shape, warps=shape.warps // 2, resident_blocks=shape.resident_blocks * 2)
    return shape


def output_kind(out: Tensor, accumulate: bool) -> int:
    return ADD_FLOAT if accumulate else STORE_HALF if out.dtype == torch.float16 else STORE_FLOAT


def linear(
    card: Card, x: Tensor, matrices: Sequence[Matrix], out: Tensor, bias: Tensor | None, accumulate: bool
) -> list[Launch]:
    launches, first_output = [], 0
    output = output_kind(out, accumulate)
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
            blocks += ceil_div(matrix.rows, shape.tiles * TILE_ROWS)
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
    arguments = (*entries, *unreached, x, bias, out, tokens, columns, out.shape[1], output)
    grid = blocks, ceil_div(tokens, shape.token_groups * GROUP_TOKENS), 1
    return Launch(module, "product", grid, shape.warps * WARP, arguments)
