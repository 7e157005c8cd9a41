"""Launches of `packed_attention.cu`."""

from collections.abc import Iterator

from torch import Tensor

from sluice.kernels.cuda.attention.paged import heads_argument
from sluice.kernels.cuda.attention.shapes import CHUNK, LARGE_HEAD, MMA_SIZE, copies_ahead
from sluice.kernels.cuda.runtime.driver import Card
from sluice.kernels.cuda.runtime.launch import Launch, Module
from sluice.kernels.cuda.runtime.scratch import HALF_BYTES
from sluice.kernels.cuda.weights.strips import WARP
from sluice.kernels.encoding import check_packed
from sluice.kernels.operands import AttentionSpec
from sluice.kernels.step import StepBuffers
from sluice.util.rounding import ceil_div

WARPS = 4
QUERY_ROWS = WARPS * MMA_SIZE
KEY_TILE = 32  # It is halved for a large head, whose sums leave few registers and little shared memory.


def changes_heads(spec: AttentionSpec) -> bool:
    return bool(spec.rotary.shape[-1] or spec.query_norm or spec.key_norm)


def launches(
    card: Card, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, step: StepBuffers, out: Tensor
) -> Iterator[Launch]:
    """`bias` is still to be added to `qkv`. Only a spec that does not change its heads may have one."""
    check_packed(spec)
    if spec.rotary.shape[-1] % CHUNK or spec.pair_distance % CHUNK:
        raise ValueError(f"heads are rotated {CHUNK} pairs at a time")
    size, stages = spec.head_size, 1 + copies_ahead(card)
    key_tile = KEY_TILE // 2 if size > LARGE_HEAD else KEY_TILE
    shared_bytes = (2 * stages * key_tile + QUERY_ROWS) * (size + CHUNK) * HALF_BYTES
    module = Module.of(
        "packed_attention.cu", HEAD_SIZE=size, KEY_TILE=key_tile, STAGES=stages, SHARED_BYTES=shared_bytes
    )
    heads = heads_argument(qkv, spec, None, step, spec.row_heads)
    if changes_heads(spec):
        yield Launch(module, "rotate_heads", (len(qkv), 1, 1), WARPS * WARP, heads)
    arguments = heads, step.spans, bias, out, len(qkv), spec.window, float(spec.scale)
    grid = spec.heads, ceil_div(len(qkv), QUERY_ROWS), 1
    yield Launch(module, "attend_packed", grid, WARPS * WARP, arguments, shared_bytes)
