"""A Hugging Face folder, config.json beside safetensors files, as a checkpoint."""

from pathlib import Path

import numpy as np
import torch

from sluice.checkpoint.fields import REDOWNLOAD
from sluice.checkpoint.files import WeightFiles, read_json
from sluice.checkpoint.hyperparameters import describe_json, sampling_from_json, text_settings, ties_embedding
from sluice.checkpoint.record import EMBEDDING, OUTPUT, Checkpoint
from sluice.checkpoint.safetensors_header import read_tensors
from sluice.checkpoint.shards import CONFIG, require_shards
from sluice.checkpoint.tensor_names import gguf_name, stack_experts, without_layers
from sluice.errors import ModelError
from sluice.quant.weight import Weight

COMPARE_BYTES = 4 << 20


def open_safetensors(name: str, paths: list[Path], files: WeightFiles) -> Checkpoint:
    folder = paths[0].parent
    if not (folder / CONFIG).exists():
        raise ModelError(f"{folder / CONFIG} is missing; put the model's JSON files beside its weights")
    stated = read_json(folder / CONFIG)
    described, text = describe_json(stated), text_settings(stated)
    architecture, config = described.architecture, described.config
    require_shards(paths)
    weights: dict[str, Weight] = {}
    for path in paths:
        for key, weight in read_tensors(files.open(path), files).items():
            renamed = gguf_name(key, architecture.tensor_names)
            if renamed in weights:
                raise ModelError(f"{path} repeats tensor {key!r}; keep one model's files in a folder")
            weights[renamed] = weight
    weights = without_layers(weights, described.mtp_layers)
    stack_experts(weights, str(folder))
    architecture.arrange_safetensors(weights, config)
    if ties_embedding(stated):
        _tie(weights)
    elif OUTPUT not in weights:
        raise ModelError(f"{folder} has no lm_head.weight, though {CONFIG} does not tie it; {REDOWNLOAD}")

    generation = read_json(folder / "generation_config.json", optional=True)
    stop_ids = frozenset().union(*(each.token_ids("eos_token_id") for each in (stated, text, generation)))
    sampling = sampling_from_json(generation)
    return Checkpoint(name, config, weights, sampling, stop_ids, folder, files.close, files.forget_pages)


def _tie(weights: dict[str, Weight]) -> None:
    """A tied matrix may be saved under either name or both. A head that was trained apart stays."""
    if OUTPUT in weights:
        embedding = weights.setdefault(EMBEDDING, weights[OUTPUT])
        if embedding is weights[OUTPUT] or _identical(embedding, weights[OUTPUT]):
            del weights[OUTPUT]


def _identical(first: Weight, second: Weight) -> bool:
    if (first.format, first.shape) != (second.format, second.shape):
        return False
    size = max(COMPARE_BYTES, first.row_bytes)
    pieces = (weight.pieces(torch.empty(size, dtype=torch.uint8)) for weight in (first, second))
    return all(np.array_equal(one, other) for (_, one), (_, other) in zip(*pieces, strict=True))
