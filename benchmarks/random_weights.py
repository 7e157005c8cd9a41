"""The tensors of a model with random weights, in one of ggml's formats."""

import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from random_blocks import random_blocks

from sluice.quant.formats import FORMATS
from sluice.specs.rope import UNTURNED

# The gguf package writes the files, so only the types that it has a name for are offered.
TYPES = tuple(Type[name] for name in FORMATS if name in Type.__members__)
FACTORS = re.compile(r"(norm(_\d)?|output_scale)\.weight$|\.scale$")
TURNED_SHARE = 1 / 4  # the share of a head's pairs that turn in Gemma 4's global layers


def random_tensor(
    rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Type, gain: float = 1
) -> np.ndarray:
    """Norms and other factors are near `gain`, and DeltaNet's decay rates negative and mostly slow.

    Routers favour no expert. A norm with a negative gain has weights of both signs.
    """
    if name.endswith(("exp_probs_b.bias", "ffn_gate_inp.bias")):
        return np.zeros(shape, np.float32)
    if FACTORS.search(name):
        factors = (1 + rng.standard_normal(shape, dtype=np.float32) / 10) * np.float32(gain)
        return gguf.quantize(
            factors * rng.choice(np.array([-1, 1], np.float32), shape) if gain < 0 else factors, kind
        )
    if name == "rope_freqs.weight":
        return np.where(np.arange(shape[0]) < TURNED_SHARE * shape[0], 1, UNTURNED).astype(np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(rng.standard_normal(shape, dtype=np.float32) - 2)
    return random_matrix(rng, shape, kind, gain)


def random_matrix(
    rng: np.random.Generator, shape: tuple[int, ...], kind: Type, gain: float = 1
) -> np.ndarray:
    """Return encoded weights with mean 0 and deviation gain/sqrt(columns)."""
    deviation = gain * shape[-1] ** -0.5
    block_size = FORMATS[kind.name].block_size
    if block_size == 1:
        values = rng.standard_normal(shape, dtype=np.float32)
        values *= deviation
        return gguf.quantize(values, kind)
    return random_blocks(kind.name, math.prod(shape) // block_size, deviation, rng).numpy()
