"""Gives weights ggml's types. Sluice's own formats become the ggml type with the same values, if any.

NVFP4_64 and NVFP4_256 are NVFP4 and a `.scale` tensor, and FP8 is F8_E4M3 and such a tensor, where a whole
matrix has one scale. INT4 is Q4_0 where every zero point is 8.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sluice.checkpoint.quantized.blocks import with_factors
from sluice.checkpoint.recipes import RECIPES, Recipe
from sluice.errors import InputError, ModelError
from sluice.quant.decoders.bits import half, runs, single
from sluice.quant.encode import reencoded
from sluice.quant.formats import F8_E4M3, F32, FP8, INT4, NVFP4, NVFP4_64, NVFP4_256, Q4_0, Format
from sluice.quant.views import decoded
from sluice.quant.weight import Weight
from sluice.specs.family import Family
from sluice.specs.transforms import Weights

# Each of these formats opens its blocks with a float32 factor, and the rest is the ggml type given here.
SCALED = {NVFP4_64: NVFP4, NVFP4_256: NVFP4, FP8: F8_E4M3}
FACTOR_BYTES = 4
Q4_0_ZERO = 8
# llama.cpp computes with these in float32 alone, as it does with every vector.
FLOAT_MATRICES = (
    *(".ffn_gate_inp.weight", ".ffn_gate_inp_shexp.weight", "_exps.bias"),
    *(".ssm_conv1d.weight", ".shortconv.conv.weight"),
)
# These matrices may have a `.scale` tensor, in the families for which llama.cpp applies it.
SCALABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_(out|alpha|beta)|ffn_(gate|up|down)(_exps|_shexp)?))"
    r"\.weight"
)
REMEDY = "give -q q8_0 or -q q4_k to round it to a type that GGUF has, or write the streaming format"


def check_recipe(recipe: Recipe | None, family: Family) -> None:
    if recipe and recipe.body[0] is FP8:
        raise InputError(
            "GGUF has no type for FP8 with a scale for each row; use -q q8_0, which is as small, or the "
            "streaming format"
        )
    if recipe and recipe.body[0] in SCALED and not family.gguf.applies_scales:
        raise InputError(
            f"llama.cpp leaves out NVFP4's second scale in {family.gguf_name} models; use -q mxfp4 or "
            "-q q4_k, or the streaming format"
        )


def in_ggml_types(
    weights: Mapping[str, Weight], family: Family, recipe: Recipe | None, importance: Mapping[str, Tensor]
) -> Weights:
    """Quantize by `recipe`, which also takes all FP8 and each matrix that GGUF cannot hold as it is."""
    sources = dict(weights)
    for name, weight in weights.items():
        if len(weight.shape) == 1 or name.endswith(FLOAT_MATRICES) or (recipe and weight.format is FP8):
            sources[name] = decoded(weight)
        elif obstacle := _obstacle(name, weight, family):
            if recipe is None:
                raise _refusal(name, obstacle)
            sources[name] = decoded(weight)

    stored: Weights = {}
    for name, weight in (recipe.apply(sources, importance) if recipe else sources).items():
        source = sources[name]
        scalable = _scalable(name, weight, family)
        if weight is not source and weight.format.ggml_type is None and not scalable:
            weight = reencoded(source, Q4_0, importance.get(name), name=name)
        if weight.format in SCALED:
            stored |= _without_factors(name, weight, scalable)
        else:
            stored[name] = _q4_0(name, weight) if weight.format is INT4 else weight
    return stored


def head_in_ggml_types(head: Weights, family: Family, recipe: Recipe | None) -> Weights:
    """llama.cpp refuses an MTP head's `.scale` tensors unless it drafts, so such matrices are rounded."""
    unscaled = replace(family, gguf=replace(family.gguf, applies_scales=False))
    if recipe is None:
        scaled = {name: decoded(weight) for name, weight in head.items() if weight.format in SCALED}
        head = head | RECIPES["q8_0"].apply(scaled)
    return in_ggml_types(head, unscaled, recipe, {})


def in_small_blocks(weight: Weight) -> Weight:
    """Repack NVFP4_256 as NVFP4_64."""

    def convert(first_row: int, blocks: Tensor, out: Tensor) -> None:
        factors = single(blocks, 0).repeat_interleave(NVFP4_256.block_size // NVFP4_64.block_size)
        small = blocks[:, FACTOR_BYTES:].reshape(-1, NVFP4.block_bytes).numpy()
        with_factors(small, factors[:, None].numpy(), NVFP4_64, out.view(len(small), -1).numpy())

    return _repacked(weight, NVFP4_64, convert)


def _scalable(name: str, weight: Weight, family: Family) -> bool:
    applied = family.gguf.applies_scales and SCALABLE.fullmatch(name) is not None
    return applied and weight.format in SCALED


def _obstacle(name: str, weight: Weight, family: Family) -> str | None:
    """Say why GGUF cannot hold the weight, judging by its first and last row. Writing checks all rows."""
    if weight.format.ggml_type is not None:
        return None
    blocks = torch.cat([_row_blocks(weight, row) for row in (0, weight.shape[-2] - 1)])
    if weight.format is INT4:
        return _zero_points(blocks)
    factor = single(blocks, 0)[0]
    if obstacle := _several_scales(weight.format, blocks, factor):
        return obstacle
    if factor != 1 and not _scalable(name, weight, family):
        return f"llama.cpp would leave out the scale of this {SCALED[weight.format].name} matrix"
    return None


def _zero_points(blocks: Tensor) -> str | None:
    return "it is INT4 with zero points" if (half(blocks, 2) != Q4_0_ZERO).any() else None


def _several_scales(format: Format, blocks: Tensor, expected: Tensor) -> str | None:
    if (single(blocks, 0) == expected).all():
        return None
    return "it is FP8 with several scales" if format is FP8 else "its rows differ in their second NVFP4 scale"


def _refusal(name: str, obstacle: str) -> ModelError:
    return ModelError(f"GGUF cannot hold {name} exactly, because {obstacle}; {REMEDY}")


def _row_blocks(weight: Weight, row: int) -> Tensor:
    return weight.read(row, 1).view(-1, weight.format.block_bytes)


def _repacked(weight: Weight, format: Format, convert: Callable[[int, Tensor, Tensor], None]) -> Weight:
    """`convert(first_row, blocks, out)` writes some rows from their blocks."""

    def fill(first_row: int, out: Tensor) -> None:
        convert(first_row, weight.read(first_row, len(out)).view(-1, weight.format.block_bytes), out)

    return Weight(format, weight.shape, fill)


def _q4_0(name: str, weight: Weight) -> Weight:
    def convert(first_row: int, blocks: Tensor, out: Tensor) -> None:
        if obstacle := _zero_points(blocks):
            raise _refusal(name, obstacle)
        small = out.view(len(blocks), -1, Q4_0.block_bytes)
        low, high = runs(blocks[:, 4:], 32, 4).view(*small.shape[:2], 2, -1).unbind(2)
        small[..., :2], small[..., 2:] = blocks[:, None, :2], low | high << 4

    return _repacked(weight, Q4_0, convert)


def _without_factors(name: str, weight: Weight, scalable: bool) -> Weights:
    """The factors move to a `.scale` tensor if the weight is `scalable`, and must otherwise all be 1."""
    rows, count = weight.shape[-2], math.prod(weight.shape[:-2])
    found = np.full(count, np.nan if scalable else 1, np.float32)

    def scales() -> Tensor:
        for matrix in np.flatnonzero(np.isnan(found)).tolist():
            found[matrix] = float(single(_row_blocks(weight, matrix * rows), 0)[0])
        return torch.from_numpy(found)

    def fill_scales(first_row: int, out: Tensor) -> None:
        out.view(torch.float32).copy_(scales())

    def convert(first_row: int, blocks: Tensor, out: Tensor) -> None:
        by_row = scales()[torch.arange(first_row, first_row + len(out)) // rows]
        expected = by_row.repeat_interleave(len(blocks) // len(out))[:, None]
        if obstacle := _several_scales(weight.format, blocks, expected):
            raise _refusal(name, obstacle)
        out.view(len(blocks), -1).copy_(blocks[:, FACTOR_BYTES:])

    codes, scale = _repacked(weight, SCALED[weight.format], convert), Weight(F32, (count,), fill_scales)
    return {name: codes, name.removesuffix("weight") + "scale": scale} if scalable else {name: codes}
