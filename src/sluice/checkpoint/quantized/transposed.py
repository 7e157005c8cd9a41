"""Reads GPTQ and AWQ. Their tensors have a line for each input, so a run of outputs lies all over them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy import ndarray
from torch import Tensor

from sluice.checkpoint.quantized.blocks import Rows
from sluice.checkpoint.quantized.layout import (
    FLOATS,
    Layout,
    Parts,
    Reader,
    are_extreme,
    column_groups,
    extent,
    finite,
    float_item,
    floats,
    misfit,
    order_table,
    require,
)
from sluice.checkpoint.quantized.schemes import Kind, Scheme
from sluice.checkpoint.quantized.settings import GPTQ_BITS, Quantization
from sluice.checkpoint.quantized.words import AWQ_OUTPUTS, WORD_BITS, awq_rows, spread
from sluice.checkpoint.safetensors.header import Stored
from sluice.quant.packing import Item, Packing, Table
from sluice.quant.weight import Weight
from sluice.util.rounding import ceil_div

ROLES = CODES, SCALES, ZEROS, INDEX = "qweight", "scales", "qzeros", "g_idx"
ROW_MULTIPLE = 32  # This many codes of any width fill whole words.
CHUNK_BYTES = 32 << 20
READ_BYTES = 1 << 20
LONGEST_SKIP_BYTES = 16 << 10  # Reading through a longer gap costs more than another call does.


def transposed_layout(matrices: Sequence[Parts], stated: Quantization) -> Layout:
    parts = matrices[0]
    codes, zeros = require(parts, CODES, "I32"), require(parts, ZEROS, "I32")
    scales = require(parts, SCALES, *FLOATS)
    awq, bits, rows, columns = _geometry(codes, scales, zeros)
    count = scales.shape[0]
    if (group := extent(columns, count, stated.extents)) is None:
        raise misfit(scales, rows, columns)
    if INDEX in parts and require(parts, INDEX, "I32", "I64").shape != (columns,):
        raise misfit(parts[INDEX], rows, columns)

    def groups(parts: Parts) -> ndarray | None:
        return column_groups(parts.get(INDEX), group, count)

    def zero_points(words: ndarray, outputs: int) -> ndarray:
        return _awq_zeros(words) if awq else _gptq_zeros(words, bits, outputs, stated.lowered_zeros)

    def reader(parts: Parts, chunk: range) -> Reader:
        words = _columns(parts[CODES], _words(chunk, bits) if awq else chunk).view(np.uint32)
        chunk_scales, chunk_zeros = (
            _columns(parts[SCALES], chunk),
            _columns(parts[ZEROS], _words(chunk, bits)),
        )
        order = groups(parts)

        def read(rows: range) -> Rows:
            within = range(rows.start - chunk.start, rows.stop - chunk.start)
            packed = _words(within, bits)
            return Rows(
                awq_rows(_cut(words, packed)) if awq else _cut(words, within).T.copy().view(np.uint8),
                finite(floats(scales.dtype, _cut(chunk_scales, within).T)),
                zero_points(_cut(chunk_zeros, packed), len(rows)).T,
                groups=order,
            )

        return read

    sample = zero_points(zeros.lines(range(1), zeros.shape[1]), rows)
    scheme = Scheme(
        Kind.INTEGER,
        bits,
        group if count > 1 else 0,
        symmetric=stated.symmetric and bool((sample == 1 << bits - 1).all()),
        scattered=any(groups(each) is not None for each in (matrices if stated.reordered else [parts])),
        extreme=are_extreme([each[SCALES] for each in matrices]),
    )

    def table(stored: Stored, item: Item, tile_rows: int = 1) -> Table:
        lines, width = stored.shape
        return Table(item, stored.raw_type.itemsize, lines, width, tile_rows, scheme.group, transposed=True)

    item = Item.AWQ_WORDS if awq else Item.WORDS
    zero_table = table(
        zeros, Item.LOWERED_WORDS if stated.lowered_zeros and not awq else item, WORD_BITS // bits
    )
    tables = table(codes, item), table(scales, float_item(scales)), zero_table
    packing = Packing(bits, columns, *tables, order_table(parts.get(INDEX), rows))
    return Layout(scheme, rows, columns, reader, packing, ROLES, transposed=True)


def _geometry(codes: Stored, scales: Stored, zeros: Stored) -> tuple[bool, int, int, int]:
    """Return whether it is AWQ, which packs along the outputs, then the bits, rows and columns."""
    match codes.shape, scales.shape, zeros.shape:
        case (lines, width), (count, rows), (zero_lines, words) if zero_lines == count:
            if width == words and width * 8 == rows and lines % 8 == 0:
                return True, 4, rows, lines
            for bits in GPTQ_BITS:
                if width == rows and words == len(_words(range(rows), bits)):
                    return False, bits, rows, lines * WORD_BITS // bits
    shapes = ", ".join(str(list(each.shape)) for each in (codes, scales, zeros))
    raise codes.unsupported(
        f"with its scales and zeros it has the shapes {shapes}, unlike GPTQ or AWQ's GEMM"
    )


def _words(outputs: range, bits: int) -> range:
    return range(outputs.start * bits // WORD_BITS, ceil_div(outputs.stop * bits, WORD_BITS))


def _cut(lines: ndarray, columns: range) -> ndarray:
    return lines[:, columns.start : columns.stop].copy()


def _columns(stored: Stored, columns: range) -> ndarray:
    height, width = stored.shape
    if len(columns) == width:
        return stored.lines(range(height), width)
    out = np.empty((height, len(columns)), stored.raw_type)
    if (width - len(columns)) * out.itemsize > LONGEST_SKIP_BYTES:
        for line in range(height):
            stored.read_into(line * width + columns.start, out[line])
        return out
    stride = max(1, READ_BYTES // (width * out.itemsize))
    for line in range(0, height, stride):
        whole = stored.lines(range(line, min(line + stride, height)), width)
        out[line : line + stride] = whole[:, columns.start : columns.stop]
    return out


def _awq_zeros(words: ndarray) -> ndarray:
    nibbles = spread(words.view(np.uint8), 4, 8 * words.shape[1])
    return nibbles.reshape(-1, 8)[:, np.argsort(AWQ_OUTPUTS)].reshape(nibbles.shape)


def _gptq_zeros(words: ndarray, bits: int, outputs: int, lowered: bool) -> ndarray:
    """Version 1 stores each zero point less 1. Where codes fill words, GPTQModel subtracts from whole
    words, so that a zero point of 0 borrows from the next."""
    mask = (1 << bits) - 1
    if lowered and WORD_BITS % bits == 0:
        words, lowered = words.view(np.uint32) + 0xFFFFFFFF // mask, False
    return spread(words.view(np.uint8), bits, outputs) + np.uint8(lowered) & mask


class RowChunks:
    """Serves any run of rows from a chunk that is repacked at once, so that small reads share one pass.

    A checkpoint keeps one chunk at most, and only until its last row has been read.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: tuple[Callable[[int, Tensor], None], int, Tensor] | None = None

    def through(self, weight: Weight) -> Weight:
        stride = max(1, CHUNK_BYTES // weight.row_bytes // ROW_MULTIPLE) * ROW_MULTIPLE

        def fill(first_row: int, out: Tensor) -> None:
            for start in range(first_row // stride * stride, first_row + len(out), stride):
                piece = out[max(0, start - first_row) : start + stride - first_row]
                self._fill(
                    weight, range(start, min(start + stride, weight.rows)), max(first_row, start), piece
                )

        return replace(weight, fill=fill)

    def _fill(self, weight: Weight, chunk: range, first_row: int, out: Tensor) -> None:
        if len(out) == len(chunk):
            weight.fill(first_row, out)
            return
        with self._lock:
            if self._kept is None or self._kept[:2] != (weight.fill, chunk.start):
                self._kept = None
                self._kept = weight.fill, chunk.start, weight.read(chunk.start, len(chunk))
            out.copy_(self._kept[2][first_row - chunk.start :][: len(out)])
            if first_row + len(out) == chunk.stop:
                self._kept = None
