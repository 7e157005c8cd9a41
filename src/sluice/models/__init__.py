"""One short file an architecture."""

from collections.abc import Iterator

from sluice.checkpoint.config import ModelConfig
from sluice.layers.parameters import Parameters
from sluice.models import deepseek, llama, qwen35
from sluice.models.decoder import Block, Decoder, Layer

_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "granitemoe"), llama),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen35),
    "deepseek_v3": deepseek,
}


def build_blocks(parameters: Parameters, config: ModelConfig, context: int) -> Iterator[Block]:
    """Each layer's attention or DeltaNet, then its feed-forward block. None is loaded before its turn."""
    return _FAMILIES[config.architecture].blocks(parameters, config, context)


def build_layers(parameters: Parameters, config: ModelConfig, context: int) -> list[Layer]:
    return _FAMILIES[config.architecture].build(parameters, config, context)


def build_model(parameters: Parameters, config: ModelConfig, context: int) -> Decoder:
    model = Decoder(parameters, config, build_layers(parameters, config, context))
    parameters.check_all_used()
    return model
