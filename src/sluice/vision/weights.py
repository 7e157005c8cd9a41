"""A tower's tensors on a device: the types that they are kept in, and the ops that take them by name."""

from collections import Counter
from collections.abc import Iterable
from copy import copy

import torch
from torch import Tensor
from torch.nn import functional

from sluice.quant.formats import BF16, F16, F32
from sluice.quant.weight import Weight

DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
EMBEDDINGS = ("v.patch_embd.", "v.position_embd.")
CLAMPS = ("input_min", "input_max", "output_min", "output_max")
FIRST_BFLOAT16_CARD = (8, 0)


def product_dtype(weights: Iterable[Weight], device: torch.device) -> torch.dtype:
    """Matmuls take bfloat16 where the device has it, unless the file is in float32.

    float16 is never used, since the activations of some towers exceed its range.
    """
    counts = Counter[bool]()
    for weight in weights:
        counts[weight.format == F32] += weight.rows * weight.columns
    return torch.bfloat16 if counts[False] > counts[True] and _has_bfloat16(device) else torch.float32


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":  # A plan may be for a card that is not here.
        return torch.cuda.is_available() and torch.cuda.get_device_capability(device) >= FIRST_BFLOAT16_CARD
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def kept_dtype(name: str, weight: Weight, product: torch.dtype) -> torch.dtype:
    """A matrix of 16 bits or fewer is kept in 16, even if it has to be widened for each product."""
    if len(weight.shape) == 1:
        return torch.float32
    if product == torch.float32 or name.startswith(EMBEDDINGS):
        return DTYPES.get(weight.format, torch.float16)
    return product


class Loaded:
    """Norms and the residual stream are in float32, and matmuls in `dtype`."""

    card: "Loaded | None" = None  # If it is set, each layer's tensors are copied to its device to run there.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.tensors: dict[str, Tensor] = {}

    def load(self, name: str, weight: Weight) -> None:
        values = weight.read().view(DTYPES[weight.format]) if weight.format in DTYPES else weight.decode()
        self.tensors[name] = values.view(weight.shape).to(self.device, kept_dtype(name, weight, self.dtype))

    def visiting(self, card: torch.device, dtype: torch.dtype) -> "Loaded":
        """Return the same tensors, for layers that run on another device."""
        twin = copy(self)
        twin.card = Loaded(card, dtype)
        return twin

    def of_layer(self, prefix: str) -> "Loaded":
        """Return a layer's tensors on the device where it runs."""
        if self.card is None:
            return self
        own = Loaded(self.card.device, self.card.dtype)
        own.tensors = {
            name: each.to(own.device) for name, each in self.tensors.items() if name.startswith(prefix)
        }
        return own

    def linear(self, name: str, x: Tensor) -> Tensor:
        dtype = torch.float32 if name + "." in EMBEDDINGS else self.dtype
        matrix, bias = self.tensors[f"{name}.weight"].to(dtype), self.tensors.get(f"{name}.bias")
        x = self._clamped(f"{name}.input", x).to(dtype)
        y = functional.linear(x, matrix, None if bias is None else bias.to(dtype))
        return self._clamped(f"{name}.output", y)

    def norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        """Apply a LayerNorm if it has a bias, and else an RMSNorm, which need not have a weight."""
        weight, bias = self.tensors.get(f"{name}.weight"), self.tensors.get(f"{name}.bias")
        if bias is None:
            return functional.rms_norm(x.float(), x.shape[-1:], weight, epsilon)
        return functional.layer_norm(x.float(), x.shape[-1:], weight, bias, epsilon)

    def _clamped(self, name: str, x: Tensor) -> Tensor:
        if f"{name}_min" not in self.tensors:
            return x
        return x.clamp(self.tensors[f"{name}_min"].to(x.dtype), self.tensors[f"{name}_max"].to(x.dtype))
