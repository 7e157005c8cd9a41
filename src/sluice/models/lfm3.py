"""LFM3, which adds sliding layers, sandwich norms and a gate for each attention head to LFM2."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from sluice.models import gemma3, lfm2
from sluice.models.lfm2 import CONVOLUTION
from sluice.specs import readers
from sluice.specs.blocks import Attention, Block
from sluice.specs.config import ModelConfig
from sluice.specs.family import Gguf, tiny
from sluice.specs.readers import FULL_ATTENTION, SLIDING_ATTENTION
from sluice.util.fields import Fields

ROPES = {
    FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
    SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": 1e4},
}


def _configure(stated: Fields) -> ModelConfig:
    stated = stated.updated({"rope_parameters": stated.get("rope_parameters") or ROPES})
    kinds = readers.layer_kinds(stated, "layer_types", (CONVOLUTION, *ROPES))
    post_norm = stated.number("rms_norm_eps") if stated.flag("use_sandwich_norm", True) else 0.0
    mlp, gates = replace(readers.mlp(stated), post_norm=post_norm), stated.flag("use_attention_gate", True)

    def mixer(kind: str) -> Block:
        if kind == CONVOLUTION:
            return replace(lfm2.convolution(stated), post_norm=post_norm)
        attention = readers.proportional(gemma3.for_layers(stated, sliding=kind == SLIDING_ATTENTION))
        return replace(attention, head_norms=True, head_gates=gates, post_norm=post_norm)

    mixers = {kind: mixer(kind) for kind in set(kinds)}
    return readers.decoder(gemma3.for_layers(stated, sliding=False), lambda n: (mixers[kinds[n]], mlp))


def _implied(stated: Fields) -> dict[str, Any]:
    kinds = readers.gguf_windows(stated, 1)["layer_types"]
    attends = readers.gguf_layers_with(stated, readers.KV_HEADS)
    return {"layer_types": [kind if own else CONVOLUTION for kind, own in zip(kinds, attends, strict=True)]}


def _shown(tensors: Container[str]) -> dict[str, Any]:
    return {"use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors}


def _written(config: ModelConfig) -> dict[str, Any]:
    sliding = {layer for layer, block in config.numbered(Attention) if block.window}
    pattern = [layer in sliding for layer in range(len(config.layers))]
    stated = lfm2.written(config) | gemma3.written(config) | {readers.WINDOW_PATTERN: pattern}
    return stated | {"rope.dimension_count": config.blocks(Attention)[0].head_size}


LFM3 = replace(
    lfm2.DENSE,
    model_types=("lfm3",),
    configure=_configure,
    defaults={**lfm2.DENSE.defaults, "conv_L_cache": 7, "head_dim": 128, "sliding_window": 256},
    own_keys=lfm2.MOE.own_keys,
    tensor_names={
        **lfm2.DENSE.tensor_names,
        **dict.fromkeys(("self_attn.gate_proj", "self_attn.g_proj"), "attn_gate"),
        "post_operator_norm": "post_attention_norm",
        "post_ffn_norm": "post_ffw_norm",
    },
    gguf=Gguf(
        names={"lfm3": None},
        keys={**lfm2.DENSE.gguf.keys, "rope_local_base_freq": "rope.freq_base_swa"},
        implied=_implied,
        written=_written,
        implemented=(readers.WINDOW_PATTERN,),
        shown=_shown,
        global_divisors=True,
        optional_tensors=("rope_freqs.weight",),
    ),
    tiny=tiny(
        96, 3, 1, 64, num_hidden_layers=4, intermediate_size=128, sliding_window=48, rope_parameters=ROPES,
        layer_types=[CONVOLUTION, FULL_ATTENTION, CONVOLUTION, SLIDING_ATTENTION], tie_word_embeddings=True,
        pad_token_id=None,
    ),
)  # fmt: skip
