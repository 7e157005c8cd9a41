"""Muse Glimmer. It has gated attention and sandwich norms, and its global layers have no RoPE."""

from dataclasses import replace
from typing import Any

from sluice.models import gemma3
from sluice.specs import readers
from sluice.specs.blocks import Attention, Block
from sluice.specs.config import OUTPUT, ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.rope import DEFAULT_THETA, Rope
from sluice.specs.transforms import Accepted, Fused, InterleavedRope, Layout, Mapped
from sluice.util.fields import Fields

PERIOD = 4  # Unless a file says otherwise, one of so many layers is global.


def _configure(stated: Fields) -> ModelConfig:
    stated.only("hidden_activation", "silu", "swish")
    count, epsilon = readers.layer_count(stated), stated.number("post_norm_eps", 1e-8)
    full = replace(readers.attention(stated), head_norms=True, gated=True, post_norm=epsilon)
    mlp = replace(readers.mlp(stated), post_norm=epsilon)
    local = [(count - 1 - layer) % PERIOD > 0 for layer in range(count)]
    slides = readers.layers_of_type(stated, readers.SLIDING_ATTENTION, local.__getitem__)
    turns = _rope_layers(stated, full.rope.theta, local)

    def layer(number: int) -> tuple[Block, ...]:
        attention = full if turns[number] else replace(full, rope=Rope(()))
        return readers.sliding(stated, attention) if slides[number] else attention, mlp

    divisor, cap = 1 / stated.number("output_multiplier"), readers.logit_cap(stated)
    return replace(readers.decoder(stated, layer), embedding_norm=True, logit_divisor=divisor, logit_cap=cap)


def _rope_layers(stated: Fields, theta: float, unstated: list[bool]) -> list[bool]:
    """Say of each layer whether it has RoPE."""
    thetas = stated.get("layer_rope_theta")
    if thetas is None:
        return unstated
    if type(thetas) is not list or len(thetas) != len(unstated) or any(n not in (0, theta) for n in thetas):
        raise stated.unsupported("layer_rope_theta", f"choose a model with 0 or {theta:g} for each layer")
    return list(map(bool, thetas))


def _head_norms(stated: Fields) -> dict[str, float]:
    """The norms of queries and keys have no weights, but queries are then multiplied by a number."""
    return {"attn_q_norm.weight": stated.number("qk_scale_factor", 3.87), "attn_k_norm.weight": 1.0}


def _implied(stated: Fields) -> dict[str, Any]:
    """In a GGUF, just the sliding layers have RoPE."""
    theta, implied = stated.number("rope.freq_base", DEFAULT_THETA), readers.gguf_windows(stated, PERIOD)
    stated.only("rope.freq_base_swa", theta)
    thetas = [theta if kind == readers.SLIDING_ATTENTION else 0 for kind in implied["layer_types"]]
    return implied | {"layer_rope_theta": thetas}


def _written(config: ModelConfig) -> dict[str, Any]:
    stated = {"logit_scale": 1 / config.logit_divisor, "final_logit_softcapping": config.logit_cap}
    for block in config.blocks(Attention):
        if block.rope.frequencies:
            stated |= {"rope.freq_base": block.rope.theta, "rope.dimension_count": block.head_size}
    return readers.written_windows(config) | stated


def _qkv(block: Attention) -> list[tuple[str, int]]:
    return [("attn_q", block.query_width), ("attn_k", block.key_width), ("attn_v", block.key_width)]


def _is_offset(name: str) -> bool:
    return name.endswith(tuple(f".{norm}.weight" for norm in ("attn_norm", *gemma3.SANDWICH_NORMS.values())))


MUSE_GLIMMER = Family(
    model_types=("muse_glimmer_text", "muse_glimmer"),
    configure=_configure,
    defaults={
        "vocab_size": 202_048, "hidden_size": 6656, "intermediate_size": 19_968, "num_hidden_layers": 52,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 2048,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "final_logit_softcapping": 20.0,
        "output_multiplier": 26**-0.5,
    },
    tensor_names={**gemma3.SANDWICH_NORMS, "self_attn.gate_proj": "attn_gate"},
    layout=Layout(Mapped(_is_offset, lambda x: 1 + x, lambda x: x - 1)),
    constants=_head_norms,
    gguf=Gguf(
        names={"muse-glimmer": None},
        keys={"output_multiplier": "logit_scale", "final_logit_softcapping": "final_logit_softcapping"},
        implied=_implied,
        written=_written,
        implemented=(readers.WINDOW_PATTERN,),
        layout=Layout(Accepted(Fused("attn_qkv", Attention, _qkv)), InterleavedRope()),
        required_tensors=(OUTPUT,),
    ),
    tiny=tiny(
        128, 4, 1, 64, num_hidden_layers=3, intermediate_size=224, sliding_window=48, qk_scale_factor=2.2,
        output_multiplier=0.4, final_logit_softcapping=12.0,
    ),
)  # fmt: skip
