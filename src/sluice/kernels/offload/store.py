"""Builds the offload store: fills its RAM as the layout says, and tells it where the rest lies on disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TypeVar

import torch

import sluice.kernels.cpu._native as native
from sluice.errors import ModelError
from sluice.kernels.offload.layout import Cache, OffloadLayout, WeightChunk, expert_sizes
from sluice.kernels.offload.usage import ByTier, Traffic
from sluice.kernels.operands import OffloadedExperts, OffloadedMatrix, Stack
from sluice.quant.weight import Factor, Packed, SourceFile, Weight

IN_MEMORY = -1  # the file number of a weight that is in RAM
NO_FACTOR = Factor(1.0, 0)

T = TypeVar("T")
# A file number, a byte offset, the two fields of a `Factor`, the paired rows, and any packing.
Source = tuple[int, int, float, int, int, tuple[object, ...] | None]


def _in_memory(offset: int) -> Source:
    return IN_MEMORY, offset, *NO_FACTOR, 0, None


def _with_gate(parts: list[T], absent: T) -> list[T]:
    """The native store has three parts for every expert. One without a gate gets an empty first part."""
    return parts if len(parts) == 3 else [absent, *parts]


class OffloadStore:
    def __init__(self, layout: OffloadLayout, on_load: Callable[[int], None], move_cost: float) -> None:
        """`move_cost` is the time to copy an expert over PCIe, divided by the CPU's time to run it."""
        self.layout, self.move_cost, self._on_load = layout, move_cost, on_load
        self.native = native.Store(layout.ram_bytes, layout.ring)
        self.memory = torch.from_numpy(self.native.memory(layout.ram_bytes))
        self._files: dict[SourceFile, int] = {}
        self._drives: dict[int, int] = {}
        for chunk, offset in zip(layout.overflow.chunks, layout.chunk_offsets, strict=True):
            self._add_chunk(chunk, offset)
        for cache in layout.caches.values():
            parts = list(zip(cache.sizes, cache.ram_offsets, cache.vram_offsets, strict=True))
            self.native.add_cache(_with_gate(parts, (0, 0, 0)), cache.experts, cache.ram, cache.vram)
        for number, layer in enumerate(layout.overflow.layers):
            self._add_layer(layer, layout.stack_offsets[number] if layout.stack_offsets else None)
        self.matmuls = self._describe_matmuls()

    def experts(self, layer: int) -> OffloadedExperts:
        stacks = [Stack.of(weight, torch.empty(0)) for weight in self.layout.overflow.layers[layer]]
        gate, up, down = _with_gate(stacks, stacks[0])
        return OffloadedExperts(gate, up, down, layer)

    def cache(self, layer: int) -> Cache:
        return self.layout.caches[expert_sizes(self.layout.overflow.layers[layer])]

    @contextmanager
    def launching(self, rows: int, long_spans: Sequence[tuple[int, int]]) -> Iterator[Callable[[int], None]]:
        """Launch a step of `rows` rows inside this. Each long span is given as its first row and its length.

        Any thread may call the yielded function with a long span's index, even after the launch. Nothing
        more is then read for that span, and its results are wrong.
        """
        try:
            yield self.native.begin_step(rows, long_spans).drop
        finally:
            self.native.begin_step(0, [])

    def traffic(self) -> Traffic:
        choices, *counts = self.native.traffic()
        return Traffic(ByTier(*choices), *counts)

    def reader(self) -> str | None:
        return self.native.method() or None

    def failure(self) -> str | None:
        return os.fsdecode(self.native.failure()) or None

    def _describe_matmuls(self) -> list[tuple[OffloadedMatrix, ...]]:
        overflow, first, matrices = self.layout.overflow, 0, []
        for _, group in groupby(overflow.chunks, lambda chunk: id(chunk.weight)):
            rows, weight = tuple(chunk.rows for chunk in group), overflow.chunks[first].weight
            matrices.append(
                OffloadedMatrix(weight.format, weight.rows, weight.columns, torch.empty(0), first, rows)
            )
            first += len(rows)
        remaining = iter(matrices)
        return [tuple(next(remaining) for _ in matmul) for matmul in overflow.matmuls]

    def _add_chunk(self, chunk: WeightChunk, offset: int | None) -> None:
        if offset is None:
            source = self._source(chunk.weight, chunk.first_row, chunk.rows)
        else:
            self._fill(chunk, offset)
            source = _in_memory(offset)
        self.native.add_chunk(source, chunk.size, chunk.rows)

    def _add_layer(self, stacks: Sequence[Weight], offsets: list[int] | None) -> None:
        count, sizes = stacks[0].shape[0], expert_sizes(stacks)
        sources = []
        for index, (stack, size) in enumerate(zip(stacks, sizes, strict=True)):
            if offsets is None:
                rows = stack.shape[1]
                sources.append([self._source(stack, first, rows) for first in range(0, stack.rows, rows)])
            else:
                self._fill(WeightChunk(stack, 0, stack.rows), offsets[index])
                sources.append([_in_memory(offsets[index] + expert * size) for expert in range(count)])
        cache, used = list(self.layout.caches).index(sizes), self.layout.overflow.used
        self.native.add_layer(
            cache, used, list(zip(*_with_gate(sources, [_in_memory(0)] * count), strict=True))
        )

    def _fill(self, chunk: WeightChunk, offset: int) -> None:
        rows = self.memory[offset : offset + chunk.size].view(chunk.rows, -1)
        chunk.weight.fill_gradually(chunk.first_row, rows)
        self._on_load(chunk.size)

    def _source(self, weight: Weight, first_row: int, rows: int) -> Source:
        assert weight.locate is not None
        at = weight.locate(first_row)
        packing = at.packed and (weight.format.name, *self._packing(at.packed, rows))
        return self._number(at.file), at.offset, *(at.factor or NO_FACTOR), at.paired_rows, packing

    def _packing(self, packed: Packed, rows: int) -> tuple[object, ...]:
        packing, tables = packed.packing, list[tuple[object, ...] | None]()
        for table, start in zip(packing.tables, packed.starts, strict=True):
            if table and start:
                offset, size, first_row = table.part(packed.first_row, rows)
                shape = table.width, table.tile_rows, table.tile_columns, table.transposed
                tables.append(
                    (self._number(start[0]), start[1] + offset, size, first_row, table.item, *shape)
                )
            else:
                tables.append(None)
        return packing.bits, packing.columns, packing.divides, tables

    def _number(self, file: SourceFile) -> int:
        if file not in self._files:
            path, drive = os.fsencode(file.path), self._drives.setdefault(file.device, len(self._drives))
            try:
                self._files[file] = self.native.open(path, file.size, file.modified_ns, drive)
            except RuntimeError as error:
                raise ModelError(str(error)) from None
        return self._files[file]
