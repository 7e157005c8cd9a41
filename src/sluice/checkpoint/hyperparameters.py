"""A `ModelConfig` and sampling defaults from config.json, or from the same facts under their GGUF keys."""

import math
from dataclasses import replace

from sluice.checkpoint.config import ModelConfig
from sluice.checkpoint.fields import Fields
from sluice.checkpoint.rope import MAX_CONTEXT, rope_config, scaled_context

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral is written as llama
MAX_LAYERS = 4096
MAX_HEAD_SIZE = 4096

DENSE_ONLY = "choose a model without experts"
LAYER_TYPES = ("full_attention", "sliding_attention")

# Hugging Face's name, then GGUF's.
ROPE_KEYS = {
    "rope_theta": "freq_base",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "attention_factor": "scaling.yarn_attn_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def config_from_json(stated: Fields) -> ModelConfig:
    architecture = _architecture(stated, "model_type", ARCHITECTURES)
    if "quantization_config" in stated:
        raise stated.unsupported("quantization_config", "use the unquantized model with -q, or its GGUF")
    for key in ("num_experts", "num_local_experts"):
        if stated.get(key):
            raise stated.unsupported(key, DENSE_ONLY)
    stated.only("hidden_act", "silu", "swish")
    stated.only("mlp_bias", False)

    layers, hidden = stated.integer("num_hidden_layers", high=MAX_LAYERS), stated.integer("hidden_size")
    heads, kv_heads = _heads(stated, "num_attention_heads", "num_key_value_heads")
    head_size = _head_size(stated, "head_dim", 128 if architecture == "qwen3" else hidden // heads)
    context = stated.integer("max_position_embeddings", 2048, high=MAX_CONTEXT)
    rope = _rope_from_json(stated, context)
    return ModelConfig(
        architecture=architecture,
        layers=layers,
        hidden_size=hidden,
        ffn_size=stated.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=stated.integer("vocab_size"),
        max_context=scaled_context(rope, context),
        norm_epsilon=stated.number("rms_norm_eps", 1e-6),
        rope=rope_config(rope, head_size),
        windows=_windows_from_json(stated, architecture, layers),
    )


def gguf_architecture(metadata: Fields) -> str:
    return _architecture(metadata, "general.architecture", GGUF_ARCHITECTURES)


def config_from_gguf(metadata: Fields, vocabulary: int) -> ModelConfig:
    architecture = gguf_architecture(metadata)
    stated = metadata.under(architecture)
    if stated.get("expert_count"):
        raise stated.unsupported("expert_count", DENSE_ONLY)
    stated.only("attention.causal", True)

    layers, hidden = stated.integer("block_count", high=MAX_LAYERS), stated.integer("embedding_length")
    heads, kv_heads = _heads(stated, "attention.head_count", "attention.head_count_kv")
    head_size = _head_size(stated, "attention.key_length", hidden // heads)
    stated.only("attention.value_length", head_size)
    stated.only("rope.dimension_count", head_size)
    context = stated.integer("context_length", high=MAX_CONTEXT)
    rope = _rope_from_gguf(stated.under("rope"), context)
    window = stated.integer("attention.sliding_window", 0, low=0) if architecture == "llama" else 0
    config = ModelConfig(
        architecture=architecture,
        layers=layers,
        hidden_size=hidden,
        ffn_size=stated.integer("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        max_context=scaled_context(rope, context),
        norm_epsilon=stated.number("attention.layer_norm_rms_epsilon"),
        rope=rope_config(rope, head_size),
        windows=(window,) * layers,
    )
    magnitude = config.rope.magnitude * stated.number("rope.scaling.attn_factor", 1)
    return replace(config, rope=replace(config.rope, magnitude=magnitude))


def sampling_from_json(generation: Fields) -> dict[str, float]:
    return {name: _setting(generation, name) for name in SAMPLING_KEYS if name in generation}


def sampling_from_gguf(metadata: Fields) -> dict[str, float]:
    stated = metadata.under("general.sampling")
    return {name: _setting(stated, key) for name, key in SAMPLING_KEYS.items() if key in stated}


def _setting(stated: Fields, key: str) -> float:
    """Some models switch a setting off with -1, and GGUF's float32 turns 0.6 into 0.60000002."""
    value = max(round(stated.number(key, above=-math.inf), 6), 0.0)
    return int(value) if key == "top_k" else value


def _architecture(stated: Fields, key: str, known: tuple[str, ...]) -> str:
    if stated.text(key) not in known:
        raise stated.unsupported(
            key, f"choose a model of one of the architectures {', '.join(ARCHITECTURES)}"
        )
    return stated.text(key)


def _heads(stated: Fields, query_key: str, kv_key: str) -> tuple[int, int]:
    heads = stated.integer(query_key)
    kv_heads = stated.integer(kv_key, heads)
    if heads % kv_heads:
        raise stated.invalid(kv_key, f"a divisor of the {heads} query heads")
    return heads, kv_heads


def _head_size(stated: Fields, key: str, default: int) -> int:
    size = stated.integer(key, default)
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise stated.invalid(key, f"an even head size up to {MAX_HEAD_SIZE}, not {size}")
    return size


def _rope_from_json(stated: Fields, context: int) -> Fields:
    """Newer files have `rope_parameters`; older ones have `rope_scaling` beside top-level keys."""
    nested = stated.section("rope_scaling" if stated.get("rope_scaling") else "rope_parameters")
    if any(kind in nested for kind in LAYER_TYPES):
        raise stated.unsupported("rope_parameters", "choose a model whose layers share one RoPE")
    defaults = {key: stated.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    defaults |= {"rope_type": nested.get("type"), "original_max_position_embeddings": context}
    return Fields(stated.source, defaults | {key: nested.get(key) for key in nested.values if key in nested})


def _rope_from_gguf(stated: Fields, context: int) -> Fields:
    stated.only("scaling.yarn_ext_factor", 1, -1)
    stated.only("scaling.yarn_log_multiplier", 0)
    values = {"factor": stated.get("scale_linear"), "original_max_position_embeddings": context}
    values |= {name: stated.get(key) for name, key in ROPE_KEYS.items() if stated.get(key)}
    if stated.number("scaling.yarn_attn_factor", 1, above=-math.inf) < 1:
        # The converter also files `attn_factor` here, a damping that transformers and llama.cpp ignore.
        values.pop("attention_factor", None)
    kind = stated.text("scaling.type", "linear" if values["factor"] else "none")
    return Fields(stated.source, values | {"rope_type": "default" if kind == "none" else kind})


def _windows_from_json(stated: Fields, architecture: str, layers: int) -> tuple[int, ...]:
    sliding = architecture == "mistral" or (
        architecture != "llama" and stated.flag("use_sliding_window", False)
    )
    if not sliding:
        return (0,) * layers
    unstated = 0 if "sliding_window" in stated.values else 4096  # null means none; absent, the class default
    window = stated.integer("sliding_window", unstated, low=0, high=MAX_CONTEXT)
    first = 0 if architecture == "mistral" else stated.integer("max_window_layers", 28, low=0)
    kinds = stated.array("layer_types", str, [LAYER_TYPES[layer >= first] for layer in range(layers)])
    if len(kinds) != layers or not set(kinds) <= set(LAYER_TYPES):
        raise stated.invalid("layer_types", f"{' or '.join(LAYER_TYPES)} for each of {layers} layers")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
