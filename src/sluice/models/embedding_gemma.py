"""EmbeddingGemma. It is Gemma 3 with two-way attention, whose windows reach half their length each way."""

from dataclasses import replace

from sluice.models.gemma3 import GEMMA3
from sluice.specs.blocks import Attention
from sluice.specs.encoders import EncoderConfig, EncoderFamily
from sluice.util.fields import Fields

TWO_WAY = "use_bidirectional_attention"


def _configure(stated: Fields) -> EncoderConfig:
    config = GEMMA3.configure(stated)
    two_way = config.mapped(Attention, lambda block: replace(block, causal=False, window=block.window // 2))
    return EncoderConfig(**vars(two_way))


EMBEDDING_GEMMA = EncoderFamily(
    model_types=("gemma3_text",),
    mark=lambda stated: stated.get(TWO_WAY),
    configure=_configure,
    defaults=GEMMA3.defaults,
    implemented=(TWO_WAY,),
    tensor_names=GEMMA3.tensor_names,
    layout=GEMMA3.layout,
    gguf=replace(
        GEMMA3.gguf,
        names={"gemma-embedding": None, "gemma3": lambda stated: stated.get("pooling_type")},  # Ollama's
        implemented=(*GEMMA3.gguf.implemented, "attention.causal"),
    ),
    tiny={**GEMMA3.tiny, TWO_WAY: True, "max_position_embeddings": 200, "rope_parameters": None},
)
