"""What all layouts share: the tensors that make up a matrix, and the grids in which scales cover it."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from sluice.checkpoint.quantized.blocks import E4M3_VALUES, E8M0_VALUES, HALF_MAX, BadValuesError, Rows
from sluice.checkpoint.quantized.schemes import Scheme
from sluice.checkpoint.safetensors.header import Stored
from sluice.quant.packing import Item, Packing, Table
from sluice.util.rounding import ceil_div

Parts = Mapping[str, Stored]  # one matrix's tensors, by their roles
Reader = Callable[[range], Rows]

FLOATS = ("F32", "F16", "BF16")
EXPONENTS = ("U8", "F8_E8M0")
SAMPLE_SCALES = 1 << 10
LEAST_SCALE = 2.0**-17  # Below this, float16 has fewer significant bits than bfloat16.


@dataclass(frozen=True)
class Layout:
    """The layout of matrices whose tensors agree in types and shapes, as a layer's experts do.

    `reader(parts, rows)` gives a function that reads any run of those rows, on any thread. If the layout is
    `transposed`, making one is costly, and all runs must start at multiples of `transposed.ROW_MULTIPLE`.

    `packing` describes the same for the offload store, if it can. `roles` has the role of each of its tables.
    """

    scheme: Scheme
    rows: int
    columns: int
    reader: Callable[[Parts, range], Reader]
    packing: Packing | None
    roles: tuple[str, ...]
    transposed: bool = False


def require(parts: Parts, role: str, *dtypes: str) -> Stored:
    if role not in parts:
        raise next(iter(parts.values())).damaged(f"has no {role} beside it")
    if parts[role].dtype not in dtypes:
        raise parts[role].unsupported(f"in that layout Sluice reads {' or '.join(dtypes)}")
    return parts[role]


def misfit(stored: Stored, rows: int, columns: int) -> Exception:
    return stored.damaged(f"has the shape {list(stored.shape)}, which fits no matrix of {[rows, columns]}")


def floats(dtype: str, raw: ndarray) -> ndarray:
    if dtype == "BF16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if raw.itemsize == 1:
        return (E8M0_VALUES if dtype in EXPONENTS else E4M3_VALUES)[raw]
    return raw.astype(np.float32, copy=False)


def float_item(stored: Stored) -> Item:
    return Item.E8M0 if stored.dtype in EXPONENTS else Item[stored.dtype]


def order_table(index: Stored | None, rows: int) -> Table | None:
    return Table(Item.WORDS, 4, 1, index.nbytes // 4, rows) if index else None


def finite(scales: ndarray) -> ndarray:
    if not np.isfinite(scales).all():
        raise BadValuesError("has a scale that is not a finite number")
    return scales


def extent(size: int, count: int, stated: Collection[int]) -> int | None:
    """Return how many of `size` rows or columns each of `count` scales covers. The last may cover fewer."""
    least = ceil_div(size, count)
    usual = 1 << (least - 1).bit_length()
    candidates = (size, *stated, usual, size // count)
    return next((each for each in candidates if each and ceil_div(size, each) == count), None)


@dataclass(frozen=True)
class Grid:
    """A value for each tile of a matrix, which may be all of it, a row, a group or a block."""

    tile_rows: int
    tile_columns: int  # 0 for a whole row
    groups: int

    @staticmethod
    def of(stored: Stored, rows: int, columns: int, stated: Collection[int]) -> "Grid":
        match stored.shape:
            case () | (_,):
                down, across = math.prod(stored.shape), 1
            case (down, across) | (down, 1, across, 1):
                pass
            case _:
                raise misfit(stored, rows, columns)
        tile_rows, tile_columns = extent(rows, down, stated), extent(columns, across, stated)
        if tile_rows is None or tile_columns is None:
            raise misfit(stored, rows, columns)
        return Grid(tile_rows, tile_columns if across > 1 else 0, across)

    def read(self, stored: Stored, rows: range) -> ndarray:
        """Return the values `[len(rows), groups]`, in the stored type."""
        tiles = range(rows.start // self.tile_rows, (rows.stop - 1) // self.tile_rows + 1)
        values = stored.lines(tiles, self.groups)
        if self.tile_rows == 1:
            return values
        return values[np.arange(rows.start, rows.stop) // self.tile_rows - tiles.start]

    def table(self, stored: Stored, item: Item | None = None) -> Table:
        shape = stored.count // self.groups, self.groups, self.tile_rows, self.tile_columns
        return Table(float_item(stored) if item is None else item, stored.raw_type.itemsize, *shape)

    def scales(self, stored: Stored, rows: range) -> ndarray:
        return finite(floats(stored.dtype, self.read(stored, rows)))


def column_groups(index: Stored | None, group: int, groups: int) -> ndarray | None:
    """Return each column's group, or None if they are in order. An index that was never set holds -1."""
    if index is None:
        return None
    numbers = index.read(0, index.count)
    if (numbers == -1).all() or (numbers == np.arange(len(numbers)) // (group or len(numbers))).all():
        return None
    if numbers.min() < 0 or numbers.max() >= groups:
        raise index.damaged(f"names groups outside the {groups} that have scales")
    return numbers


def are_extreme(scales: Sequence[Stored]) -> bool:
    """Tell whether float16 cannot hold the scales. It reads on while they are tiny, as dead rows' may be."""

    def peaks() -> Iterator[float]:
        for stored in scales:
            for at in range(0, stored.count, SAMPLE_SCALES):
                sample = stored.read(at, min(SAMPLE_SCALES, stored.count - at))
                yield float(np.abs(floats(stored.dtype, sample)).max())

    if scales[0].dtype == "F16":
        return False
    peak = next((peak for peak in peaks() if not 0 < peak < LEAST_SCALE), None)
    return peak is None or peak > HALF_MAX
