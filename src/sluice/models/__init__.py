"""One short file an architecture."""

from sluice.checkpoint.config import ModelConfig
from sluice.layers.parameters import Parameters
from sluice.models import llama
from sluice.models.decoder import Decoder

_BUILDERS = {"llama": llama.build, "mistral": llama.build, "qwen2": llama.build, "qwen3": llama.build}


def build_model(parameters: Parameters, config: ModelConfig, context: int) -> Decoder:
    model = _BUILDERS[config.architecture](parameters, config, context)
    parameters.check_all_used()
    return model
