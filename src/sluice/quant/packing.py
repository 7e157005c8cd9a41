"""Describes a matrix whose file keeps its codes and scales in separate tensors.

csrc/offload/repack.cpp makes blocks of such tensors as they arrive from disk.
"""

from enum import IntEnum
from typing import NamedTuple

from sluice.util.rounding import ceil_div


class Item(IntEnum):
    """What a tensor holds. It mirrors `Item` in csrc/offload/repack.h."""

    BYTES = 0  # codes, lowest bits first, or FP4's scales. Integers are unsigned.
    SIGNED = 1  # a byte that is a code or a zero point less the middle code
    WORDS = 2  # 32 bits of integers. Codes run along a row, and zero points down the rows.
    LOWERED_WORDS = 3  # the same, each less 1
    AWQ_WORDS = 4  # the nibbles of eight rows, in AWQ's order
    F32 = 5
    F16 = 6
    BF16 = 7
    E8M0 = 8


class Table(NamedTuple):
    """A tensor with an item for each tile of the matrix. It is stored as `lines` of `width` items.

    A line belongs to some rows of the matrix or, if it is `transposed`, to some columns.
    """

    item: Item
    item_bytes: int
    lines: int
    width: int
    tile_rows: int = 1
    tile_columns: int = 0  # 0 for a whole row. It means nothing for codes.
    transposed: bool = False

    def part(self, first_row: int, rows: int) -> tuple[int, int, int]:
        """Return the offset and size of the bytes that these rows need, and the first row's number there."""
        line_bytes = self.width * self.item_bytes
        if self.transposed:
            return 0, self.lines * line_bytes, first_row
        line, within = divmod(first_row, self.tile_rows)
        return line * line_bytes, ceil_div(within + rows, self.tile_rows) * line_bytes, within

    def most_bytes(self, rows: int) -> int:
        """Return the most bytes that any run of so many rows needs."""
        return min(self.part(self.tile_rows - 1, rows)[1], self.lines * self.width * self.item_bytes)


class Packing(NamedTuple):
    bits: int
    columns: int
    codes: Table
    scales: Table
    second: Table | None = None  # integers' zero points, or NVFP4's second scales
    order: Table | None = None  # each column's group, which is read only to check that they are in order
    divides: bool = False  # whether the second scales are divisors

    @property
    def tables(self) -> tuple[Table | None, ...]:
        return self.codes, self.scales, self.second, self.order
