"""Qwen2, Qwen3 and Qwen3-MoE. Qwen2 has biases on its queries, keys and values, and Qwen3 has head norms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sluice.specs import readers
from sluice.specs.blocks import Attention, Block, Moe
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.util.fields import Fields


def _dense(stated: Fields, *, head_norms: bool) -> ModelConfig:
    full, mlp = replace(readers.attention(stated), head_norms=head_norms), readers.mlp(stated)
    if not stated.flag("use_sliding_window", False):
        return readers.uniform(stated, full, mlp)
    first = stated.integer("max_window_layers", 28, low=0)
    slides = readers.layers_of_type(stated, readers.SLIDING_ATTENTION, lambda layer: layer >= first)
    return readers.decoder(
        stated, lambda layer: (readers.sliding(stated, full) if slides[layer] else full, mlp)
    )


def feed_forward(stated: Fields, shared_width: int = 0) -> Callable[[int], Block]:
    """Return the function that gives each layer of a Qwen with experts its MoE or its dense block."""
    step, dense = stated.integer("decoder_sparse_step", 1), set(stated.array("mlp_only_layers", int, []))
    shape = readers.experts(stated, "num_experts", "moe_intermediate_size")
    shape = replace(shape, shared_width=shared_width, normalize=stated.flag("norm_topk_prob", False))
    moe = Moe(shape, shared_gate=shared_width > 0)
    return lambda layer: readers.mlp(stated) if (layer + 1) % step or layer in dense else moe


def _moe(stated: Fields) -> ModelConfig:
    attention, second = replace(readers.attention(stated), head_norms=True), feed_forward(stated)
    if stated.flag("use_sliding_window", False):
        attention = readers.sliding(stated, attention)
    return readers.decoder(stated, lambda layer: (attention, second(layer)))


def rope_sections(config: ModelConfig) -> dict[str, Any]:
    """RoPE's pairs go to time, height and width in turn. For text, all three are the token's position."""
    pairs = max((len(block.rope.frequencies) for block in config.blocks(Attention)), default=0)
    return {"rope.dimension_sections": [*usual_sections(pairs), 0]}


def usual_sections(pairs: int) -> list[int]:
    """Qwen3-VL, which has 64 pairs, gives its last four to time."""
    return [24, 20, 20] if pairs == 64 else [len(range(axis, pairs, 3)) for axis in range(3)]


QWEN2 = Family(
    model_types=("qwen2",),
    configure=partial(_dense, head_norms=False),
    defaults={"sliding_window": 4096},
    biased=lambda stated: ("attn_q", "attn_k", "attn_v"),
    gguf=Gguf(names={"qwen2": None}, applies_scales=True),
    tiny=tiny(224, 7, 1, 32, intermediate_size=416, rope_parameters={"rope_theta": 100_000.0}),
)

QWEN3 = Family(
    model_types=("qwen3",),
    configure=partial(_dense, head_norms=True),
    defaults={"sliding_window": 4096, "head_dim": 128},
    gguf=Gguf(names={"qwen3": None}, applies_scales=True),
    tiny=tiny(256, 6, 3, 128, intermediate_size=768, num_hidden_layers=3, tie_word_embeddings=True),
)

QWEN3_MOE = Family(
    model_types=("qwen3_moe",),
    configure=_moe,
    defaults={"sliding_window": 4096},
    gguf=Gguf(
        names={"qwen3moe": None},
        implied=lambda stated: {"norm_topk_prob": stated.flag("norm_top_k_prob", True)},
        implemented=("norm_top_k_prob",),
        applies_scales=True,
    ),
    tiny=tiny(
        192, 6, 2, 64, intermediate_size=64, num_experts=10, num_experts_per_tok=4, moe_intermediate_size=96,
        norm_topk_prob=True,
    ),
)  # fmt: skip
