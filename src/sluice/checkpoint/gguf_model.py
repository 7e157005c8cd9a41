"""A GGUF file, single or split, as a checkpoint."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sluice.checkpoint.config import RopeConfig
from sluice.checkpoint.fields import REDOWNLOAD
from sluice.checkpoint.files import WeightFiles
from sluice.checkpoint.gguf_header import GgufHeader, TensorEntry, read_header
from sluice.checkpoint.hyperparameters import config_from_gguf, gguf_architecture, sampling_from_gguf
from sluice.checkpoint.record import EMBEDDING, Checkpoint
from sluice.checkpoint.shards import all_shards, require_shards
from sluice.errors import ModelError
from sluice.quant.formats import FORMATS, Format
from sluice.quant.weight import Weight

GGML_TYPES = {entry.ggml_type: entry for entry in FORMATS.values()}
INTERLEAVED = re.compile(r"blk\.\d+\.attn_[qk]\.(weight|bias)")
REORDER_BYTES = 16 << 20


def open_gguf(name: str, path: Path, files: WeightFiles) -> Checkpoint:
    headers = _headers(path, files)
    metadata = headers[0].metadata
    gguf_architecture(metadata)  # first, since other faults may only be its consequences
    weights = _weights(headers, files)
    if EMBEDDING not in weights:
        raise ModelError(f"{path} has no {EMBEDDING}, so it is not a whole model; name the model's main file")
    config = config_from_gguf(metadata, weights[EMBEDDING].rows)
    if divisors := weights.pop("rope_freqs.weight", None):
        config = replace(config, rope=_divided(config.rope, divisors, path))
    if config.architecture == "llama":
        for key in filter(INTERLEAVED.fullmatch, weights):
            weights[key] = _halves_first(weights[key], config.head_size)
    stops = (metadata.token_ids(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    return Checkpoint(
        name, config, weights, sampling_from_gguf(metadata), frozenset().union(*stops), metadata, files.close
    )


def _headers(path: Path, files: WeightFiles) -> list[GgufHeader]:
    """Of every shard in order, given any of them."""
    paths = [path.with_name(name) for name in all_shards(path.name)]
    named = read_header(files.open(path)) if path.exists() else None
    if named and (count := named.metadata.integer("split.count", 0, low=0)) != len(paths):
        if count <= 1:
            return [named]
        raise ModelError(
            f"{path} is one of {count} shards; restore their names, NAME-00001-of-{count:05}.gguf and on"
        )
    require_shards(paths)
    headers = [named if named and shard == path else read_header(files.open(shard)) for shard in paths]
    for number, header in enumerate(headers):
        if header.metadata.integer("split.no", 0, low=0) != number:
            raise ModelError(f"{header.file.path} does not belong with the shards beside it; {REDOWNLOAD}")
    found = sum(len(header.tensors) for header in headers)
    if (stated := headers[0].metadata.integer("split.tensors.count", found, low=0)) != found:
        raise ModelError(f"the shards of {paths[0]} hold {found} tensors, not {stated}; {REDOWNLOAD}")
    return headers


def _weights(headers: list[GgufHeader], files: WeightFiles) -> dict[str, Weight]:
    weights = {}
    for header in headers:
        for entry in header.tensors:
            if entry.name in weights:
                raise header.file.damaged(f"tensor {entry.name!r} appears twice")
            offset = header.data_offset + entry.offset
            weights[entry.name] = files.weight(header.file, offset, _format(header, entry), entry.shape)
    return weights


def _format(header: GgufHeader, entry: TensorEntry) -> Format:
    format = GGML_TYPES.get(entry.ggml_type)
    if format is None:
        from gguf import GGMLQuantizationType

        names = {kind.value: kind.name for kind in GGMLQuantizationType}
        name = names.get(entry.ggml_type, entry.ggml_type)
        raise ModelError(
            f"{header.file.path}: tensor {entry.name!r} has type {name}, which Sluice does not run; "
            f"choose a file such as Q4_K_M, made of {', '.join(FORMATS)}"
        )
    if entry.shape[-1] % format.block_size:
        raise header.file.damaged(f"the rows of tensor {entry.name!r} are not whole {format.name} blocks")
    return format


def _divided(rope: RopeConfig, divisors: Weight, path: Path) -> RopeConfig:
    """Llama 3 scaling has no metadata, only a tensor of divisors."""
    pairs = len(rope.frequencies)
    if divisors.shape != (pairs,) or not (divisors.decode() > 0).all():
        raise ModelError(f"{path}: rope_freqs.weight must hold {pairs} positive numbers; {REDOWNLOAD}")
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float64) / divisors.decode()
    return replace(rope, frequencies=tuple(frequencies.tolist()))


def _halves_first(weight: Weight, head_size: int) -> Weight:
    """Undo the llama converter's reordering, which stores output i of a head beside output i + d/2."""
    if weight.shape[0] % head_size or len(weight.shape) > 2:
        return weight  # for the model's check of shapes to refuse

    def stored_at(outputs: Tensor) -> Tensor:
        within = outputs % head_size
        return outputs - within + within % (head_size // 2) * 2 + within // (head_size // 2)

    def fill_bias(first_row: int, out: Tensor) -> None:
        out.copy_(weight.read().view(weight.columns, -1)[stored_at(torch.arange(weight.columns))].view(1, -1))

    def fill_matrix(first_row: int, out: Tensor) -> None:
        stride = max(1, REORDER_BYTES // weight.row_bytes)
        for at in range(0, len(out), stride):
            piece = out[at : at + stride]
            sources = stored_at(torch.arange(len(piece)) + first_row + at)
            low, high = int(sources.min()), int(sources.max())
            stored = torch.empty(high - low + 1, weight.row_bytes, dtype=torch.uint8)
            weight.fill(low, stored)
            torch.index_select(stored, 0, sources - low, out=piece)

    if len(weight.shape) == 2:
        return replace(weight, fill=fill_matrix)
    if weight.format.block_size > 1:
        raise ModelError(f"a query or key bias is quantized to {weight.format.name}; {REDOWNLOAD}")
    return replace(weight, fill=fill_bias)
