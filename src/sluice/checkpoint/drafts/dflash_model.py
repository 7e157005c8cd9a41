"""Opens a DFlash draft from its safetensors, its GGUF or its config alone."""

import re
from collections.abc import Mapping
from pathlib import Path

from sluice.catalog import roles
from sluice.catalog.gguf_header import GgufHeader
from sluice.checkpoint.drafts.dflash_settings import (
    dflash_config,
    gguf_settings,
    json_settings,
    with_spread_layers,
)
from sluice.checkpoint.drafts.small_draft import differ_by_padding
from sluice.checkpoint.gguf.model import gguf_weights
from sluice.checkpoint.meta import absent_weights, as_if_stored, stored_format
from sluice.checkpoint.quantized.modules import Repacker
from sluice.checkpoint.quantized.settings import read_quantization
from sluice.checkpoint.recipes import Recipe
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.safetensors.header import read_entries
from sluice.checkpoint.safetensors.model import renamed_weights
from sluice.checkpoint.tensor_names import is_text_tensor
from sluice.checkpoint.unimplemented import refuse_other_attention
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.quant.weight import Weight
from sluice.specs.config import EMBEDDING, OUTPUT, ModelConfig
from sluice.specs.transforms import Weights
from sluice.util.fields import REDOWNLOAD, Fields

FEATURES = "fc.weight"
# These map Hugging Face's names to GGUF's. A codebook is saved both with `.weight` and without.
TENSOR_NAMES = {
    "fc.weight": FEATURES,
    "hidden_norm.weight": "enc.output_norm.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    **{
        f"candidate_selector.{side}_codebook{suffix}": f"selector_{side}.weight"
        for side in ("predecessor", "successor")
        for suffix in ("", ".weight")
    },
}
# These map the other GGUF dialects' spellings to llama.cpp's.
RESPELLINGS = {
    r"^dflash[._]fc\.": "fc.",
    r"^dflash[._]hidden_norm\.": "enc.output_norm.",
    r"\.post_attention_norm\.": ".ffn_norm.",
}


def dflash_safetensors(
    name: str, stated: Fields, paths: list[Path], files: WeightFiles, target: Checkpoint
) -> Checkpoint:
    config = dflash_config(name, json_settings(stated), target)
    entries = read_entries(paths, files)
    roles.check_tensors(name, (entry.name for entry in entries), dflash=True)
    repacker = Repacker(read_quantization(stated, paths[0].parent), files, biased=lambda bias: False)
    entries = repacker.entries(name, (entry for entry in entries if is_text_tensor(entry.name)))
    weights = _checked(name, renamed_weights(entries, TENSOR_NAMES), config)
    return Checkpoint(name, config, weights, {}, frozenset(), target.text, files.close, files.forget_pages)


def dflash_gguf(name: str, headers: list[GgufHeader], files: WeightFiles, target: Checkpoint) -> Checkpoint:
    weights = gguf_weights(headers, files)
    for spelling, usual in RESPELLINGS.items():
        for tensor in list(weights):
            if (respelled := re.sub(spelling, usual, tensor)) not in weights:
                weights[respelled] = weights.pop(tensor)
    settings = gguf_settings(headers[0].metadata)
    if FEATURES in weights:
        settings = with_spread_layers(settings, weights[FEATURES].columns, target)
    config, metadata = dflash_config(name, settings, target), headers[0].metadata
    refuse_other_attention(metadata.under(metadata.text("general.architecture")), config)
    weights = _checked(name, weights, config)
    return Checkpoint(name, config, weights, {}, frozenset(), target.text, files.close, files.forget_pages)


def dflash_meta(
    name: str, stated: Fields, path: Path, recipe: Recipe | None, target: Checkpoint
) -> Checkpoint:
    config = dflash_config(name, json_settings(stated), target)
    weights = absent_weights(name, path, config.tensors(), stored_format(stated, recipe))
    weights = as_if_stored(weights, recipe)
    return Checkpoint(name, config, weights, {}, frozenset(), target.text, is_meta=True)


def _checked(name: str, weights: Mapping[str, Weight], config: ModelConfig) -> Weights:
    """Return just the tensors that the config implies. The target's embedding and head replace copies."""
    if OUTPUT in weights and not differ_by_padding(weights[OUTPUT].rows, config.vocabulary):
        raise roles.does_not_run(name, roles.REDUCED)
    shapes = config.tensors()
    for tensor, shape in shapes.items():
        if tensor not in weights:
            raise ModelError(f"{name}: tensor {tensor} is missing; {REDOWNLOAD}")
        if weights[tensor].shape != shape:
            raise ModelError(
                f"{name}: tensor {tensor} has shape {list(weights[tensor].shape)} where the config and the "
                f"target imply {list(shape)}; check that the draft is this model's, or {REDOWNLOAD}"
            )
    if others := weights.keys() - shapes.keys() - {EMBEDDING, OUTPUT}:
        raise roles.does_not_run(name, f"a variant of DFlash with the tensor {min(others)[:80]!r}")
    return {tensor: weights[tensor] for tensor in shapes}
