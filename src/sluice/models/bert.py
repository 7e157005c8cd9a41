"""BERT and XLM-RoBERTa. They differ in their vocabularies, and in the row at which positions start."""

import re
from dataclasses import replace

from sluice.quant import views
from sluice.specs import readers
from sluice.specs.config import ModelConfig
from sluice.specs.encoders import (
    ATTENTION_NORM,
    CLASSIFIER,
    EMBEDDING_NORM,
    MLP_NORM,
    POOLER,
    POSITIONS,
    EncoderConfig,
    EncoderFamily,
    post_norm_encoder,
)
from sluice.specs.family import Gguf
from sluice.specs.rope import Rope
from sluice.specs.transforms import Accepted, Weights
from sluice.util.fields import Fields

EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": EMBEDDING_NORM,
}
# These are buffers, and the heads that only pretraining uses.
_UNUSED = re.compile(
    r"embeddings\.(position|token_type)_ids$|cls\.(predictions|seq_relationship)\.|lm_head\."
)
_RESPELLINGS = {
    r"^(bert|roberta)\.": "",
    r"^encoder\.layers?\.": "layers.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


def respelled(name: str) -> str | None:
    for pattern, usual in _RESPELLINGS.items():
        name = re.sub(pattern, usual, name)
    return None if _UNUSED.match(name) else name


def _configure(stated: Fields, unused_positions: int = 0) -> EncoderConfig:
    stated.only("hidden_act", "gelu")
    stated.only("position_embedding_type", "absolute")
    stated.only("is_decoder", False)
    config = post_norm_encoder(stated, replace(readers.attention(stated), rope=Rope(())), gated=False)
    positions = stated.integer("max_position_embeddings", low=unused_positions + 1) - unused_positions
    return replace(config, max_context=positions, positions=positions, unused_positions=unused_positions)


class _UnusedPositions(Accepted):
    def read(self, weights: Weights, config: ModelConfig) -> None:
        assert isinstance(config, EncoderConfig)
        sizes = config.unused_positions, config.positions
        if POSITIONS in weights and weights[POSITIONS].shape == (sum(sizes), config.hidden_size):
            weights[POSITIONS] = views.split(weights[POSITIONS], sizes)[1]


BERT = EncoderFamily(
    model_types=("bert",),
    configure=_configure,
    defaults={"max_position_embeddings": 512, "layer_norm_eps": 1e-12},
    respelled=respelled,
    tensor_names={
        **EMBEDDINGS,
        "embeddings.position_embeddings": "position_embd",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": ATTENTION_NORM,
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": MLP_NORM,
        **dict.fromkeys(("pooler.dense", "classifier.dense"), POOLER),
        **dict.fromkeys(("classifier", "classifier.out_proj"), CLASSIFIER),
    },
    biased=lambda stated: ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"),
    gguf=Gguf(
        names={"bert": None},
        keys={"layer_norm_eps": "attention.layer_norm_epsilon", "hidden_act": "hidden_activation"},
        implemented=("attention.causal",),
    ),
    tiny={
        "num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 3, "intermediate_size": 160,
        "max_position_embeddings": 200,
    },
)  # fmt: skip

# Its GGUFs are BERT's, as llama.cpp's converter drops the unused positions. Its classifier has no pooler.
XLM_ROBERTA = replace(
    BERT,
    model_types=("xlm-roberta",),
    configure=lambda stated: _configure(stated, 1 + stated.integer("pad_token_id", 1, low=0)),
    respelled=lambda name: None if "pooler." in name else respelled(name),
    layout=_UnusedPositions(),
    gguf=Gguf(names={}),
    tiny={**BERT.tiny, "type_vocab_size": 1},
)
