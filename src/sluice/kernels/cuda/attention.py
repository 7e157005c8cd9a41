"""Launches of `source/attention.cu`, and the scratch memory through which its blocks meet."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sluice.errors import ModelError
from sluice.kernels.cache import Cache
from sluice.kernels.cuda import overflow
from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Argument, Launch, Module, ceil_div
from sluice.kernels.cuda.strips import WARP
from sluice.kernels.operands import AttentionSpec, LatentSpec, Limits, Norm
from sluice.kernels.step import StepBuffers

MMA_SIZE = 16
CHUNK = 8
PARTIAL_EXTRA = 4
MAX_FUSED_ROWS = 64
SPLIT_ROWS = 512  # rows times splits that the scratch memory holds
MAX_PARTIAL_FLOATS = 8 << 20
MAX_SPLITS = 64
MIN_SPLIT_KEYS = 128
CROWDED_TOKENS, CROWDED_WARPS = 8, 16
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
    rank: int = 0  # with it, attention is latent
    value_warps: int = 1

    @property
    def value_size(self) -> int:
        return self.rank or self.head_size

    @property
    def threads(self) -> int:
        return self.row_warps * self.key_warps * self.value_warps * WARP

    @property
    def query_rows(self) -> int:
        return self.row_warps * self.warp_tiles * MMA_SIZE

    @property
    def shared_bytes(self) -> int:
        kinds = 1 if self.rank else 2
        inputs = (self.query_rows + self.stages * kinds * self.key_tile) * (self.head_size + CHUNK) * 2
        return max(inputs, self.key_warps * self.query_rows * (self.value_size + PARTIAL_EXTRA) * 4)


def choose_shape(card: Card, head_size: int, few_rows: bool, few_blocks: bool, crowded: bool) -> Shape:
    """A `crowded` block has several new keys to norm and rotate, so it gets all the warps it can use."""
    key_tile = 32 if head_size > WIDE_HEAD else 64
    stages = 2 if card.capability >= 80 else 1  # without asynchronous copies a second gains nothing
    if few_rows:
        key_warps = key_tile // MMA_SIZE
        most = CROWDED_WARPS // key_warps if crowded else 4 if head_size > WIDE_HEAD else 1
        value_warps = math.gcd(head_size // MMA_SIZE, most)
        shape = Shape(head_size, 1, key_warps, 1, key_tile, stages, value_warps=value_warps)
        deep = replace(shape, stages=DEEP_STAGES)
        return deep if few_blocks and stages > 1 and deep.shared_bytes <= card.shared_bytes else shape
    shape = Shape(head_size, 4, 1, 1 if head_size > WIDE_HEAD else 2, key_tile, stages)
    for smaller in ({"warp_tiles": 1}, {"row_warps": 2}):
        if shape.shared_bytes > card.shared_bytes:
            shape = replace(shape, **smaller)
    return shape


def choose_latent_shape(card: Card, head_size: int, rank: int, few_rows: bool) -> Shape:
    value_warps = math.gcd(rank // MMA_SIZE, 4 if few_rows else 2)
    row_warps, key_warps = (1, 2) if few_rows else (4, 1)
    shape = Shape(
        head_size, row_warps, key_warps, 1, 32, 2 if card.capability >= 80 else 1, rank, value_warps
    )
    for smaller in ({"row_warps": min(2, row_warps)}, {"stages": 1}, {"row_warps": 1, "key_warps": 1}):
        if shape.shared_bytes > card.shared_bytes:
            shape = replace(shape, **smaller)
    return shape


def _partials_shape(limits: Limits) -> tuple[int, int, int]:
    size = max(limits.head_size, limits.latent.rank if limits.latent else 0) + PARTIAL_EXTRA
    return min(SPLIT_ROWS, ceil_div(MAX_PARTIAL_FLOATS, limits.heads * size)), limits.heads, size


class Attention:
    @staticmethod
    def scratch_bytes(limits: Limits) -> int:
        rows, heads, size = _partials_shape(limits)
        return rows * heads * (size + 1) * 4

    def __init__(self, card: Card, limits: Limits, device: torch.device) -> None:
        self._card, self._context = card, limits.context
        self._partials = torch.empty(_partials_shape(limits), dtype=torch.float32, device=device)
        self._finished = torch.zeros(self._partials.shape[:2], dtype=torch.int32, device=device)

    def launches(
        self, qkv: Tensor, spec: AttentionSpec, cache: Cache, step: StepBuffers, out: Tensor
    ) -> list[Launch]:
        rows, shape = len(qkv), self._shape(spec, step)
        fused = rows <= MAX_FUSED_ROWS
        heads = _heads_argument(qkv, spec, cache, step, spec.heads * (1 + spec.gated) + 2 * spec.kv_heads)
        attend = self._attend(shape, heads, spec, cache, step, out, fused)
        if fused:
            return attend
        return [Launch(attend[-1].module, "prepare_heads", (rows, 1, 1), shape.threads, heads), *attend]

    def store_keys(
        self, x: Tensor, column: int, spec: AttentionSpec, cache: Cache, step: StepBuffers
    ) -> Launch:
        rows, shape = len(x), self._shape(spec, step)
        heads = _heads_argument(
            x[:, column:], replace(spec, heads=0), cache, step, x.shape[1] // spec.head_size
        )
        module = _module(shape, spec, cache, rows <= MAX_FUSED_ROWS)
        return Launch(module, "prepare_heads", (rows, 1, 1), shape.threads, heads)

    def over_latents(
        self, queries: Tensor, latent: LatentSpec, cache: Cache, step: StepBuffers, out: Tensor
    ) -> list[Launch]:
        """From queries in the cache's own terms to each head's weighted sum of latent vectors."""
        sizes = latent.shape
        spec = AttentionSpec(sizes.heads, 1, sizes.cached_size, latent.scale, latent.rotary)
        shape = choose_latent_shape(self._card, spec.head_size, sizes.rank, len(step.rows) <= MAX_FUSED_ROWS)
        return self._attend(
            shape, _heads_argument(queries, spec, cache, step, spec.heads), spec, cache, step, out, False
        )

    def _shape(self, spec: AttentionSpec, step: StepBuffers) -> Shape:
        if (pairs := spec.rotary.shape[-1]) % CHUNK:
            raise ModelError(
                f"the model rotates {2 * pairs} dimensions of a head, and the GPU kernels need a multiple of "
                f"{2 * CHUNK}; use --device cpu"
            )
        rows, spans, block_heads = len(step.rows), _likely_spans(step), _block_heads(spec)
        most = self._card.multiprocessors // (spec.heads // block_heads)  # tiles that the card takes at once
        crowded = rows >= CROWDED_TOKENS * max(1, spans) and ceil_div(rows, MMA_SIZE // block_heads) <= most
        return choose_shape(self._card, spec.head_size, rows <= MAX_FUSED_ROWS, spans <= most, crowded)

    def _attend(
        self,
        shape: Shape,
        heads: Argument,
        spec: AttentionSpec,
        cache: Cache,
        step: StepBuffers,
        out: Tensor,
        fused: bool,
    ) -> list[Launch]:
        rows, block_heads = len(step.rows), _block_heads(spec)
        module = _module(shape, spec, cache, fused)
        head_blocks, full_tiles = spec.heads // block_heads, ceil_div(rows, shape.query_rows // block_heads)
        most_tiles = min(rows, full_tiles + len(step.spans) - 1)
        splits = self._splits(shape, rows, head_blocks * max(full_tiles, _likely_spans(step)))
        tables = step.spans, step.pages, overflow.staging_of(cache), out, self._partials, self._finished
        numbers = (
            len(step.spans),
            step.head_stride,
            spec.window,
            MIN_SPLIT_KEYS // shape.key_tile,
            float(spec.scale),
        )
        grid = head_blocks, most_tiles, splits
        attend = Launch(module, "attend", grid, shape.threads, (heads, *tables, *numbers), shape.shared_bytes)
        return [*overflow.launches(cache, step, spec.window), attend]

    def _splits(self, shape: Shape, rows: int, likely_blocks: int) -> int:
        resident = 1 if shape.stages == DEEP_STAGES else 2
        to_fill_card = resident * self._card.multiprocessors // likely_blocks
        most = min(len(self._partials) // rows, MAX_SPLITS, ceil_div(self._context, MIN_SPLIT_KEYS))
        return max(1, min(to_fill_card, most))


def _module(shape: Shape, spec: AttentionSpec, cache: Cache, fused: bool) -> Module:
    return Module.of(
        "attention.cu",
        HEAD_SIZE=shape.head_size,
        VALUE_SIZE=shape.value_size,
        BLOCK_HEADS=_block_heads(spec),
        ROW_WARPS=shape.row_warps,
        KEY_WARPS=shape.key_warps,
        VALUE_WARPS=shape.value_warps,
        WARP_TILES=shape.warp_tiles,
        KEY_TILE=shape.key_tile,
        STAGES=shape.stages,
        SHARED_BYTES=shape.shared_bytes,
        FUSED=fused,
        STAGED=overflow.staging_of(cache) is not None,
        CAUSAL=spec.causal,
        GATED=spec.gated,
        LATENT=shape.rank > 0,
    )


def _likely_spans(step: StepBuffers) -> int:
    """An ordinary step has spans to spare, and a speculative one has an output for each row."""
    return min(len(step.spans), len(step.outputs))


def _block_heads(spec: AttentionSpec) -> int:
    return max(count for count in range(1, MMA_SIZE + 1) if spec.heads // spec.kv_heads % count == 0)


def _heads_argument(
    qkv: Tensor, spec: AttentionSpec, cache: Cache, step: StepBuffers, row_heads: int
) -> tuple[Argument, ...]:
    (query_norm, query_epsilon), (key_norm, key_epsilon) = _parts(spec.query_norm), _parts(spec.key_norm)
    counts = spec.heads, spec.kv_heads, row_heads, spec.rotary.shape[-1]
    return qkv, cache.data, step.rows, spec.rotary, query_norm, key_norm, *counts, query_epsilon, key_epsilon


def _parts(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.epsilon))
