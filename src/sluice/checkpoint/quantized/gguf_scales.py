"""A GGUF's `.scale` tensors, each of which multiplies the matrices of the `.weight` beside it."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sluice.checkpoint.fields import REDOWNLOAD
from sluice.checkpoint.quantized.blocks import BadValuesError, encoded, with_factors
from sluice.checkpoint.quantized.schemes import NVFP4_SCHEME, Holding, holding
from sluice.checkpoint.quantized.widening import Widening
from sluice.checkpoint.tensor_names import Weights
from sluice.errors import ModelError
from sluice.quant.formats import F16, NVFP4, Q8_0
from sluice.quant.weight import Factor, Location, Weight

SCALE, INPUT_SCALE = ".scale", ".input_scale"
PIECE_VALUES = 1 << 21


def apply_scales(weights: Weights, source: str) -> None:
    """Fold them into their weights, and drop the scales of inputs."""
    widening = Widening()
    for name in [name for name in weights if name.endswith((SCALE, INPUT_SCALE))]:
        matrix = f"{name.rpartition('.')[0]}.weight"
        if matrix not in weights:
            continue
        scale, weight = weights.pop(name), weights[matrix]
        if name.endswith(INPUT_SCALE):
            continue
        if len(weight.shape) < 2 or scale.shape not in ((1,), weight.shape[:-2]):
            raise ModelError(
                f"{source}: {name} must hold one number for each matrix of {matrix}; {REDOWNLOAD}"
            )
        held = _holding(weight)
        weights[matrix] = _scaled(weight, scale, held, f"{source}: tensor {matrix!r:.120}")
        widening.note(held, weights[matrix], weight.nbytes)
    widening.warn(source)


def _holding(weight: Weight) -> Holding:
    if weight.format is NVFP4:
        return holding(NVFP4_SCHEME, weight.columns)
    format = Q8_0 if weight.format.block_size > 1 else F16
    return Holding(format, True, "only NVFP4 has room for a second scale")


def _scaled(weight: Weight, scale: Weight, held: Holding, tensor: str) -> Weight:
    factors, rows = scale.decode().numpy(), weight.rows // math.prod(scale.shape)
    if not np.isfinite(factors).all():
        raise ModelError(f"{tensor} has a scale that is not a finite number; {REDOWNLOAD}")

    def fill_piece(first_row: int, out: Tensor) -> None:
        blocks = torch.empty(len(out), weight.row_bytes, dtype=torch.uint8)
        weight.fill(first_row, blocks)
        by_row = factors[np.arange(first_row, first_row + len(out)) // rows, None]
        if held.rounded:
            out.numpy()[:] = encoded(held.format, weight.format.decode(blocks).numpy() * by_row)
        else:
            with_factors(blocks.numpy(), by_row, held.format, out.numpy())

    def fill(first_row: int, out: Tensor) -> None:
        stride = max(1, PIECE_VALUES // weight.columns)
        try:
            for at in range(0, len(out), stride):
                fill_piece(first_row + at, out[at : at + stride])
        except BadValuesError as error:
            raise ModelError(f"{tensor} {error}; {REDOWNLOAD}") from None

    def locate(first_row: int) -> Location:
        assert weight.locate is not None
        factor = Factor(float(factors[first_row // rows]), NVFP4.row_bytes(held.format.block_size))
        return replace(weight.locate(first_row), factor=factor)

    return Weight(held.format, weight.shape, fill, None if held.rounded else locate)
