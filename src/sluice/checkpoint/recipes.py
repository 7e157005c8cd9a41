"""Quantizing at load: which format each matrix gets."""

from collections.abc import Mapping
from dataclasses import dataclass

from sluice.checkpoint.record import EMBEDDING, OUTPUT
from sluice.errors import InputError
from sluice.quant.encode import reencoded
from sluice.quant.formats import F16, Q4_K, Q5_0, Q6_K, Q8_0, Format
from sluice.quant.weight import Weight

# Small, and each of their outputs steers much: routers, and DeltaNet's convolution, decay and write strength.
SENSITIVE = tuple(
    f".{name}.weight"
    for name in ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ssm_alpha", "ssm_beta")
)
FILTERS = "_conv_base"  # DFlash 2's, which are not matrices


@dataclass(frozen=True)
class Recipe:
    """A matrix takes the first of its formats whose blocks divide its rows, if that makes it smaller."""

    body: tuple[Format, ...]
    head: tuple[Format, ...]  # for the matrix that gives the logits

    def apply(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        head = OUTPUT if OUTPUT in weights else EMBEDDING
        return {
            name: weight
            if name.endswith((*SENSITIVE, FILTERS))
            else _narrowed(weight, self.head if name == head else self.body)
            for name, weight in weights.items()
        }


RECIPES = {
    "q8_0": Recipe(body=(Q8_0, F16), head=(Q8_0, F16)),
    "q4_k": Recipe(body=(Q4_K, Q5_0, F16), head=(Q6_K, Q8_0, F16)),
}


def find_recipe(name: str) -> Recipe:
    if name.lower() not in RECIPES:
        raise InputError(f"cannot quantize to {name!r}; choose {' or '.join(RECIPES)}")
    return RECIPES[name.lower()]


def _narrowed(weight: Weight, formats: tuple[Format, ...]) -> Weight:
    format = next(format for format in formats if weight.columns % format.block_size == 0)
    if len(weight.shape) < 2 or format.row_bytes(weight.columns) >= weight.row_bytes:
        return weight
    return reencoded(weight, format)
