"""Grouped-query attention with rotary positions, added to the residual stream."""

import torch
from torch import Tensor

from sluice.checkpoint.config import ModelConfig, RopeConfig
from sluice.kernels.backend import HEAD_MULTIPLE, MAX_HEAD_SIZE
from sluice.kernels.operands import AttentionSpec
from sluice.layers.batch import Batch
from sluice.layers.parameters import Parameters


def rotary_table(parameters: Parameters, rope: RopeConfig, positions: int) -> Tensor:
    def compute() -> Tensor:
        frequencies = torch.tensor(rope.frequencies, dtype=torch.float32)
        angles = torch.outer(torch.arange(positions).float(), frequencies)
        return torch.stack([angles.cos(), angles.sin()], 1).mul_(rope.magnitude)

    return parameters.computed((positions, 2, len(rope.frequencies)), compute)


class Attention:
    def __init__(
        self, parameters: Parameters, config: ModelConfig, layer: int, rotary: Tensor, *, head_norms: bool
    ) -> None:
        size, hidden, prefix = config.head_size, config.hidden_size, f"blk.{layer}.attn"
        if size % HEAD_MULTIPLE or size > MAX_HEAD_SIZE:
            raise parameters.refuse(
                f"its heads are {size} wide, and Sluice needs a multiple of {HEAD_MULTIPLE} up to "
                f"{MAX_HEAD_SIZE}; use another model"
            )
        widths = {"q": config.heads * size, "k": config.kv_heads * size, "v": config.kv_heads * size}
        self.layer = layer
        self.norm = parameters.norm(f"{prefix}_norm.weight", hidden)
        self.qkv = parameters.product(hidden, {f"{prefix}_{part}.weight": n for part, n in widths.items()})
        self.qkv_bias = parameters.bias({f"{prefix}_{part}.bias": n for part, n in widths.items()})
        self.output = parameters.product(widths["q"], {f"{prefix}_output.weight": hidden})
        self.output_bias = parameters.bias({f"{prefix}_output.bias": hidden})
        self.spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=size,
            scale=size**-0.5,
            rotary=rotary,
            query_norm=parameters.norm(f"{prefix}_q_norm.weight", size) if head_norms else None,
            key_norm=parameters.norm(f"{prefix}_k_norm.weight", size) if head_norms else None,
            window=config.windows[layer],
        )
        self.qkv_width, self.attended_width = sum(widths.values()), widths["q"]
        parameters.activation("qkv", self.qkv_width)
        parameters.activation("attended", self.attended_width)

    def __call__(self, batch: Batch) -> None:
        qkv = batch.activation("qkv", self.qkv_width)
        attended = batch.activation("attended", self.attended_width)
        batch.ops.linear(batch.hidden, self.qkv, qkv, norm=self.norm, bias=self.qkv_bias)
        batch.ops.attention(qkv, self.spec, batch.cache[self.layer], batch.step, attended)
        batch.ops.linear(attended, self.output, batch.hidden, bias=self.output_bias, accumulate=True)
