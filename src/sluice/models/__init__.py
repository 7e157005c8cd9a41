"""One short file an architecture."""

from sluice.checkpoint.config import ModelConfig
from sluice.layers.parameters import Parameters
from sluice.models import deepseek, llama, qwen35
from sluice.models.decoder import Decoder, Layer

_BUILDERS = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "granitemoe"), llama.build
    ),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen35.build),
    "deepseek_v3": deepseek.build,
}


def build_layers(parameters: Parameters, config: ModelConfig, context: int) -> list[Layer]:
    return _BUILDERS[config.architecture](parameters, config, context)


def build_model(parameters: Parameters, config: ModelConfig, context: int) -> Decoder:
    model = Decoder(parameters, config, build_layers(parameters, config, context))
    parameters.check_all_used()
    return model
