"""DeepSeek-V3 and Kimi K2: latent attention, then a few dense layers and many with experts."""

from sluice.checkpoint.config import ModelConfig
from sluice.layers.attention import rotary_table
from sluice.layers.latent_attention import LatentAttention
from sluice.layers.mixture import feed_forward
from sluice.layers.parameters import Parameters
from sluice.models.decoder import Layer


def build(parameters: Parameters, config: ModelConfig, context: int) -> list[Layer]:
    rotary = rotary_table(parameters, config.rope, context)
    return [
        (LatentAttention(parameters, config, index, rotary), feed_forward(parameters, config, index))
        for index in range(config.layers)
    ]
