"""Random matrices in ggml's formats, written as blocks so that nothing has to be quantized.

A block format needs one function in `_SCALERS`. It takes blocks of random bytes `[n, block_bytes]` and
sets their scale fields, so that the weights have mean 0 and a size proportional to `scale`.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


def _signed_scale(half: int, blocks: np.ndarray, scale: float) -> None:
    """One FP16 scale at index `half`. It keeps its random sign, which cancels the codes' offset."""
    field = blocks.view(np.uint16)[:, half]
    field &= 0x8000
    field |= np.float16(scale).view(np.uint16)


def _q8_0(blocks: np.ndarray, scale: float) -> None:
    codes = blocks.view(np.int8)[:, 2:]
    np.maximum(codes, -127, out=codes)  # no quantizer writes -128
    _signed_scale(0, blocks, scale)


def _scale_and_minimum(middle: float, blocks: np.ndarray, scale: float) -> None:
    blocks.view(np.float16)[:, :2] = scale, -middle * scale


def _k_scales(middle: float, blocks: np.ndarray, scale: float) -> None:
    """Each sub-block's 6-bit minimum copies its 6-bit scale, which centres it on the `middle` code."""
    blocks.view(np.float16)[:, :2] = scale, middle * scale
    words = blocks.view(np.uint32)
    words[:, 2] = words[:, 1]
    words[:, 3] = (words[:, 3] & 0x0F0F0F0F) * 0x11


_SCALERS: dict[Type, Callable[[np.ndarray, float], None]] = {
    Type.Q4_0: partial(_signed_scale, 0),
    Type.Q5_0: partial(_signed_scale, 0),
    Type.Q5_1: partial(_scale_and_minimum, 15.5),
    Type.Q8_0: _q8_0,
    Type.Q4_K: partial(_k_scales, 7.5),
    Type.Q5_K: partial(_k_scales, 15.5),
    Type.Q6_K: partial(_signed_scale, -1),
}
TYPES = (Type.F32, Type.F16, Type.BF16, *_SCALERS)


def random_tensor(
    rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Type, gain: float = 1
) -> np.ndarray:
    """Norms are near 1, and DeltaNet's decay rates negative and mostly slow. Routers favour no expert."""
    if name.endswith("exp_probs_b.bias"):
        return np.zeros(shape, np.float32)
    if name.endswith("norm.weight"):
        return gguf.quantize(1 + rng.standard_normal(shape, dtype=np.float32) / 10, kind)
    if name.endswith("ssm_a"):
        return -np.exp(rng.standard_normal(shape, dtype=np.float32) - 2)
    return random_matrix(rng, shape, kind, gain)


def random_matrix(
    rng: np.random.Generator, shape: tuple[int, ...], kind: Type, gain: float = 1
) -> np.ndarray:
    """The stored form of weights with mean 0 and deviation gain/sqrt(columns)."""
    deviation = gain * shape[-1] ** -0.5
    if kind not in _SCALERS:
        values = rng.standard_normal(shape, dtype=np.float32)
        values *= deviation
        return gguf.quantize(values, kind)
    count = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
    return _blocks(rng, count, kind, deviation / _unit_deviation(kind))


def _blocks(rng: np.random.Generator, count: int, kind: Type, scale: float) -> np.ndarray:
    size = gguf.GGML_QUANT_SIZES[kind][1]
    words = rng.bit_generator.random_raw(math.ceil(count * size / 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    _SCALERS[kind](blocks, scale)
    return blocks


@cache
def _unit_deviation(kind: Type) -> float:
    return float(gguf.dequantize(_blocks(np.random.default_rng(0), 1024, kind, 1.0), kind).std())
