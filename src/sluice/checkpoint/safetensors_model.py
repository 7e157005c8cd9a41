"""A Hugging Face folder, config.json beside safetensors files, as a checkpoint."""

import re
from pathlib import Path

import numpy as np
import torch

from sluice.checkpoint.fields import REDOWNLOAD
from sluice.checkpoint.files import WeightFiles, read_json
from sluice.checkpoint.hyperparameters import config_from_json, sampling_from_json
from sluice.checkpoint.record import EMBEDDING, OUTPUT, Checkpoint
from sluice.checkpoint.safetensors_header import read_tensors
from sluice.checkpoint.shards import CONFIG, require_shards
from sluice.errors import ModelError
from sluice.quant.weight import Weight

GLOBAL_NAMES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
TENSOR_NAME = re.compile(r"(?:model\.)?(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<kind>weight|bias)")
COMPARE_BYTES = 4 << 20


def open_safetensors(name: str, paths: list[Path], files: WeightFiles) -> Checkpoint:
    folder = paths[0].parent
    if not (folder / CONFIG).exists():
        raise ModelError(f"{folder / CONFIG} is missing; put the model's JSON files beside its weights")
    stated = read_json(folder / CONFIG)
    config = config_from_json(stated)
    require_shards(paths)
    weights: dict[str, Weight] = {}
    for path in paths:
        for key, weight in read_tensors(files.open(path), files).items():
            if key.endswith(".inv_freq"):
                continue
            if _gguf_name(key) in weights:
                raise ModelError(f"{path} repeats tensor {key!r}; keep one model's files in a folder")
            weights[_gguf_name(key)] = weight
    if stated.flag("tie_word_embeddings", False):
        _tie(weights)
    elif OUTPUT not in weights:
        raise ModelError(f"{folder} has no lm_head.weight, though {CONFIG} does not tie it; {REDOWNLOAD}")

    generation = read_json(folder / "generation_config.json", optional=True)
    stop_ids = stated.token_ids("eos_token_id") | generation.token_ids("eos_token_id")
    return Checkpoint(name, config, weights, sampling_from_json(generation), stop_ids, folder, files.close)


def _gguf_name(name: str) -> str:
    """An unknown name stays as it is, for the model to refuse."""
    match = TENSOR_NAME.fullmatch(name)
    if match is None:
        return name
    prefix, names = (f"blk.{match['layer']}.", LAYER_NAMES) if match["layer"] else ("", GLOBAL_NAMES)
    return f"{prefix}{names[match['module']]}.{match['kind']}" if match["module"] in names else name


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
