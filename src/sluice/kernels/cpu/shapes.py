"""Checks that kernels exist for a block's shape, and turns the shape into its native record.

The `_bounds` functions skip the divisibility checks, since each field may come from a different model.
"""

from dataclasses import astuple

import sluice.kernels.cpu._native as native
from sluice.kernels.backend import (
    HEAD_MULTIPLE,
    MAX_DELTA_HEAD_SIZE,
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_MLA_RANK,
    MAX_MLA_ROTARY,
    MAX_TAPS,
    WIDE_HEAD_SIZE,
)
from sluice.kernels.cache import F16, Q4, Q8, CacheShape
from sluice.kernels.operands import AttentionSpec
from sluice.kernels.shapes import DeltaShape, ExpertShape, MlaShape
from sluice.kernels.step import StepBuffers


def check_attention(spec: AttentionSpec) -> None:
    size, pairs = spec.head_size, spec.rotary.shape[-1]
    sized = size == WIDE_HEAD_SIZE or _are_heads(MAX_HEAD_SIZE, size)
    if not sized or not pairs <= spec.pair_distance <= size - pairs or spec.heads % spec.kv_heads:
        raise ValueError(
            f"no kernel serves {spec.heads} heads over {spec.kv_heads}, of size {size} with {pairs} pairs "
            f"{spec.pair_distance} apart"
        )


def check_page_lists(spec: AttentionSpec, step: StepBuffers) -> None:
    if not step.head_stride:
        return
    if spec.window or step.trees:
        raise ValueError("no kernel serves a page list for each head together with a window or trees")
    if step.head_stride < 0 or (spec.kv_heads - 1) * step.head_stride >= len(step.pages):
        raise ValueError(
            f"{len(step.pages)} entries cannot hold {spec.kv_heads} page lists {step.head_stride} apart"
        )


def check_kv_entries(shape: CacheShape) -> None:
    _require(shape, shape.format in (F16, Q8, Q4) and shape.size % HEAD_MULTIPLE == 0)


def delta_bounds(shape: DeltaShape) -> native.DeltaShape:
    _require(
        shape,
        _are_heads(MAX_DELTA_HEAD_SIZE, shape.key_size, shape.value_size) and 1 <= shape.taps <= MAX_TAPS,
    )
    return native.DeltaShape(*astuple(shape))


def delta_shape(shape: DeltaShape) -> native.DeltaShape:
    _require(shape, shape.key_heads > 0 and shape.value_heads % shape.key_heads == 0)
    return delta_bounds(shape)


def expert_bounds(shape: ExpertShape) -> native.ExpertShape:
    _require(shape, 1 <= shape.used <= shape.count <= MAX_EXPERTS)
    return native.ExpertShape(*astuple(shape))


def expert_shape(shape: ExpertShape) -> native.ExpertShape:
    if shape.used_groups < shape.groups:
        _require(
            shape, shape.used_groups > 0 and shape.count % shape.groups == 0 and shape.count > shape.groups
        )
    return expert_bounds(shape)


def mla_shape(shape: MlaShape) -> native.MlaShape:
    _require(
        shape,
        _are_heads(MAX_MLA_RANK, shape.rank)
        and _are_heads(MAX_MLA_ROTARY, shape.rotary_size)
        and _are_heads(MAX_HEAD_SIZE, shape.nope_size, shape.value_size),
    )
    return native.MlaShape(*astuple(shape))


def _are_heads(largest: int, *sizes: int) -> bool:
    return all(0 < size <= largest and size % HEAD_MULTIPLE == 0 for size in sizes)


def _require(shape: object, served: bool) -> None:
    if not served:
        raise ValueError(f"no kernel serves {shape}")
