"""A GGUF file, single or split, as a checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from sluice.checkpoint.config import RopeConfig
from sluice.checkpoint.fields import REDOWNLOAD
from sluice.checkpoint.files import WeightFiles
from sluice.checkpoint.gguf_header import GgufHeader, TensorEntry, read_header
from sluice.checkpoint.hyperparameters import describe_gguf, gguf_architecture, sampling_from_gguf
from sluice.checkpoint.quantized.gguf_scales import apply_scales
from sluice.checkpoint.record import EMBEDDING, Checkpoint
from sluice.checkpoint.roles import FIRST_NORM
from sluice.checkpoint.shards import all_shards, require_shards
from sluice.checkpoint.tensor_names import Weights, head_in_layer, stack_experts, without_layers
from sluice.errors import ModelError
from sluice.quant.formats import FORMATS, Format
from sluice.quant.weight import Weight

GGML_TYPES = {entry.ggml_type: entry for entry in FORMATS.values() if entry.ggml_type is not None}


def open_gguf(name: str, path: Path, headers: list[GgufHeader], files: WeightFiles) -> Checkpoint:
    metadata = headers[0].metadata
    gguf_architecture(metadata)  # first, since other faults may only be its consequences
    weights = gguf_weights(headers, files)
    for needed in (EMBEDDING, FIRST_NORM):
        if needed not in weights:
            raise ModelError(
                f"{path} has no {needed}, so it is not a whole model; name the model's main file"
            )
    described = describe_gguf(metadata, weights[EMBEDDING].rows)
    last_block = head_in_layer(weights, described.config.layers) if described.mtp_layers else {}

    def mtp_weights() -> Weights:
        head = dict(last_block)
        stack_experts(head, f"the MTP head of {path}")
        described.architecture.arrange_gguf(head, described.config)
        return head

    config, weights = described.config, without_layers(weights, described.mtp_layers)
    if divisors := weights.pop("rope_freqs.weight", None):
        config = replace(config, rope=_divided(config.rope, divisors, path))
    stack_experts(weights, str(path))
    described.architecture.arrange_gguf(weights, config)
    stops = (metadata.token_ids(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    sampling, stop_ids = sampling_from_gguf(metadata), frozenset().union(*stops)
    checkpoint = Checkpoint(
        name, config, weights, sampling, stop_ids, metadata, files.close, files.forget_pages
    )
    return replace(checkpoint, mtp_weights=mtp_weights) if described.architecture.has_mtp else checkpoint


def gguf_headers(path: Path, files: WeightFiles) -> list[GgufHeader]:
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


def gguf_weights(headers: list[GgufHeader], files: WeightFiles) -> dict[str, Weight]:
    weights = {}
    for header in headers:
        for entry in header.tensors:
            if entry.name in weights:
                raise header.file.damaged(f"tensor {entry.name!r:.120} appears twice")
            offset = header.data_offset + entry.offset
            weights[entry.name] = files.weight(header.file, offset, _format(header, entry), entry.shape)
    apply_scales(weights, str(headers[0].file.path))
    return weights


def _format(header: GgufHeader, entry: TensorEntry) -> Format:
    format = GGML_TYPES.get(entry.ggml_type)
    if format is None:
        from gguf import GGMLQuantizationType

        names = {kind.value: kind.name for kind in GGMLQuantizationType}
        name = names.get(entry.ggml_type, entry.ggml_type)
        raise ModelError(
            f"{header.file.path}: tensor {entry.name!r:.120} has type {name}, which Sluice does not run; "
            "choose another of the model's files, such as Q4_K_M"
        )
    if entry.shape[-1] % format.block_size:
        raise header.file.damaged(
            f"the rows of tensor {entry.name!r:.120} are not whole {format.name} blocks"
        )
    return format


def _divided(rope: RopeConfig, divisors: Weight, path: Path) -> RopeConfig:
    """Llama 3 scaling has no metadata, only a tensor of divisors."""
    pairs = len(rope.frequencies)
    if divisors.shape != (pairs,) or not (divisors.decode() > 0).all():
        raise ModelError(f"{path}: rope_freqs.weight must hold {pairs} positive numbers; {REDOWNLOAD}")
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float64) / divisors.decode()
    return replace(rope, frequencies=tuple(frequencies.tolist()))
