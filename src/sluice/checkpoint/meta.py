"""Makes a meta checkpoint of a config.json: the weights' names, shapes and formats, without their values."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from sluice.catalog.architectures import text_settings
from sluice.checkpoint.hyperparameters import describe_json, ties_embedding
from sluice.checkpoint.quantized.implied import implied_formats
from sluice.checkpoint.quantized.settings import KEYS, Quantization, read_quantization
from sluice.checkpoint.recipes import Recipe
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.unimplemented import refuse_folded_folder
from sluice.errors import ModelError
from sluice.quant.formats import BF16, F16, F32, Format
from sluice.quant.weight import Location, SourceFile, Weight
from sluice.specs.config import OUTPUT
from sluice.specs.transforms import Weights, in_layers
from sluice.util.fields import Fields

DTYPES = {"bfloat16": BF16, "float16": F16, "float32": F32}
DTYPE_KEYS = ("dtype", "torch_dtype")
PASS_QUANT = "pass -q, such as -q q8_0 or -q q4_k, to plan for a GGUF of that type"


def meta_config(name: str, stated: Fields, path: Path, recipe: Recipe | None) -> Checkpoint:
    """List the weights of a file that is already quantized as the recipe says, or else as the config does."""
    refuse_folded_folder(path.parent)
    quantization = Quantization() if recipe else read_quantization(stated, path.parent)
    stated = _unquantized(stated)
    described, text = describe_json(stated), text_settings(stated)
    family, config, stored = described.family, described.config, stored_format(stated, recipe)
    weights = absent_weights(name, path, config.tensors(), stored)
    absent = weights[OUTPUT]
    if ties_embedding(stated, family):
        del weights[OUTPUT]
    for matrix in family.biased(text):
        for layer, weight in in_layers(weights, f"{matrix}.weight"):
            weights[f"{layer}{matrix}.bias"] = replace(absent, shape=(weight.rows,))
    family.layout.write(weights, config)  # The config names what is quantized as the safetensors store it.
    weights = implied_formats(weights, quantization, family.tensor_names, stated.source)
    family.layout.read(weights, config)
    unlocated = (tensor for tensor, weight in weights.items() if not weight.locate)
    repacked = frozenset(tensor for tensor in unlocated if weights[tensor].format.block_size > 1)
    for tensor, weight in weights.items():
        format = weight.format if len(weight.shape) > 1 else stored
        weights[tensor] = replace(absent, format=format, shape=weight.shape)
    weights = as_if_stored(weights, recipe)
    stop_ids = stated.token_ids("eos_token_id") | text.token_ids("eos_token_id")
    return Checkpoint(name, config, weights, {}, stop_ids, path.parent, is_meta=True, repacked=repacked)


def absent_weights(name: str, path: Path, shapes: Mapping[str, tuple[int, ...]], format: Format) -> Weights:
    source = SourceFile(path.absolute(), size=0, modified_ns=0)

    def fill(first_row: int, out: Tensor) -> None:
        raise ModelError(f"{name} gives a model's config without its weights; name a whole model to run it")

    def locate(first_row: int) -> Location:
        return Location(source, 0)

    return {tensor: Weight(format, shape, fill, locate) for tensor, shape in shapes.items()}


def as_if_stored(weights: Weights, recipe: Recipe | None) -> Weights:
    """Give absent weights the recipe's formats, as if a file held them so and nothing were converted."""
    formatted = recipe.apply(weights) if recipe else weights
    return {tensor: replace(weight, format=formatted[tensor].format) for tensor, weight in weights.items()}


def _unquantized(stated: Fields) -> Fields:
    if "text_config" in stated:
        stated = stated.updated({"text_config": _unquantized(text_settings(stated)).values})
    return stated.updated(dict.fromkeys(KEYS))


def stored_format(stated: Fields, recipe: Recipe | None) -> Format:
    for settings in (text_settings(stated), stated):
        for key in filter(settings.__contains__, DTYPE_KEYS):
            if format := DTYPES.get(settings.text(key).lower().removeprefix("torch.")):
                return format
            if recipe is None:
                raise settings.unsupported(key, PASS_QUANT)
    return BF16
