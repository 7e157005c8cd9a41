"""Llama and the families that share its block: Mistral (windows), Qwen2 (biases), Qwen3 (head norms)."""

from sluice.checkpoint.config import ModelConfig
from sluice.layers.attention import Attention, rotary_table
from sluice.layers.mlp import Mlp
from sluice.layers.parameters import Parameters
from sluice.models.decoder import Decoder, Layer


def build(parameters: Parameters, config: ModelConfig, context: int) -> Decoder:
    rotary = rotary_table(parameters, config.rope, context)
    head_norms = config.architecture == "qwen3"
    layers: list[Layer] = [
        (Attention(parameters, config, index, rotary, head_norms=head_norms), Mlp(parameters, config, index))
        for index in range(config.layers)
    ]
    return Decoder(parameters, config, layers)
