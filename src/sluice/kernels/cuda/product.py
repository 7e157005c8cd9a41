"""Launches of `source/product.cu`: quantized weights times a few tokens."""

from dataclasses import dataclass, replace

from torch import Tensor

from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Launch, Module
from sluice.kernels.cuda.matrices import TILE_ROWS, Product
from sluice.kernels.cuda.strips import STRIP_COLUMNS, WARP
from sluice.rounding import ceil_div

GROUP_TOKENS = 8
MAX_GROUPS = 4
MAX_SPREAD_TOKENS, SMALL_ELEMENTS = 32, 2 << 20
MIN_WARPS = 4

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


def choose_shape(card: Card, product: Product) -> Shape:
    """Small matrices get blocks so large that just their share fits each multiprocessor.

    A kernel starts while the one before still runs, so its blocks go wherever there is room first. Were
    there room for more, some multiprocessors would get several shares and others none.
    """
    size, tokens, rows = product.strip_bytes, product.tokens, product.rows
    share = ceil_div(rows, TILE_ROWS * card.multiprocessors)
    groups = ceil_div(tokens, GROUP_TOKENS * ceil_div(tokens, MAX_GROUPS * GROUP_TOKENS))
    if tokens <= MAX_SPREAD_TOKENS and rows * product.columns <= SMALL_ELEMENTS:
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
    while shape.warps >= 2 * product.row_strips and shape.warps > MIN_WARPS:
        shape = replace(shape, warps=shape.warps // 2, resident_blocks=shape.resident_blocks * 2)
    return shape


def launch(card: Card, product: Product, x: Tensor) -> Launch:
    shape = choose_shape(card, product)
    module = Module.of(
        "product.cu",
        **product.macros,
        RAGGED=product.columns % STRIP_COLUMNS > 0,
        TOKEN_GROUPS=shape.token_groups,
        TILES=shape.tiles,
        WARPS=shape.warps,
        AHEAD=shape.ahead,
        RESIDENT_BLOCKS=shape.resident_blocks,
    )
    block_rows = shape.tiles * TILE_ROWS
    grid = product.blocks(block_rows), ceil_div(len(x), shape.token_groups * GROUP_TOKENS), 1
    return Launch(module, "product", grid, shape.warps * WARP, product.arguments(x, block_rows))
