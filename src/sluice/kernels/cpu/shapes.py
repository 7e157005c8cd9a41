"""Checks that kernels exist for a block's shape, and turns it into its native record."""

from dataclasses import astuple

import sluice.kernels.cpu._native as native
from sluice.kernels.backend import (
    HEAD_MULTIPLE,
    MAX_DELTA_HEAD_SIZE,
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_LATENT_RANK,
    MAX_LATENT_ROTARY,
    MAX_TAPS,
)
from sluice.kernels.shapes import DeltaShape, ExpertShape, LatentShape


def delta_shape(shape: DeltaShape) -> native.DeltaShape:
    _require(
        shape,
        _are_heads(MAX_DELTA_HEAD_SIZE, shape.key_size, shape.value_size)
        and 1 <= shape.taps <= MAX_TAPS
        and shape.key_heads > 0
        and shape.value_heads % shape.key_heads == 0,
    )
    return native.DeltaShape(*astuple(shape))


def expert_shape(shape: ExpertShape) -> native.ExpertShape:
    _require(shape, 1 <= shape.used <= shape.count <= MAX_EXPERTS)
    if shape.used_groups < shape.groups:
        _require(
            shape, shape.used_groups > 0 and shape.count % shape.groups == 0 and shape.count > shape.groups
        )
    return native.ExpertShape(*astuple(shape))


def latent_shape(shape: LatentShape) -> native.LatentShape:
    _require(
        shape,
        _are_heads(MAX_LATENT_RANK, shape.rank)
        and _are_heads(MAX_LATENT_ROTARY, shape.rotary_size)
        and _are_heads(MAX_HEAD_SIZE, shape.plain_size, shape.value_size),
    )
    return native.LatentShape(*astuple(shape))


def _are_heads(largest: int, *sizes: int) -> bool:
    return all(0 < size <= largest and size % HEAD_MULTIPLE == 0 for size in sizes)


def _require(shape: object, served: bool) -> None:
    if not served:
        raise ValueError(f"no kernel serves {shape}")
