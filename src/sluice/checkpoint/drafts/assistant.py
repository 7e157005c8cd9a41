"""Opens an assistant, Gemma 4's MTP head, from its safetensors, its GGUF or its config alone.

It is a few narrow Gemma 4 layers with a head of their own. They have queries only, and attend to the KV of
the target's last sliding layer or last global one.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sluice.catalog import roles
from sluice.catalog.architectures import text_settings
from sluice.catalog.gguf_header import GgufHeader
from sluice.checkpoint.gguf.model import gguf_weights, with_divisors
from sluice.checkpoint.hyperparameters import describe_gguf, describe_json
from sluice.checkpoint.meta import absent_weights, as_if_stored, stored_format
from sluice.checkpoint.recipes import Recipe
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.safetensors.header import read_entries
from sluice.checkpoint.safetensors.model import renamed_weights, repacker_for
from sluice.checkpoint.tensor_names import is_text_tensor
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.models import FAMILIES
from sluice.specs.blocks import Attention
from sluice.specs.config import EMBEDDING, OUTPUT, AssistantConfig, ModelConfig
from sluice.specs.rope import ROPE_DIVISORS
from sluice.specs.transforms import Weights
from sluice.util.fields import Fields

TENSOR_NAMES = {f"{side}_projection": f"nextn.{side}_projection" for side in ("pre", "post")}
# These only narrow down the tokens whose logits are computed. Like llama.cpp, we compute them all.
CLUSTERS = ("masked_embedding.", "masked_embd")
MODEL_GGUF = "gemma4"
OWN_GGUF_KEYS = ("embedding_length_out", "nextn_predict_layers", "attention.shared_kv_layers")


def assistant_config(name: str, stated: Fields, target: Checkpoint) -> ModelConfig:
    text = text_settings(stated).updated({"num_kv_shared_layers": 0})
    layers = describe_json(stated.updated({"text_config": text.values})).config
    return _attached(name, layers, stated.integer("backbone_hidden_size"), target)


def assistant_safetensors(
    name: str, stated: Fields, paths: list[Path], files: WeightFiles, target: Checkpoint
) -> Checkpoint:
    config = assistant_config(name, stated, target)
    family = FAMILIES[config.architecture]
    used = (
        entry
        for entry in read_entries(paths, files)
        if is_text_tensor(entry.name) and not entry.name.startswith(CLUSTERS)
    )
    entries = repacker_for(family, stated, paths[0].parent, files).entries(name, used)
    weights = renamed_weights(entries, {**family.tensor_names, **TENSOR_NAMES})
    return _checkpoint(name, config, weights, files, target)


def assistant_gguf(
    name: str, headers: list[GgufHeader], files: WeightFiles, target: Checkpoint
) -> Checkpoint:
    """The file has the keys of a Gemma 4 model, under an architecture of its own."""
    metadata, weights = headers[0].metadata, gguf_weights(headers, files)
    keys = {
        key.replace(roles.ASSISTANT_GGUF, MODEL_GGUF, 1): value
        for key, value in metadata.values.items()
        if not key.endswith(OWN_GGUF_KEYS)
    }
    as_model = Fields(metadata.source, keys | {"general.architecture": MODEL_GGUF})
    vocabulary = weights[EMBEDDING].rows if EMBEDDING in weights else target.config.vocabulary
    divisors = {tensor: weights.pop(tensor) for tensor in ROPE_DIVISORS if tensor in weights}
    layers = with_divisors(describe_gguf(as_model, vocabulary).config, divisors, as_model)
    config = _attached(
        name, layers, metadata.under(roles.ASSISTANT_GGUF).integer("embedding_length_out"), target
    )
    weights = {tensor: weight for tensor, weight in weights.items() if not tensor.startswith(CLUSTERS)}
    return _checkpoint(name, config, weights, files, target)


def assistant_meta(
    name: str, stated: Fields, path: Path, recipe: Recipe | None, target: Checkpoint
) -> Checkpoint:
    config = assistant_config(name, stated, target)
    weights = as_if_stored(
        absent_weights(name, path, config.tensors(), stored_format(stated, recipe)), recipe
    )
    return Checkpoint(name, config, weights, {}, frozenset(), target.text, is_meta=True)


def _checkpoint(
    name: str, config: ModelConfig, weights: Weights, files: WeightFiles, target: Checkpoint
) -> Checkpoint:
    """The target embeds the tokens, so the assistant's own embedding serves only as its head."""
    if EMBEDDING in weights:
        weights.setdefault(OUTPUT, weights.pop(EMBEDDING))
    return Checkpoint(name, config, weights, {}, frozenset(), target.text, files.close, files.forget_pages)


def _attached(name: str, layers: ModelConfig, target_size: int, target: Checkpoint) -> ModelConfig:
    """Point each layer's `kv_source` at a layer of the target."""

    def require(what: str, *, fits: bool) -> None:
        if not fits:
            raise ModelError(
                f"{name} is the assistant of a Gemma 4 model with another {what} than {target.name} has; "
                "use the assistant that was published with the model"
            )

    require("hidden size", fits=target_size == target.config.hidden_size)
    require("vocabulary", fits=layers.vocabulary == target.config.vocabulary)
    cached = (each for each in target.config.numbered(Attention) if each[1].kv_source is None)
    sources = {bool(block.window): (layer, block) for layer, block in cached}

    def attach(own: Attention) -> Attention:
        require("kind of attention", fits=bool(own.window) in sources)
        layer, theirs = sources[bool(own.window)]
        require("shape of KV", fits=own.head_size == theirs.head_size and own.heads % theirs.kv_heads == 0)
        turns = own.rope.frequencies, theirs.rope.frequencies
        require("RoPE", fits=len(turns[0]) == len(turns[1]) and np.allclose(*turns, rtol=1e-4, atol=0))
        window = min(own.window, theirs.window)  # The target keeps no more than its own.
        return replace(own, kv_source=layer, kv_heads=theirs.kv_heads, rope=theirs.rope, window=window)

    return replace(layers.mapped(Attention, attach), mtp=AssistantConfig(target_size))
