"""A lazily read tensor, whose shape and format are known at once and whose bytes are read on request."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sluice.quant.formats import Format
from sluice.quant.packing import Packing

FILL_BYTES = 16 << 20


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified_ns: int
    device: int = 0  # the system's number for its file system


class Factor(NamedTuple):
    """A float32 scale that starts every block of a matrix in memory, but that its file holds only once."""

    value: float
    stored_bytes: int  # bytes per block in the file, without the factor


class Packed(NamedTuple):
    """Rows whose blocks are made of several tensors."""

    packing: Packing
    starts: tuple[tuple[SourceFile, int] | None, ...]  # the file and offset of each of the packing's tables
    first_row: int


@dataclass(frozen=True)
class Location:
    """Where a run of rows starts in a file.

    If `paired_rows` is not 0, each run of that many rows is stored with row i beside row i + paired_rows / 2.
    If the rows are `packed`, `file` and `offset` are those of their whole matrix's codes.
    """

    file: SourceFile
    offset: int
    paired_rows: int = 0
    factor: Factor | None = None
    packed: Packed | None = None


@dataclass(frozen=True)
class Weight:
    """A lazily read tensor. `shape` is in PyTorch order: a matrix is `[outputs, inputs]`, a vector one row.

    `fill(first_row, out)` writes consecutive rows into `out`, a contiguous uint8 CPU tensor `[n, row_bytes]`.
    Reading by rows keeps loading within a small, fixed amount of memory.

    `locate(first_row)` returns where the rows from there to the end of their matrix lie in a file. It is None
    for a weight that is computed as it is read.
    """

    format: Format
    shape: tuple[int, ...]
    fill: Callable[[int, Tensor], None]
    locate: Callable[[int], Location] | None = None

    @staticmethod
    def from_blocks(format: Format, blocks: Tensor) -> "Weight":
        """Wrap encoded rows, uint8 `[rows, row_bytes]`, that are already in memory."""

        def fill(first_row: int, out: Tensor) -> None:
            out.copy_(blocks[first_row : first_row + len(out)])

        return Weight(format, (len(blocks), blocks.shape[1] // format.block_bytes * format.block_size), fill)

    @property
    def packing(self) -> Packing | None:
        """How its file packs it, if it has a location there. The matrices of a stack all have the same."""
        packed = self.locate(0).packed if self.locate else None
        return packed.packing if packed else None

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def pieces(self, staging: Tensor, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Yield `(first_row, rows)` through the flat uint8 buffer `staging`, which each piece overwrites.

        Every piece but the last has a multiple of `multiple` rows.
        """
        stride = len(staging) // self.row_bytes // multiple * multiple
        for first_row in range(0, self.rows, stride):
            count = min(stride, self.rows - first_row)
            piece = staging[: count * self.row_bytes].view(count, self.row_bytes)
            self.fill(first_row, piece)
            yield first_row, piece

    def fill_gradually(self, first_row: int, out: Tensor) -> None:
        """Call `fill` on a limited number of rows at a time, since a view may need a copy of them."""
        stride = max(1, FILL_BYTES // self.row_bytes)
        for row in range(0, len(out), stride):
            self.fill(first_row + row, out[row : row + stride])

    def padded(self, rows: int) -> "Weight":
        """Return this matrix with `rows` more rows of zero bytes, which decode to zero in every format."""

        def fill(first_row: int, out: Tensor) -> None:
            own = out.zero_()[: max(0, self.rows - first_row)]
            if len(own):
                self.fill(first_row, own)

        return Weight(self.format, (self.rows + rows, self.columns), fill)

    def read(self, first_row: int = 0, rows: int | None = None) -> Tensor:
        """Return some encoded rows, by default all of them, as uint8 `[rows, row_bytes]`."""
        blocks = torch.empty(
            self.rows - first_row if rows is None else rows, self.row_bytes, dtype=torch.uint8
        )
        self.fill(first_row, blocks)
        return blocks

    def decode(self) -> Tensor:
        """Return the whole tensor as float32."""
        return self.format.decode(self.read()).reshape(self.shape)
