"""Launches of `skinny_gemm.cu`: quantized weights times a few tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from sluice.kernels.cuda.common import rows
from sluice.kernels.cuda.matmul.matrices import TILE_ROWS, Gemm
from sluice.kernels.cuda.ops import Matmul, Variants
from sluice.kernels.cuda.runtime.driver import Card, Driver
from sluice.kernels.cuda.runtime.launch import Launch, Module
from sluice.kernels.cuda.runtime.scratch import FLOAT_BYTES, HALF_BYTES, Scratch
from sluice.kernels.cuda.weights.strips import STRIP_COLUMNS, WARP
from sluice.quant.formats import Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K
from sluice.util.rounding import ceil_div

GROUP_TOKENS = 8
MAX_GROUPS = 4
MAX_SPREAD_TOKENS, SMALL_ELEMENTS = 32, 2 << 20
MAX_TOKENS = 512  # Above this, decoding the weights again for every 32 tokens pays only for a router.
MAX_VARIED_TOKENS = 128  # Above this, only the first guess at a shape is worth timing.
MIN_WARPS = 4
BANK_PADDING, CHUNK = 4, 8

# Formats are classed by the bytes in a strip, which a warp holds in registers.
SMALL_STRIP_BYTES = 1152  # four bits per weight
NARROW_STRIP_BYTES = 1680  # six bits per weight
BYTE_STRIP_BYTES = 2176  # eight bits per weight

# Staging pays where inputs would crowd the L1 cache, and a format leaves registers for many warps.
STAGED_FORMATS = {Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K}
STAGED_TOKENS, MIN_STAGED_COLUMNS, MIN_STAGED_BYTES = range(5, 33), 4096, 200 << 10
LONG_ROW_STRIPS = 16


@dataclass(frozen=True)
class SkinnyShape:
    """A launch shape. Its fields are the macros that the header of `skinny_gemm.cu` describes."""

    token_groups: int
    tiles: int
    warps: int
    resident_blocks: int
    ahead: bool = False
    bands: int = 1
    staged: bool = False

    @property
    def name(self) -> str:
        traits = " ahead" * self.ahead + " staged" * self.staged
        sizes = f"{self.block_rows}x{self.token_groups * GROUP_TOKENS}"
        return f"{sizes}, {self.resident_blocks} blocks of {self.bands * self.warps} warps{traits}"

    @property
    def block_rows(self) -> int:
        return self.bands * self.tiles * TILE_ROWS

    @property
    def shared_bytes(self) -> int:
        sums = self.bands * self.warps * (self.tiles * TILE_ROWS + BANK_PADDING) * FLOAT_BYTES
        stage = (self.warps * STRIP_COLUMNS + BANK_PADDING * CHUNK) * HALF_BYTES
        return self.token_groups * GROUP_TOKENS * max(sums, 2 * stage * self.staged)


def variants(driver: Driver, scratch: Scratch, op: Matmul) -> Variants[Matmul]:
    if op.tokens > MAX_TOKENS and op.normalized is None:
        return {}
    return {shape.name: partial(calls, scratch, shape) for shape in shapes(driver.card, op.gemms[0])}


def calls(scratch: Scratch, shape: SkinnyShape, op: Matmul) -> Iterator[Launch]:
    x, norming = rows.half_inputs(scratch, op)
    yield from norming
    yield from (launch(gemm, shape, x) for gemm in op.gemms)


def shapes(card: Card, gemm: Gemm) -> list[SkinnyShape]:
    """Return the first guess and up to two others, which all matrix sizes share to save compilation."""
    first = choose_shape(card, gemm)
    if gemm.tokens > MAX_VARIED_TOKENS or gemm.rows * gemm.columns <= SMALL_ELEMENTS:
        return [first]
    groups, narrow = first.token_groups, gemm.strip_bytes <= NARROW_STRIP_BYTES
    others = []
    if groups > 1 and narrow:
        others.append(SkinnyShape(groups, tiles=1, warps=1, resident_blocks=2, bands=8, staged=True))
    if narrow:
        others.append(SkinnyShape(groups, tiles=2, warps=4, resident_blocks=4 if groups <= 2 else 3))
    others.append(SkinnyShape(groups, tiles=1, warps=8, resident_blocks=2, ahead=narrow))
    token_blocks = ceil_div(gemm.tokens, groups * GROUP_TOKENS)
    filling = (each for each in others if gemm.blocks(each.block_rows) * token_blocks >= card.multiprocessors)
    return list(dict.fromkeys([first, *filling]))[:3]


def choose_shape(card: Card, gemm: Gemm) -> SkinnyShape:
    return _staged_shape(card, gemm) or _direct_shape(card, gemm)


def _staged_shape(card: Card, gemm: Gemm) -> SkinnyShape | None:
    """Give a multiprocessor's share of the tiles to one or two blocks, so that it seldom reads the inputs."""
    if (
        card.shared_bytes < MIN_STAGED_BYTES
        or gemm.tokens not in STAGED_TOKENS
        or gemm.columns < MIN_STAGED_COLUMNS
        or any(matrix.format not in STAGED_FORMATS for matrix in gemm.matrices)
    ):
        return None
    groups, share = ceil_div(gemm.tokens, GROUP_TOKENS), gemm.share(card.multiprocessors)
    staged, most = partial(SkinnyShape, groups, tiles=1, staged=True), groups == MAX_GROUPS
    if 7 <= share <= 14:
        bands = ceil_div(share, 2)
        if (groups, bands) == (3, 6):
            return staged(tiles=2, bands=3, warps=2, resident_blocks=2)
        return staged(bands=bands, warps=2 if groups * bands <= 16 else 1, resident_blocks=2)
    if groups == 1:
        return None
    if share == 2 and gemm.row_strips > LONG_ROW_STRIPS:
        return staged(bands=share, warps=4 if most else 8, resident_blocks=1)
    if share == 2 and not most:  # two turns are too few to stage
        light = groups == 2 or gemm.strip_bytes <= SMALL_STRIP_BYTES
        return SkinnyShape(groups, tiles=2, warps=16 if light else 8, resident_blocks=1)
    if 3 <= share <= 6:
        return staged(bands=share, warps=2 if most and share > 4 else 4, resident_blocks=1)
    if share > 32:  # an output layer
        return staged(bands=8 if most else 4, warps=1 if most else 2, resident_blocks=3)
    return None


def _direct_shape(card: Card, gemm: Gemm) -> SkinnyShape:
    """Give small matrices blocks so large that each multiprocessor fits only its own share.

    A kernel starts while the one before still runs, so its blocks go wherever there is room first. Were
    there room for more, some multiprocessors would get several shares and others none.
    """
    size, tokens = gemm.strip_bytes, gemm.tokens
    share = ceil_div(gemm.rows, TILE_ROWS * card.multiprocessors)
    groups = ceil_div(tokens, GROUP_TOKENS * ceil_div(tokens, MAX_GROUPS * GROUP_TOKENS))
    if tokens <= MAX_SPREAD_TOKENS and gemm.rows * gemm.columns <= SMALL_ELEMENTS:
        groups = 1  # each group gets blocks of its own, as there are multiprocessors to spare
    if groups == 1:
        most = 4 if size <= SMALL_STRIP_BYTES else 3 if size <= BYTE_STRIP_BYTES else 2
        resident = max(2, min(share, most))
        ahead = resident == 2 and size <= BYTE_STRIP_BYTES
        shape = SkinnyShape(groups, tiles=1, warps=8, resident_blocks=resident, ahead=ahead)
    elif share <= 2 and groups == 3:
        shape = SkinnyShape(groups, tiles=1, warps=8, resident_blocks=2, ahead=size <= NARROW_STRIP_BYTES)
    elif share <= 2 and (groups > 2 or size > NARROW_STRIP_BYTES):
        shape = SkinnyShape(groups, tiles=2, warps=8, resident_blocks=1, ahead=size <= NARROW_STRIP_BYTES)
    elif size > NARROW_STRIP_BYTES:
        shape = SkinnyShape(groups, tiles=1, warps=8, resident_blocks=2)
    elif groups > 2:
        shape = SkinnyShape(groups, tiles=2, warps=4, resident_blocks=2 if share <= 4 else 3)
    elif share <= 3:
        shape = SkinnyShape(groups, tiles=2, warps=16, resident_blocks=1)
    else:
        shape = SkinnyShape(groups, tiles=2, warps=4, resident_blocks=4)
    while shape.warps >= 2 * gemm.row_strips and shape.warps > MIN_WARPS:
        shape = replace(shape, warps=shape.warps // 2, resident_blocks=shape.resident_blocks * 2)
    return shape


def launch(gemm: Gemm, shape: SkinnyShape, x: Tensor) -> Launch:
    module = Module.of(
        "skinny_gemm.cu",
        **gemm.macros,
        RAGGED=gemm.columns % STRIP_COLUMNS > 0,
        TOKEN_GROUPS=shape.token_groups,
        TILES=shape.tiles,
        WARPS=shape.warps,
        BANDS=shape.bands,
        AHEAD=shape.ahead,
        STAGED=shape.staged,
        SHARED_BYTES=shape.shared_bytes,
        RESIDENT_BLOCKS=shape.resident_blocks,
    )
    grid = gemm.blocks(shape.block_rows), ceil_div(len(x), shape.token_groups * GROUP_TOKENS), 1
    threads, arguments = shape.bands * shape.warps * WARP, gemm.arguments(x, shape.block_rows)
    return Launch(module, "skinny_gemm", grid, threads, arguments, shape.shared_bytes)
