"""How configs and files state Mamba-2, in the families that have it."""

import math
from typing import Any

from sluice.kernels.shapes import DeltaShape
from sluice.quant import views
from sluice.specs import readers
from sluice.specs.blocks import Mamba
from sluice.specs.config import ModelConfig
from sluice.specs.transforms import DECAY_LOGARITHM, Flattened, Layout, Transform, Weights
from sluice.util.fields import Fields

# These are GGUF's keys.
HEADS, GROUPS, WIDTH = "ssm.time_step_rank", "ssm.group_count", "ssm.inner_size"
STATE_SIZE, TAPS = "ssm.state_size", "ssm.conv_kernel"

NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # transformers spells infinity in both ways.


def read(stated: Fields, heads: str, groups: str, head_size: str, state_size: str, taps: str) -> Mamba:
    """The arguments are the family's keys for those sizes."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        if key in stated and stated.get(key) not in NO_LIMIT:
            raise stated.unsupported(key, "choose a model whose step sizes have no limit")
    count = stated.integer(heads)
    shape = DeltaShape(
        key_heads=readers.divisor(stated, groups, None, count, "Mamba-2 heads"),
        value_heads=count,
        key_size=stated.integer(state_size),
        value_size=stated.integer(head_size),
        taps=stated.integer(taps),
    )
    return Mamba(shape)


def gguf_head_size(stated: Fields) -> int:
    width = stated.integer(WIDTH)
    return width // readers.divisor(stated, HEADS, None, width, "Mamba-2 values")


def written(config: ModelConfig) -> dict[str, Any]:
    if not (block := config.first(Mamba)):
        return {}
    shape = block.shape
    sizes = {HEADS: shape.value_heads, GROUPS: shape.key_heads, WIDTH: shape.values}
    return sizes | {STATE_SIZE: shape.key_size, TAPS: shape.taps}


def tensor_names(module: str) -> dict[str, str]:
    own = {"in_proj": "in", "conv1d": "conv1d", "norm": "norm", "out_proj": "out"}
    own |= {"A_log": "a", "D": "d", "dt_bias": "dt.bias"}
    return {f"{module}.{name}": f"ssm_{tensor}" for name, tensor in own.items()}


class _VectorsAsMatrices(Transform):
    """A GGUF has a row for each head's decay rate and skip, and for each group's part of the norm."""

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for name, shape in self._shapes(config).items():
            if name in weights and weights[name].shape == shape:
                weights[name] = views.mapped(weights[name], lambda values: values, (math.prod(shape),))

    def write(self, weights: Weights, config: ModelConfig) -> None:
        for name, shape in self._shapes(config).items():
            weights[name] = views.mapped(weights[name], lambda values: values, shape)

    @staticmethod
    def _shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
        shapes: dict[str, tuple[int, int]] = {}
        for layer, block in config.numbered(Mamba):
            heads, groups = block.shape.value_heads, block.shape.key_heads
            shapes |= dict.fromkeys((f"blk.{layer}.ssm_a", f"blk.{layer}.ssm_d"), (heads, 1))
            shapes[f"blk.{layer}.ssm_norm.weight"] = groups, block.shape.values // groups
        return shapes


SAFETENSORS = Layout(DECAY_LOGARITHM, Flattened("ssm_conv1d.weight"))
GGUF = _VectorsAsMatrices()
