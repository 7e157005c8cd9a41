"""Launches of `source/attention.cu`, and the scratch memory through which its blocks meet."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sluice.errors import ModelError
from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Launch, Module, ceil_div
from sluice.kernels.cuda.strips import WARP
from sluice.kernels.operands import AttentionSpec, Limits, Norm
from sluice.kernels.step import StepBuffers

MMA_SIZE = 16
CHUNK = 8
PARTIAL_EXTRA = 4
MAX_FUSED_ROWS = 64
SPLIT_ROWS = 512  # rows times splits that the scratch memory holds
MAX_SPLITS = 64
MIN_SPLIT_KEYS = 128
DEEP_STAGES = 4  # for a block that has a multiprocessor to itself
WIDE_HEAD = 128  # above it, tiles shrink to fit registers and shared memory


@dataclass(frozen=True)
class Shape:
    """The macros that the kernel's header describes."""

    head_size: int
    row_warps: int
    key_warps: int
    warp_tiles: int
    key_tile: int
    stages: int

    @property
    def query_rows(self) -> int:
        return self.row_warps * self.warp_tiles * MMA_SIZE

    @property
    def shared_bytes(self) -> int:
        inputs = (self.query_rows + self.stages * 2 * self.key_tile) * (self.head_size + CHUNK) * 2
        return max(inputs, self.key_warps * self.query_rows * (self.head_size + PARTIAL_EXTRA) * 4)


def choose_shape(card: Card, head_size: int, few_rows: bool, few_blocks: bool) -> Shape:
    key_tile = 32 if head_size > WIDE_HEAD else 64
    stages = 2 if card.capability >= 80 else 1  # without asynchronous copies a second gains nothing
    if few_rows:
        shape = Shape(head_size, 1, key_tile // MMA_SIZE, 1, key_tile, stages)
        deep = replace(shape, stages=DEEP_STAGES)
        return deep if few_blocks and stages > 1 and deep.shared_bytes <= card.shared_bytes else shape
    shape = Shape(head_size, 4, 1, 1 if head_size > WIDE_HEAD else 2, key_tile, stages)
    for smaller in ({"warp_tiles": 1}, {"row_warps": 2}):
        if shape.shared_bytes > card.shared_bytes:
            shape = replace(shape, **smaller)
    return shape


class Attention:
    @staticmethod
    def scratch_bytes(limits: Limits) -> int:
        return SPLIT_ROWS * limits.heads * (limits.head_size + PARTIAL_EXTRA + 1) * 4

    def __init__(self, card: Card, limits: Limits, device: torch.device) -> None:
        self._card, self._context = card, limits.context
        self._partials = torch.empty(
            SPLIT_ROWS, limits.heads, limits.head_size + PARTIAL_EXTRA, dtype=torch.float32, device=device
        )
        self._finished = torch.zeros(SPLIT_ROWS, limits.heads, dtype=torch.int32, device=device)

    def launches(
        self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, step: StepBuffers, out: Tensor
    ) -> list[Launch]:
        rows, pairs, group = len(qkv), spec.rotary.shape[-1], spec.heads // spec.kv_heads
        if pairs % CHUNK:
            raise ModelError(
                f"the model rotates {2 * pairs} dimensions of a head, and the GPU kernels need a multiple of "
                f"{2 * CHUNK}; use --device cpu"
            )
        fused = rows <= MAX_FUSED_ROWS
        block_heads = max(count for count in range(1, MMA_SIZE + 1) if group % count == 0)
        head_blocks = spec.heads // block_heads
        few_blocks = head_blocks * len(step.outputs) <= self._card.multiprocessors
        shape = choose_shape(self._card, spec.head_size, fused, few_blocks)
        module = Module.of(
            "attention.cu",
            HEAD_SIZE=spec.head_size,
            BLOCK_HEADS=block_heads,
            ROW_WARPS=shape.row_warps,
            KEY_WARPS=shape.key_warps,
            WARP_TILES=shape.warp_tiles,
            KEY_TILE=shape.key_tile,
            STAGES=shape.stages,
            SHARED_BYTES=shape.shared_bytes,
            FUSED=fused,
        )
        full_tiles = ceil_div(rows, shape.query_rows // block_heads)
        most_tiles = min(rows, full_tiles + len(step.spans) - 1)
        splits = self._splits(shape, rows, head_blocks * max(full_tiles, len(step.outputs)))

        (query_norm, query_epsilon), (key_norm, key_epsilon) = _parts(spec.query_norm), _parts(spec.key_norm)
        heads = (qkv, cache, step.rows, spec.rotary, query_norm, key_norm, spec.heads, spec.kv_heads, pairs)
        heads_argument = (*heads, query_epsilon, key_epsilon)
        tables = step.spans, step.pages, out, self._partials, self._finished
        numbers = len(step.spans), spec.window, MIN_SPLIT_KEYS // shape.key_tile, float(spec.scale)
        threads, grid = shape.row_warps * shape.key_warps * WARP, (head_blocks, most_tiles, splits)
        attend = Launch(
            module, "attend", grid, threads, (heads_argument, *tables, *numbers), shape.shared_bytes
        )
        if fused:
            return [attend]
        return [Launch(module, "prepare_heads", (rows, 1, 1), threads, heads_argument), attend]

    def _splits(self, shape: Shape, rows: int, likely_blocks: int) -> int:
        resident = 1 if shape.stages == DEEP_STAGES else 2
        to_fill_card = resident * self._card.multiprocessors // likely_blocks
        return max(
            1, min(to_fill_card, SPLIT_ROWS // rows, MAX_SPLITS, ceil_div(self._context, MIN_SPLIT_KEYS))
        )


def _parts(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.epsilon))
