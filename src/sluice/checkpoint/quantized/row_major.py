"""Reads the layouts that keep each output's codes together: FP8, FP4, and compressed-tensors' integers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy import ndarray

from sluice.checkpoint.quantized.blocks import BadValuesError, Rows
from sluice.checkpoint.quantized.layout import (
    EXPONENTS,
    FLOATS,
    Grid,
    Layout,
    Parts,
    are_extreme,
    column_groups,
    finite,
    floats,
    misfit,
    order_table,
    require,
)
from sluice.checkpoint.quantized.schemes import MXFP4_SCHEME, NVFP4_SCHEME, Kind, Scheme
from sluice.checkpoint.quantized.settings import Quantization
from sluice.checkpoint.quantized.words import WORD_BITS, spread
from sluice.checkpoint.safetensors.header import Stored
from sluice.quant.packing import Item, Packing, Table
from sluice.util.rounding import ceil_div

CODES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"
INDEX, SHAPE = "weight_g_idx", "weight_shape"
MULTIPLIER, DIVISOR = "weight_scale_2", "weight_global_scale"
ROLES = (CODES, SCALES, ZEROS, INDEX, SHAPE, MULTIPLIER, DIVISOR)


def row_major_layout(matrices: Sequence[Parts], stated: Quantization) -> Layout:
    parts = matrices[0]
    codes = require(parts, CODES, "F8_E4M3", "U8", "I8", "I32")
    if len(codes.shape) != 2:
        raise codes.damaged(f"has the shape {list(codes.shape)}, which is not a matrix's")
    if codes.dtype in ("I8", "I32"):
        return _integers(matrices, stated)
    if ZEROS in parts:
        raise parts[ZEROS].unsupported("floating-point weights have no zero points")
    return _fp4(parts, stated) if codes.dtype == "U8" else _fp8(parts, stated)


def _layout(
    scheme: Scheme, packing: Packing, read: Callable[[Parts, range], Rows], second: str = ZEROS
) -> Layout:
    """The store cannot repack narrow codes that take a byte each."""
    rows, columns, roles = packing.codes.lines, packing.columns, (CODES, SCALES, second, INDEX)
    dense = 8 * packing.codes.width == packing.bits * columns
    return Layout(
        scheme, rows, columns, lambda parts, _: partial(read, parts), packing if dense else None, roles
    )


def _code_table(parts: Parts) -> Table:
    codes = parts[CODES]
    item = Item.SIGNED if codes.dtype == "I8" else Item.BYTES
    return Table(item, 1, codes.shape[0], codes.nbytes // codes.shape[0])


def _codes(parts: Parts, rows: range) -> ndarray:
    return parts[CODES].lines(rows, parts[CODES].shape[1]).view(np.uint8)


def _fp8(parts: Parts, stated: Quantization) -> Layout:
    rows, columns = parts[CODES].shape
    grid = Grid.of(require(parts, SCALES, *FLOATS, *EXPONENTS), rows, columns, stated.extents)

    def read(parts: Parts, rows: range) -> Rows:
        return Rows(_codes(parts, rows), grid.scales(parts[SCALES], rows))

    packing = Packing(8, columns, _code_table(parts), grid.table(parts[SCALES]))
    return _layout(Scheme(Kind.FP8, 8, grid.tile_columns), packing, read)


def _fp4(parts: Parts, stated: Quantization) -> Layout:
    rows, columns = parts[CODES].shape[0], 2 * parts[CODES].shape[1]
    scales = require(parts, SCALES, "F8_E4M3", *EXPONENTS)
    second = next((role for role in (MULTIPLIER, DIVISOR) if role in parts), None)
    scheme = NVFP4_SCHEME if second or scales.dtype == "F8_E4M3" else MXFP4_SCHEME
    groups = ceil_div(columns, scheme.group)
    # ModelOpt's NVFP4 for FP8 inputs has a scale for every two groups.
    doubled = scheme is NVFP4_SCHEME and scales.shape == (rows, groups / 2)
    if scales.shape != (rows, groups) and not doubled:
        raise misfit(scales, rows, columns)
    if scheme is NVFP4_SCHEME:
        second = second or MULTIPLIER
        grid = Grid.of(require(parts, second, *FLOATS), rows, 1, ())

    def read(parts: Parts, rows: range) -> Rows:
        factors = None
        if second:
            factors = floats(parts[second].dtype, grid.read(parts[second], rows))
            with np.errstate(divide="ignore"):
                factors = finite(1 / factors if second == DIVISOR else factors)
        own = parts[SCALES].lines(rows, scales.shape[1])
        return Rows(_codes(parts, rows), own.repeat(2, 1) if doubled else own, factors=factors)

    table = Table(Item.BYTES, 1, rows, scales.shape[1], 1, scheme.group << doubled)
    factors = grid.table(parts[second]) if second else None
    packing = Packing(4, columns, _code_table(parts), table, factors, divides=second == DIVISOR)
    return _layout(scheme, packing, read, second or MULTIPLIER)


def _integers(matrices: Sequence[Parts], stated: Quantization) -> Layout:
    parts = matrices[0]
    packed, rows = parts[CODES].dtype == "I32", parts[CODES].shape[0]
    columns, bits = _packing(parts) if packed else (parts[CODES].shape[1], 4 if stated.nibbles else 8)
    grid = Grid.of(require(parts, SCALES, *FLOATS), rows, columns, stated.extents)
    zeros = _zero_points(parts, grid, rows, columns, bits)
    if INDEX in parts and require(parts, INDEX, "I32", "I64").shape != (columns,):
        raise misfit(parts[INDEX], rows, columns)

    def groups(parts: Parts) -> ndarray | None:
        return column_groups(parts.get(INDEX), grid.tile_columns, grid.groups)

    def read(parts: Parts, rows: range) -> Rows:
        codes = _codes(parts, rows) if packed else _from_bytes(_codes(parts, rows), bits)
        return Rows(codes, grid.scales(parts[SCALES], rows), zeros(parts, rows), groups=groups(parts))

    scheme = Scheme(
        Kind.INTEGER,
        bits,
        grid.tile_columns,
        symmetric=ZEROS not in parts or stated.symmetric,
        scattered=any(groups(each) is not None for each in (matrices if stated.reordered else [parts])),
        extreme=are_extreme([each[SCALES] for each in matrices]),
    )
    tables = grid.table(parts[SCALES]), _zero_table(parts, grid, bits), order_table(parts.get(INDEX), rows)
    return _layout(scheme, Packing(bits, columns, _code_table(parts), *tables), read)


def _from_bytes(signed: ndarray, bits: int) -> ndarray:
    """Make signed codes, stored one to a byte, unsigned and packed."""
    codes = signed + np.uint8(1 << bits - 1)
    if bits == 8:
        return codes
    if codes.max() >> bits:
        raise BadValuesError(f"has codes of more than the {bits} bits that its config states")
    codes[:, :-1:2] |= codes[:, 1::2] << 4
    return codes[:, ::2].copy()


def _packing(parts: Parts) -> tuple[int, int]:
    """Return the columns and their bits. A row's last word may be part empty, so the shape is stored too."""
    codes, shape = parts[CODES], require(parts, SHAPE, "I64", "I32")
    columns = int(shape.read(shape.count - 1, 1)[0])
    for bits in (4, 8, 2, 3, 5, 6, 7):
        if ceil_div(columns * bits, WORD_BITS) == codes.shape[1]:
            return columns, bits
    raise codes.unsupported(f"its {codes.shape[1]} words a row are not {columns} codes of 2 to 8 bits")


def _zero_points(
    parts: Parts, grid: Grid, rows: int, columns: int, bits: int
) -> Callable[[Parts, range], ndarray | None]:
    """Return a reader of zero points, which are packed down the rows or are bytes in the scales' shape."""
    if ZEROS not in parts:
        return lambda parts, rows: None
    stored = require(parts, ZEROS, "I32", "I8")
    if stored.dtype == "I8" and stored.count == parts[SCALES].count:
        return lambda parts, rows: grid.read(parts[ZEROS], rows).view(np.uint8) + (1 << bits - 1)
    if stored.dtype == "I32" and stored.shape == (ceil_div(rows * bits, WORD_BITS), grid.groups):
        return lambda parts, rows: _packed_down(parts[ZEROS], rows, bits)
    raise misfit(stored, rows, columns)


def _zero_table(parts: Parts, grid: Grid, bits: int) -> Table | None:
    if (stored := parts.get(ZEROS)) is None:
        return None
    if stored.dtype == "I8":
        return grid.table(stored, Item.SIGNED)
    return grid.table(stored, Item.WORDS)._replace(tile_rows=WORD_BITS // bits)


def _packed_down(stored: Stored, rows: range, bits: int) -> ndarray:
    first = rows.start // WORD_BITS * WORD_BITS  # a row whose code begins a word
    words = stored.lines(
        range(first * bits // WORD_BITS, ceil_div(rows.stop * bits, WORD_BITS)), stored.shape[1]
    )
    return spread(words.T.copy().view(np.uint8), bits, rows.stop - first)[:, rows.start - first :].T
