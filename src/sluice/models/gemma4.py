"""Gemma 4. E2B and E4B have per-layer embeddings and share KV caches, and 26B-A4B has experts.

Global layers have wider heads, of which RoPE turns a quarter. From 12B up, their keys also serve as values.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from sluice.kernels.shapes import ExpertShape, Glu
from sluice.models import gemma3
from sluice.specs import readers
from sluice.specs.blocks import Attention, Block, Mlp, MlpAndMoe, PerLayerInput
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.readers import FULL_ATTENTION, SLIDING_ATTENTION
from sluice.specs.transforms import FUSED_QKV, Accepted, Renamed, SpareKeysAndValues
from sluice.util.fields import Fields

ROPES = {
    FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": 1e4},
}
# Layers may differ in these. A GGUF lists the first two by layer, and states the others for each kind.
LISTED = {"num_key_value_heads": "attention.head_count_kv", "intermediate_size": "feed_forward_length"}
BY_KIND = {"head_dim": "attention.key_length", "rotary_dim": "rope.dimension_count"}


def _own_settings(stated: Fields, slides: list[bool]) -> dict[int, dict[str, Any]]:
    """Return what differs in each layer. Older configs have keys for the global layers instead."""
    if "per_layer_config" not in stated:
        own = {"head_dim": readers.even_size(stated, "global_head_dim", 512)}
        if stated.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in stated:
            own["num_key_value_heads"] = stated.integer("num_global_key_value_heads")
        return {layer: own for layer, sliding in enumerate(slides) if not sliding}
    layers = stated.section("per_layer_config")
    for key in layers.values:
        if not (
            key.isdecimal() and len(key) < 9 and layers.section(key).values.keys() <= {*LISTED, *BY_KIND}
        ):
            raise stated.unsupported("per_layer_config", "choose a model whose layers differ only in size")
    return {int(key): dict(layers.section(key).values) for key in layers.values}


def _attention(stated: Fields, *, sliding: bool) -> Attention:
    return replace(
        readers.proportional(gemma3.for_layers(stated, sliding=sliding)),
        scale=1.0,
        head_norms=True,
        post_norm=stated.number("rms_norm_eps"),
        value_norm=True,
        keys_as_values=not sliding and stated.flag("attention_k_eq_v", False),
    )


def _feed_forward(stated: Fields, widening: int) -> list[Block]:
    per_layer, mlp = stated.integer("hidden_size_per_layer_input", 0, low=0), gemma3.mlp(stated)
    mlp = replace(mlp, width=mlp.width * widening, scaled=not per_layer)
    blocks: list[Block] = [mlp]
    if stated.flag("enable_moe_block", False):
        count = stated.integer("num_experts")
        width = stated.integer("moe_intermediate_size", stated.integer("expert_intermediate_size", 0) or None)
        shape = ExpertShape(count, stated.integer("top_k_experts", high=count), width)
        blocks = [MlpAndMoe(shape, glu=Glu.GEGLU, mlp=mlp)]
    if per_layer:
        stated.only("vocab_size_per_layer_input", stated.integer("vocab_size"))
        blocks.append(PerLayerInput(per_layer, mlp.post_norm, scaled=True))
    return blocks


def _configure(stated: Fields) -> ModelConfig:
    stated.only("use_bidirectional_attention", "vision", False)  # Only an image's tokens see later ones.
    stated.only("attention_bias", False)
    stated = stated.updated({"rope_parameters": stated.get("rope_parameters") or ROPES})
    count = readers.layer_count(stated)
    usual = [layer % gemma3.PERIOD > 0 and layer < count for layer in range(1, count + 1)]
    slides = readers.layers_of_type(stated, SLIDING_ATTENTION, usual.__getitem__)
    cached = count - stated.integer("num_kv_shared_layers", 0, low=0, high=count - 1)
    sources = {sliding: layer for layer, sliding in enumerate(slides[:cached])}
    if sources.keys() != set(slides):
        raise stated.unsupported(
            "num_kv_shared_layers", "choose a model with a KV cache for each kind of layer"
        )
    own = _own_settings(stated, slides)

    def layer(number: int) -> list[Block]:
        source = sources[slides[number]] if number >= cached else None
        sizes = own.get(number if source is None else source, {})
        attention = replace(_attention(stated.updated(sizes), sliding=slides[number]), kv_source=source)
        doubled = source is not None and stated.flag("use_double_wide_mlp", False)
        return [attention, *_feed_forward(stated.updated(own.get(number, {})), 2 if doubled else 1)]

    return gemma3.decoder(stated, layer)


def _implied(stated: Fields) -> dict[str, Any]:
    implied = readers.gguf_windows(stated, gemma3.PERIOD)
    suffixes = ["_swa" if kind == SLIDING_ATTENTION else "" for kind in implied["layer_types"]]
    layers = [{name: stated.get(key + suffix) for name, key in BY_KIND.items()} for suffix in suffixes]
    for name, key in LISTED.items():
        if type(stated.get(key)) is list:
            if len(stated.get(key)) != len(layers):
                raise stated.invalid(key, f"a number for each of {len(layers)} layers")
            layers = [own | {name: size} for own, size in zip(layers, stated.get(key), strict=True)]
    own = {str(number): sizes for number, sizes in enumerate(layers)}
    return implied | {"per_layer_config": own, "enable_moe_block": bool(stated.get("expert_count"))}


def _shown(tensors: Container[str]) -> dict[str, Any]:
    """A layer whose keys serve as values has no matrix for the values."""
    layers = (f"blk.{layer}.attn" for layer in range(readers.MAX_LAYERS))
    return {
        "attention_k_eq_v": any(f"{n}_k.weight" in tensors and f"{n}_v.weight" not in tensors for n in layers)
    }


def _written(config: ModelConfig) -> dict[str, Any]:
    attentions, per_layer = config.blocks(Attention), config.first(PerLayerInput)
    mlps = config.blocks(Mlp) or [block.mlp for block in config.blocks(MlpAndMoe)]
    stated = gemma3.written(config) | {
        "attention.head_count_kv": [block.kv_heads for block in attentions],
        "feed_forward_length": [mlp.width for mlp in mlps],
        "attention.shared_kv_layers": sum(block.kv_source is not None for block in attentions),
        "embedding_length_per_layer_input": per_layer.width if per_layer else 0,
    }
    for block in attentions:
        keys = (*BY_KIND.values(), "attention.value_length")
        stated |= {key + ("_swa" if block.window else ""): block.head_size for key in keys}
    return stated


GEMMA4 = Family(
    model_types=("gemma4_text", "gemma4"),
    configure=_configure,
    defaults={
        **gemma3.GEMMA3.defaults, "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    },
    implemented=("per_layer_config", "use_bidirectional_attention"),
    tensor_names={
        **gemma3.SANDWICH_NORMS,
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_proj": "ffn_gate",
        "experts.up_proj": "ffn_up",
        "experts.down_proj": "ffn_down",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
    layout=SpareKeysAndValues(),
    gguf=Gguf(
        names={"gemma4": None},
        keys={
            **gemma3.GEMMA3.gguf.keys,
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "hidden_size_per_layer_input": "embedding_length_per_layer_input",
            "top_k_experts": "expert_used_count",
        },
        implied=_implied,
        written=_written,
        implemented=(readers.WINDOW_PATTERN, *LISTED.values()),
        shown=_shown,
        own_scales=("ffn_gate_inp.scale", "ffn_down_exps.scale"),
        global_divisors=True,
        layout=Accepted(
            FUSED_QKV, SpareKeysAndValues(),
            Renamed("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"),  # That spelling is Ollama's.
        ),
        optional_tensors=("rope_freqs.weight",),
    ),
    tiny=tiny(
        96, 2, 1, 64, num_hidden_layers=5, intermediate_size=96, global_head_dim=128, sliding_window=48,
        layer_types=readers.layer_types(SLIDING_ATTENTION, (True, True, False, True, False)),
        num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=32,
        final_logit_softcapping=12.0, tie_word_embeddings=True, pad_token_id=None, rope_parameters=ROPES,
    ),
)  # fmt: skip

# This is 12B, whose text model differs only in its defaults. Its GGUF opens as the family above.
UNIFIED = replace(
    GEMMA4,
    model_types=("gemma4_unified_text", "gemma4_unified"),
    defaults={
        **GEMMA4.defaults, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    },
    gguf=replace(GEMMA4.gguf, names={"gemma4": lambda stated: False}),
    tiny=tiny(
        128, 2, 2, 256, intermediate_size=160, global_head_dim=512, num_global_key_value_heads=1,
        attention_k_eq_v=True, sliding_window=48, final_logit_softcapping=12.0, tie_word_embeddings=True,
        pad_token_id=None, rope_parameters=ROPES,
    ),
)  # fmt: skip
