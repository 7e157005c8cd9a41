"""Applies a GGUF's `.scale` tensors, each of which multiplies the matrices of the `.weight` beside it."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from sluice.checkpoint.quantized.blocks import BadValuesError, encoded, with_factors, with_scaled_halves
from sluice.checkpoint.quantized.schemes import FP8_SCHEME, NVFP4_SCHEME, Holding, Widening, holding
from sluice.errors import ModelError
from sluice.quant import views
from sluice.quant.formats import F8_E4M3, F16, NVFP4, Q8_0
from sluice.quant.weight import Factor, Location, Weight
from sluice.specs.transforms import Weights
from sluice.util.fields import REDOWNLOAD

# These serve engines that round activations or the KV cache to FP8 with a fixed scale, which Sluice does not.
UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")
PIECE_VALUES = 1 << 21


def apply_scales(weights: Weights, source: str, own: tuple[str, ...] = ()) -> None:
    """Fold the scales into their weights. F8_E4M3 becomes FP8 even without one, as no back end reads it.

    The scales that layers take as their `own` stay. Beside NVFP4 or F8_E4M3, such a scale includes the one
    that brings the values into range, so it is folded in all the same, and ones take its place.
    """
    for name in [name for name in weights if name.endswith(UNUSED_SCALES)]:
        del weights[name]
    widening = Widening()
    for name, weight in list(weights.items()):
        scale_name = name.removesuffix("weight") + "scale"
        if scale_name.endswith(own) and weight.format not in (NVFP4, F8_E4M3):
            continue
        if name.endswith(".weight") and (scale := weights.pop(scale_name, None)):
            if len(weight.shape) < 2 or scale.shape not in ((1,), weight.shape[:-2]):
                raise ModelError(
                    f"{source}: {scale_name} must hold one number for each matrix of {name}; {REDOWNLOAD}"
                )
            factors = scale.decode().numpy().ravel()
            if scale_name.endswith(own):
                weights[scale_name] = views.constant(len(factors), 1.0)
        elif weight.format is F8_E4M3 and name in weights:
            factors = np.ones(1, np.float32)
        else:
            continue
        held = _holding(weight)
        weights[name] = _scaled(weight, factors, held, f"{source}: tensor {name!r:.120}")
        widening.note(held, weights[name], weight.nbytes)
    widening.warn(source)


def _holding(weight: Weight) -> Holding:
    if weight.format in (NVFP4, F8_E4M3):
        return holding(NVFP4_SCHEME if weight.format is NVFP4 else FP8_SCHEME, weight.columns)
    if weight.format.half_scales:
        return Holding(weight.format)
    format = Q8_0 if weight.format.block_size > 1 else F16
    return Holding(format, True, "their type has no room for a second scale")


def _scaled(weight: Weight, factors: np.ndarray, held: Holding, tensor: str) -> Weight:
    rows = weight.rows // len(factors)
    if not np.isfinite(factors).all():
        raise ModelError(f"{tensor} has a scale that is not a finite number; {REDOWNLOAD}")

    def fill_piece(first_row: int, out: Tensor) -> None:
        blocks = weight.read(first_row, len(out))
        by_row = factors[np.arange(first_row, first_row + len(out)) // rows, None]
        if held.rounded:
            out.numpy()[:] = encoded(held.format, weight.format.decode(blocks).numpy() * by_row)
        elif held.format is weight.format:
            with_scaled_halves(blocks.numpy(), by_row, held.format, out.numpy())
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
        factor = Factor(float(factors[first_row // rows]), weight.format.row_bytes(held.format.block_size))
        return replace(weight.locate(first_row), factor=factor)

    streams = not held.rounded and held.format is not weight.format
    return Weight(held.format, weight.shape, fill, locate if streams else None)
