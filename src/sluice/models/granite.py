"""Granite 3 and the dense Granite 4 models, which are Llama or Mixtral with four constant factors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sluice.models.llama import LLAMA
from sluice.specs import readers
from sluice.specs.blocks import Attention, Block, Moe
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, tiny
from sluice.specs.transforms import FUSED_GATE_UP, Accepted
from sluice.util.fields import Fields


def with_factors(stated: Fields, layer: Callable[[int], Sequence[Block]]) -> ModelConfig:
    scale = stated.number("attention_multiplier")
    return replace(
        readers.decoder(stated, layer).mapped(Attention, lambda block: replace(block, scale=scale)),
        embedding_scale=stated.number("embedding_multiplier", 1),
        residual_scale=stated.number("residual_multiplier", 1),
        logit_divisor=stated.number("logits_scaling", 1),
    )


def _granite(stated: Fields, feed_forward: Block) -> ModelConfig:
    blocks = readers.attention(stated), feed_forward
    return with_factors(stated, lambda layer: blocks)


def _moe(stated: Fields) -> ModelConfig:
    return _granite(stated, Moe(readers.experts(stated, "num_local_experts", "intermediate_size")))


def _implied(stated: Fields) -> dict[str, Any]:
    stated.only("rope.scaling.finetuned", True)  # Granite's files use this key to switch RoPE off.
    return {}


GRANITE_MOE = Family(
    model_types=("granitemoe",),
    configure=_moe,
    defaults={"attention_multiplier": 1},
    tensor_names={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        # transformers holds them under these names in memory, and can be asked to save them so.
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    },
    gguf=replace(
        LLAMA.gguf,
        names={"granitemoe": None},
        keys={
            "attention_multiplier": "attention.scale",
            "embedding_multiplier": "embedding_scale",
            "residual_multiplier": "residual_scale",
            "logits_scaling": "logit_scale",
        },
        implied=_implied,
        applies_scales=False,
    ),
    tiny=tiny(
        192, 6, 3, 32, intermediate_size=96, num_local_experts=9, num_experts_per_tok=3,
        tie_word_embeddings=True, attention_multiplier=0.125, embedding_multiplier=3.0,
        residual_multiplier=0.4, logits_scaling=2.0,
    ),
)  # fmt: skip

GRANITE = Family(
    model_types=("granite",),
    configure=lambda stated: _granite(stated, readers.mlp(stated)),
    defaults=GRANITE_MOE.defaults,
    tensor_names={
        **dict.fromkeys(("mlp.up_proj", "shared_mlp.input_linear"), "ffn_up"),  # Granite 3's, then 4's
        **dict.fromkeys(("mlp.down_proj", "shared_mlp.output_linear"), "ffn_down"),
    },
    layout=Accepted(FUSED_GATE_UP),
    gguf=replace(GRANITE_MOE.gguf, names={"granite": None}),
    tiny=tiny(
        256, 4, 2, 64, intermediate_size=320, tie_word_embeddings=True, attention_multiplier=0.09,
        embedding_multiplier=3.0, residual_multiplier=0.4, logits_scaling=2.0,
    ),
)  # fmt: skip
