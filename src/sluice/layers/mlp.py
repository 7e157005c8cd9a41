"""The SwiGLU feed-forward block, added to the residual stream."""

from sluice.checkpoint.config import ModelConfig
from sluice.layers.batch import Batch
from sluice.layers.parameters import Parameters


class Mlp:
    def __init__(self, parameters: Parameters, config: ModelConfig, layer: int) -> None:
        hidden, width, prefix = config.hidden_size, config.ffn_size, f"blk.{layer}.ffn"
        self.norm = parameters.norm(f"{prefix}_norm.weight", hidden)
        self.gate, self.up = parameters.product(
            hidden, {f"{prefix}_gate.weight": width, f"{prefix}_up.weight": width}
        )
        self.down = parameters.product(width, {f"{prefix}_down.weight": hidden})
        parameters.activation("gated", width)

    def __call__(self, batch: Batch) -> None:
        gated = batch.activation("gated", self.gate.rows)
        batch.ops.gated_linear(batch.hidden, self.gate, self.up, gated, norm=self.norm)
        batch.ops.linear(gated, self.down, batch.hidden, accumulate=True)
