"""Weights in ggml's types. One of Sluice's own formats becomes the ggml type of the very same values, if any.

NVFP4_64 and NVFP4_256 are NVFP4 and a `.scale` tensor. INT4 is Q4_0 where every zero point is 8.
"""

import math
import re
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from sluice.checkpoint.quantized.blocks import with_factors
from sluice.checkpoint.recipes import Recipe
from sluice.checkpoint.tensor_names import Weights
from sluice.errors import InputError, ModelError
from sluice.quant.decoders.bits import half, runs, single
from sluice.quant.encode import reencoded
from sluice.quant.formats import F32, FP8, INT4, NVFP4, NVFP4_64, NVFP4_256, Q4_0, Format
from sluice.quant.weight import Weight
from sluice.tools.convert.reordering import decoded
from sluice.tools.convert.sink import row_pieces

SCALED = (NVFP4_64, NVFP4_256)
FACTOR_BYTES = 4  # the float32 that opens each of their blocks
Q4_0_ZERO = 8
# llama.cpp computes with these in float32 alone, as it does with every vector.
FLOAT_MATRICES = (".ffn_gate_inp.weight", ".ffn_gate_inp_shexp.weight", ".ssm_conv1d.weight")
# The architectures whose graphs in llama.cpp apply `.scale` tensors, and the matrices that may have one.
SCALING_ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
SCALABLE = re.compile(
    r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down)(_exps|_shexp)?)\.weight"
)
REMEDY = "give -q q8_0 or -q q4_k to round it to a type that GGUF has, or write the streaming format"


def check_recipe(recipe: Recipe | None, architecture: str) -> None:
    if recipe and recipe.body[0] is FP8:
        raise InputError("GGUF has no type for FP8; use -q q8_0, which is as small, or the streaming format")
    if recipe and recipe.body[0] in SCALED and architecture not in SCALING_ARCHITECTURES:
        raise InputError(
            f"llama.cpp leaves out NVFP4's second scale in {architecture} models; use -q mxfp4 or -q q4_k, "
            "or the streaming format"
        )


def in_ggml_types(
    weights: Mapping[str, Weight], architecture: str, recipe: Recipe | None, importance: Mapping[str, Tensor]
) -> Weights:
    """Quantized by `recipe`, which also takes on each matrix that GGUF cannot hold as it is."""
    sources = dict(weights)
    for name, weight in weights.items():
        if len(weight.shape) == 1 or name.endswith(FLOAT_MATRICES):
            sources[name] = decoded(weight)
        elif obstacle := _obstacle(name, weight, architecture):
            if recipe is None:
                raise _refusal(name, obstacle)
            sources[name] = decoded(weight)

    stored: Weights = {}
    for name, weight in (recipe.apply(sources, importance) if recipe else sources).items():
        source = sources[name]
        if weight is not source and weight.format.ggml_type is None and not _scalable(name, weight):
            weight = reencoded(source, Q4_0, importance.get(name), name=name)
        if weight.format in SCALED:
            stored |= _nvfp4(name, weight)
        else:
            stored[name] = _q4_0(name, weight) if weight.format is INT4 else weight
    return stored


def in_small_blocks(weight: Weight) -> Weight:
    """NVFP4_256 as NVFP4_64."""

    def convert(first_row: int, blocks: Tensor, out: Tensor) -> None:
        factors = single(blocks, 0).repeat_interleave(NVFP4_256.block_size // NVFP4_64.block_size)
        small = blocks[:, FACTOR_BYTES:].reshape(-1, NVFP4.block_bytes).numpy()
        with_factors(small, factors[:, None].numpy(), NVFP4_64, out.view(len(small), -1).numpy())

    return _repacked(weight, NVFP4_64, convert)


def _scalable(name: str, weight: Weight) -> bool:
    return weight.format in SCALED and SCALABLE.fullmatch(name) is not None


def _obstacle(name: str, weight: Weight, architecture: str) -> str | None:
    """Judged by the first and last row. Writing checks them all."""
    if weight.format.ggml_type is not None:
        return None
    if weight.format is not INT4 and weight.format not in SCALED:
        return f"it is {weight.format.name}"
    if weight.format in SCALED and not (_scalable(name, weight) and architecture in SCALING_ARCHITECTURES):
        return "llama.cpp would leave out its second NVFP4 scale"
    blocks = torch.cat([_row_blocks(weight, row) for row in (0, weight.shape[-2] - 1)])
    return _zero_points(blocks) if weight.format is INT4 else _several_scales(blocks, single(blocks, 0)[0])


def _zero_points(blocks: Tensor) -> str | None:
    return "it is INT4 with zero points" if (half(blocks, 2) != Q4_0_ZERO).any() else None


def _several_scales(blocks: Tensor, expected: Tensor) -> str | None:
    return "its rows differ in their second NVFP4 scale" if (single(blocks, 0) != expected).any() else None


def _refusal(name: str, obstacle: str) -> ModelError:
    return ModelError(f"GGUF cannot hold {name} exactly, because {obstacle}; {REMEDY}")


def _row_blocks(weight: Weight, row: int) -> Tensor:
    return next(row_pieces(weight, range(row, row + 1))).view(-1, weight.format.block_bytes)


def _repacked(weight: Weight, format: Format, convert: Callable[[int, Tensor, Tensor], None]) -> Weight:
    """`convert(first_row, blocks, out)` writes some rows from their blocks."""

    def fill(first_row: int, out: Tensor) -> None:
        rows = torch.empty(len(out), weight.row_bytes, dtype=torch.uint8)
        weight.fill(first_row, rows)
        convert(first_row, rows.view(-1, weight.format.block_bytes), out)

    return Weight(format, weight.shape, fill)


def _q4_0(name: str, weight: Weight) -> Weight:
    def convert(first_row: int, blocks: Tensor, out: Tensor) -> None:
        if obstacle := _zero_points(blocks):
            raise _refusal(name, obstacle)
        small = out.view(len(blocks), -1, Q4_0.block_bytes)
        low, high = runs(blocks[:, 4:], 32, 4).view(*small.shape[:2], 2, -1).unbind(2)
        small[..., :2], small[..., 2:] = blocks[:, None, :2], low | high << 4

    return _repacked(weight, Q4_0, convert)


def _nvfp4(name: str, weight: Weight) -> Weights:
    rows, count = weight.shape[-2], math.prod(weight.shape[:-2])
    found = np.full(count, np.nan, np.float32)

    def scales() -> Tensor:
        for matrix in np.flatnonzero(np.isnan(found)).tolist():
            found[matrix] = float(single(_row_blocks(weight, matrix * rows), 0)[0])
        return torch.from_numpy(found)

    def fill_scales(first_row: int, out: Tensor) -> None:
        out.view(torch.float32).copy_(scales())

    def convert(first_row: int, blocks: Tensor, out: Tensor) -> None:
        expected = scales()[torch.arange(first_row, first_row + len(out)) // rows]
        if obstacle := _several_scales(blocks, expected.repeat_interleave(len(blocks) // len(out))[:, None]):
            raise _refusal(name, obstacle)
        out.view(len(blocks), -1).copy_(blocks[:, FACTOR_BYTES:])

    scale = Weight(F32, (count,), fill_scales)
    return {name: _repacked(weight, NVFP4, convert), name.removesuffix("weight") + "scale": scale}
