"""Gemma 3. It has sandwich norms and GeGLU, and its sliding layers and global layers each have their RoPE."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sluice.kernels.shapes import Glu
from sluice.specs import readers
from sluice.specs.blocks import Attention, Block, Mlp
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.readers import FULL_ATTENTION, SLIDING_ATTENTION
from sluice.specs.transforms import Layout, Mapped
from sluice.util.fields import Fields

PERIOD = 6  # Unless a file says otherwise, the last of so many layers has full attention.
LAYERS_OF_27B = 62
LONG_CONTEXT = 131_072
# Only Ollama's GGUFs have these keys.
OLLAMA_KEYS = ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base")

SANDWICH_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def for_layers(stated: Fields, *, sliding: bool) -> Fields:
    """Spell the settings as if all layers were of one kind. A RoPE that names no kind is the global one."""
    ropes = stated.section("rope_parameters")
    if FULL_ATTENTION in ropes or SLIDING_ATTENTION in ropes:
        rope = ropes.section(SLIDING_ATTENTION if sliding else FULL_ATTENTION).values
    else:
        rope = {} if sliding else ropes.values
    if sliding:
        own: dict[str, Any] = {"rope_theta": stated.number("rope_local_base_freq", 1e4)}
    else:
        rope = {**rope, **stated.section("rope_scaling").values}
        own = {"rope_theta": stated.number("rope_theta", 1e6), "sliding_window": 0}
    return stated.updated(own | {"rope_parameters": rope, "rope_scaling": None})


def attention(stated: Fields, scale: float) -> Attention:
    block = readers.sliding(stated, readers.attention(stated))
    return replace(block, scale=scale, head_norms=True, post_norm=stated.number("rms_norm_eps"))


def mlp(stated: Fields) -> Mlp:
    return replace(readers.mlp(stated), glu=Glu.GEGLU, post_norm=stated.number("rms_norm_eps"))


def decoder(stated: Fields, layer: Callable[[int], Sequence[Block]]) -> ModelConfig:
    """Gemma names its activation in a key of its own, and ignores the usual one."""
    stated.only("hidden_activation", "gelu_pytorch_tanh")
    config = readers.decoder(for_layers(stated, sliding=False).updated({"hidden_act": None}), layer)
    return replace(config, embedding_scale=config.hidden_size**0.5, logit_cap=readers.logit_cap(stated))


def _configure(stated: Fields) -> ModelConfig:
    period, scale = stated.integer("sliding_window_pattern", PERIOD), stated.number("query_pre_attn_scalar")
    slides = readers.layers_of_type(stated, SLIDING_ATTENTION, lambda layer: (layer + 1) % period > 0)
    kinds = {each: attention(for_layers(stated, sliding=each), scale**-0.5) for each in set(slides)}
    return decoder(stated, lambda layer: (kinds[slides[layer]], mlp(stated)))


def _implied(stated: Fields) -> dict[str, Any]:
    """No key gives the scale of scores, which is unusual in 27B alone."""
    width = stated.integer("embedding_length") // stated.integer("attention.head_count")
    if readers.gguf_layer_count(stated) != LAYERS_OF_27B:
        width = stated.integer("attention.key_length", width)
    implied = readers.gguf_windows(stated, PERIOD if stated.get("attention.sliding_window") else 1)
    return implied | {"query_pre_attn_scalar": width} | _from_ollama(stated)


def _from_ollama(stated: Fields) -> dict[str, Any]:
    """Ollama leaves out the norms' epsilon, and the scaling of RoPE that 4B, 12B and 27B have."""
    if not any(key in stated for key in OLLAMA_KEYS):
        return {}
    rope: dict[str, Any] = {"rope_theta": stated.get("rope.global.freq_base") or stated.get("rope.freq_base")}
    is_long = "vision.block_count" in stated or stated.integer("context_length") >= LONG_CONTEXT
    if is_long and "rope.scaling.type" not in stated:
        rope |= {"rope_type": "linear", "factor": stated.number("rope.scaling.factor", 8)}
    return {
        "rope_parameters": rope,
        "rope_local_base_freq": stated.get("rope.local.freq_base") or stated.get("rope.freq_base_swa"),
        "rms_norm_eps": stated.number("attention.layer_norm_rms_epsilon", 1e-6),
    }


def written(config: ModelConfig) -> dict[str, Any]:
    stated = readers.written_windows(config)
    for block in config.blocks(Attention):
        stated["rope.freq_base_swa" if block.window else "rope.freq_base"] = block.rope.theta
    return stated | ({"final_logit_softcapping": config.logit_cap} if config.logit_cap else {})


GEMMA3 = Family(
    model_types=("gemma3_text", "gemma3"),
    configure=_configure,
    defaults={
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": LONG_CONTEXT, "sliding_window": 4096, "tie_word_embeddings": True,
    },
    tensor_names=SANDWICH_NORMS,
    layout=Layout(Mapped(lambda name: name.endswith("norm.weight"), lambda x: 1 + x, lambda x: x - 1)),
    gguf=Gguf(
        names={"gemma3": None},
        keys={
            "rope_local_base_freq": "rope.freq_base_swa",
            "final_logit_softcapping": "final_logit_softcapping",
            "hidden_activation": "hidden_activation",
        },
        implied=_implied,
        written=written,
        implemented=(readers.WINDOW_PATTERN,),
    ),
    tiny=tiny(
        96, 2, 1, 64, num_hidden_layers=6, intermediate_size=160, query_pre_attn_scalar=64, sliding_window=48,
        tie_word_embeddings=True, pad_token_id=None,
        rope_parameters={
            FULL_ATTENTION: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
            SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": 1e3},
        },
    ),
)  # fmt: skip
