"""Reads a DFlash draft's config in any of its spellings, and checks it against the target's shape."""

import math
from dataclasses import replace

from sluice.catalog.roles import MisplacedDraftError
from sluice.checkpoint.drafts.small_draft import differ_by_padding
from sluice.checkpoint.hyperparameters import GGUF_KEYS, rope_from_gguf
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.unimplemented import GGUF_NEUTRAL, refuse_unimplemented
from sluice.errors import ModelError
from sluice.specs import readers
from sluice.specs.blocks import Block
from sluice.specs.config import DFlashConfig, ModelConfig
from sluice.specs.readers import MAX_LAYERS, SLIDING_ATTENTION, layer_count
from sluice.util.fields import Fields

ARCHITECTURE = "dflash"
DEFAULT_BLOCK, MAX_BLOCK = 16, 1024
DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-6, "sliding_window": 4096}  # Qwen3's
SECOND_VERSION = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

# These map config.json's keys to GGUF's, which follow the architecture's name.
SHARED_KEYS = {
    "num_hidden_layers": "block_count",
    "vocab_size": "vocab_size",
    "is_causal": "attention.causal",
    "hidden_act": "hidden_activation",
    "attention_value_scale": "attention.value_scale",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
# These follow `dflash.` in every dialect, which is llama.cpp's architecture and comes after the others'.
OWN_KEYS = {
    "num_target_layers": "target.block_count",
    **{key: key for key in ("block_size", "mask_token_id", "target_layer_ids", *SECOND_VERSION)},
}
MASK_TOKEN = "tokenizer.ggml.mask_token_id"


def json_settings(stated: Fields) -> Fields:
    """A key may be in `dflash_config` or beside it."""
    own = stated.section("dflash_config")
    settings = stated.updated({key: own.get(key) for key in own.values if key in own})
    if "is_causal" not in settings and "causal" in own:
        settings = settings.updated({"is_causal": own.flag("causal", False)})
    return settings


def gguf_settings(metadata: Fields) -> Fields:
    """Return a GGUF's settings under config.json's keys."""
    architecture = metadata.text("general.architecture")
    stated, from_llama_cpp = metadata.under(architecture), architecture == ARCHITECTURE
    refuse_unimplemented(stated, GGUF_NEUTRAL, {*SHARED_KEYS.values(), "attention.sliding_window_pattern"})
    own = stated if from_llama_cpp else stated.under("dflash")
    keys = {name: stated.prefix + key for name, key in (GGUF_KEYS | SHARED_KEYS).items()}
    keys |= {name: own.prefix + key for name, key in OWN_KEYS.items()}
    if "mask_token_id" not in own and (from_llama_cpp or MASK_TOKEN in metadata):
        keys["mask_token_id"] = MASK_TOKEN
    settings = metadata.translated(keys).updated(
        {"rope_parameters": rope_from_gguf(stated.under("rope"), {})}
    )
    stated.only("rope.scaling.attn_factor", 1)
    if from_llama_cpp:
        ids = [following - 1 for following in _layer_ids(stated, "target_layers", low=1)]
        tokens = len(metadata.array("tokenizer.ggml.tokens", str, []))
        settings = settings.updated({"target_layer_ids": ids, "token_count": tokens or None})
    if stated.get("attention.sliding_window"):
        pattern = stated.array("attention.sliding_window_pattern", bool)
        if len(pattern) != (layers := layer_count(settings)):
            raise stated.invalid("attention.sliding_window_pattern", f"a flag for each of {layers} layers")
        settings = settings.updated({"layer_types": readers.layer_types(SLIDING_ATTENTION, pattern)})
    return settings


def with_spread_layers(settings: Fields, features: int, target: Checkpoint) -> Fields:
    """If a GGUF lists no target layers, choose as many as `features` has room for, at equal steps."""
    if "target_layer_ids" in settings:
        return settings
    count = min(max(features // settings.integer("hidden_size"), 1), MAX_LAYERS)
    step = max((len(target.config.layers) - 2) // max(count - 1, 1), 1)
    return settings.updated({"target_layer_ids": [1 + step * number for number in range(count)]})


def cannot_run_alone(name: str, settings: Fields) -> ModelError:
    return MisplacedDraftError(
        f"{name} is a DFlash draft, which cannot run alone; pass it with --draft and its target with -m "
        f"(a model with {_made_for(settings)})",
        "a DFlash draft",
    )


def dflash_config(name: str, settings: Fields, target: Checkpoint) -> ModelConfig:
    _check_target(name, settings, target)
    defaults = DEFAULTS | {"max_position_embeddings": target.config.max_context}
    stated = settings.updated({key: value for key, value in defaults.items() if key not in settings})
    stated = stated.updated({"model_type": ARCHITECTURE, "vocab_size": target.config.vocabulary})
    stated.only("attention_bias", False)
    stated.only("attention_value_scale", 1)
    stated.only("rope_is_neox_style", True)
    stated.only("use_swa", False)
    full, mlp = replace(readers.attention(stated), head_norms=True), readers.mlp(stated)
    windowed = stated.flag("use_sliding_window", "layer_types" in stated)
    first = stated.integer("max_window_layers", 28, low=0)
    slides = readers.layers_of_type(stated, SLIDING_ATTENTION, lambda layer: windowed and layer >= first)

    def layer(number: int) -> tuple[Block, Block]:
        attention = readers.sliding(stated, full) if windowed and slides[number] else full
        return replace(attention, causal=stated.flag("is_causal", slides[number])), mlp

    config = readers.decoder(stated, layer)
    dflash = DFlashConfig(
        taps=_target_layers(stated, target),
        block=stated.integer("block_size", DEFAULT_BLOCK, low=2, high=MAX_BLOCK),
        mask_token=stated.integer("mask_token_id", low=0),
        embedding_scale=stated.number("input_embedding_scale", 1),
        logit_scale=stated.number("output_multiplier", 1),
        logit_cap=max(stated.number("final_logit_softcapping", 0, above=-math.inf), 0.0),
    )
    if any(map(stated.get, SECOND_VERSION)):
        dflash = replace(
            dflash,
            lags=stated.integer("conv_kernel_size", high=MAX_BLOCK),
            group_size=readers.divisor(stated, "conv_group_size", None, config.hidden_size, "channels"),
            selector_rank=stated.integer("selector_rank"),
            selector_candidates=stated.integer("selector_top_k", high=config.vocabulary),
        )
    return replace(config, dflash=dflash)


def _layer_ids(stated: Fields, key: str, low: int = 0) -> list[int]:
    ids = stated.array(key, int)
    if not 0 < len(ids) <= MAX_LAYERS or not all(low <= layer <= MAX_LAYERS for layer in ids):
        raise stated.invalid(key, f"a list of layers' numbers from {low} to {MAX_LAYERS:,}")
    return ids


def _target_layers(stated: Fields, target: Checkpoint) -> tuple[int, ...]:
    """Unless they are listed, spread one per draft layer from the target's second layer to its third last."""
    count, layers = layer_count(stated), len(target.config.layers)
    if "target_layer_ids" not in stated and count == 1:
        return (layers // 2,)
    if "target_layer_ids" not in stated and layers > 2:
        return tuple(round(1 + number * (layers - 4) / (count - 1)) for number in range(count))
    return tuple(_layer_ids(stated, "target_layer_ids"))


def _least_layers(settings: Fields) -> int:
    return max(_layer_ids(settings, "target_layer_ids")) + 1 if "target_layer_ids" in settings else 0


def _made_for(settings: Fields) -> str:
    """Describe as much of the target's shape as the draft tells."""
    facts = [f"hidden size {settings.integer('hidden_size'):,}"]
    layers, least = settings.integer("num_target_layers", 0), _least_layers(settings)
    if layers or least:
        facts.append(f"{layers} layers" if layers >= least else f"at least {least} layers")
    tokens = settings.integer("vocab_size", settings.integer("token_count", 0))
    mask = settings.integer("mask_token_id", -1, low=0)
    if tokens or mask >= 0:
        facts.append(f"{tokens:,} tokens" if tokens > mask else f"a mask token numbered {mask:,}")
    return ", ".join(facts)


def _check_target(name: str, settings: Fields, target: Checkpoint) -> None:
    config, layers = target.config, len(target.config.layers)
    if not (
        settings.integer("hidden_size") == config.hidden_size
        and settings.integer("num_target_layers", layers) == layers >= _least_layers(settings)
        and settings.integer("vocab_size", config.vocabulary) == config.vocabulary
        and differ_by_padding(settings.integer("token_count", config.vocabulary), config.vocabulary)
        and settings.integer("mask_token_id", low=0) < config.vocabulary
    ):
        raise ModelError(
            f"{name} is a DFlash draft for a model with {_made_for(settings)}, but {target.name} has hidden "
            f"size {config.hidden_size:,}, {layers} layers, {config.vocabulary:,} tokens; use a draft "
            "made for this model, or make one with `sluice train-draft`"
        )
