"""Granite 4.0-H, dense or with experts. Most layers have Mamba-2, and the rest attention without RoPE."""

from dataclasses import replace
from typing import Any

from sluice.models import granite
from sluice.specs import mamba, readers
from sluice.specs.blocks import Attention, Block, Mamba, Mlp, Moe
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, tiny
from sluice.specs.transforms import FUSED_GATE_UP, Fused, Layout, Renamed
from sluice.util.fields import Fields

KINDS = {"mamba": True, "linear_attention": True, "attention": False, readers.FULL_ATTENTION: False}


def _feed_forward(stated: Fields) -> Block:
    if not stated.integer("num_local_experts", 0, low=0):
        return Mlp(stated.integer("shared_intermediate_size"))
    shape = readers.experts(stated, "num_local_experts", "intermediate_size")
    return Moe(replace(shape, shared_width=stated.integer("shared_intermediate_size")))


def _mamba(stated: Fields) -> Mamba:
    stated.only("mamba_proj_bias", False)
    stated.only("mamba_conv_bias", True)
    if stated.get("mamba_d_head") in ("auto", None):
        width = stated.integer("mamba_expand", 2) * stated.integer("hidden_size")
        stated = stated.updated({"mamba_d_head": width // stated.integer("mamba_n_heads")})
    keys = ("mamba_n_heads", "mamba_n_groups", "mamba_d_head", "mamba_d_state", "mamba_d_conv")
    return mamba.read(stated, *keys)


def _configure(stated: Fields) -> ModelConfig:
    """Granite 4.0 also spells its plain models so, with RoPE and no Mamba layer. They are Granites."""
    recurrent = [KINDS[kind] for kind in readers.layer_kinds(stated, "layer_types", KINDS)]
    stated.only("position_embedding_type", "rope", "nope")
    turns, feed_forward = stated.get("position_embedding_type") == "rope", _feed_forward(stated)
    attention = readers.attention(stated) if turns else readers.attention_without_rope(stated)
    config = granite.with_factors(
        stated, lambda layer: (_mamba(stated) if recurrent[layer] else attention, feed_forward)
    )
    is_plain = turns and not any(recurrent) and isinstance(feed_forward, Mlp)
    return replace(config, architecture=granite.GRANITE.name) if is_plain else config


def _implied(stated: Fields) -> dict[str, Any]:
    attends = readers.gguf_layers_with(stated, readers.KV_HEADS)
    shared = "expert_shared_feed_forward_length" if stated.get("expert_count") else "feed_forward_length"
    return {
        "layer_types": ["attention" if each else "mamba" for each in attends],
        "position_embedding_type": "rope" if stated.flag("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": stated.integer(shared),
        "mamba_d_head": None if all(attends) else mamba.gguf_head_size(stated),
    }


def _written(config: ModelConfig) -> dict[str, Any]:
    stated = mamba.written(config) | readers.written_kv_heads(config)
    stated["rope.scaling.finetuned"] = any(block.rope.frequencies for block in config.blocks(Attention))
    moe = config.first(Moe)
    return stated | ({"expert_shared_feed_forward_length": moe.shape.shared_width} if moe else {})


def _shared_expert(block: Moe) -> list[tuple[str, int]]:
    return [("ffn_gate_shexp", block.shape.shared_width), ("ffn_up_shexp", block.shape.shared_width)]


GRANITE_HYBRID = Family(
    model_types=("granitemoehybrid",),
    configure=_configure,
    defaults={
        **granite.GRANITE.defaults, "num_local_experts": 8, "mamba_n_heads": 128, "mamba_n_groups": 1,
        "mamba_d_state": 256, "mamba_d_conv": 4,
    },
    tensor_names={
        **granite.GRANITE_MOE.tensor_names,
        "shared_mlp.input_linear": "ffn_up",
        "shared_mlp.output_linear": "ffn_down",
        **mamba.tensor_names("mamba"),
    },
    layout=Layout(
        FUSED_GATE_UP, Fused("ffn_up", Moe, _shared_expert),
        Renamed("ffn_down.weight", "ffn_down_shexp.weight", Moe), mamba.SAFETENSORS,
    ),
    gguf=replace(
        granite.GRANITE.gguf,
        names={"granitehybrid": None},
        keys={
            **granite.GRANITE.gguf.keys, "mamba_n_heads": mamba.HEADS, "mamba_n_groups": mamba.GROUPS,
            "mamba_d_state": mamba.STATE_SIZE, "mamba_d_conv": mamba.TAPS,
        },
        implied=_implied,
        written=_written,
        layout=Layout(granite.GRANITE.gguf.layout, mamba.GGUF),
    ),
    tiny=tiny(
        128, 4, 2, 32, num_hidden_layers=3, layer_types=["mamba", "attention", "mamba"], intermediate_size=64,
        shared_intermediate_size=96, num_local_experts=6, num_experts_per_tok=2, mamba_n_heads=8,
        mamba_d_head=32, mamba_d_state=128, mamba_chunk_size=32, position_embedding_type="nope",
        tie_word_embeddings=True, attention_multiplier=0.125, embedding_multiplier=3.0,
        residual_multiplier=0.4, logits_scaling=2.0,
    ),
)  # fmt: skip
