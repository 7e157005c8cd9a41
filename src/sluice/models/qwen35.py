"""Qwen3.5 and 3.6, dense or with experts: DeltaNet layers, and gated attention in every few."""

from sluice.checkpoint.config import ModelConfig
from sluice.layers.attention import Attention, rotary_table
from sluice.layers.delta_net import DeltaNet
from sluice.layers.mixture import feed_forward
from sluice.layers.parameters import Parameters
from sluice.models.decoder import Layer


def build(parameters: Parameters, config: ModelConfig, context: int) -> list[Layer]:
    rotary = rotary_table(parameters, config.rope, context)
    return [
        (
            DeltaNet(parameters, config, index)
            if index in config.delta_layers
            else Attention(parameters, config, index, rotary, head_norms=True, gated=True),
            feed_forward(parameters, config, index, shared_gate=True),
        )
        for index in range(config.layers)
    ]
