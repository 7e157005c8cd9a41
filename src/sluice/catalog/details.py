"""Describes a local model from its headers and settings, and refuses what is not a whole model that runs."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sluice.catalog import ollama, projectors, roles, side_files
from sluice.catalog.adapters import own_adapters
from sluice.catalog.architectures import (
    check_config,
    check_metadata,
    other_embedder,
    text_settings,
    typed_settings,
)
from sluice.catalog.files import ModelFile, read_json
from sluice.catalog.gguf_summary import summary_of
from sluice.catalog.hub.cache import vocabulary_files
from sluice.catalog.presets import sampling_from_gguf, sampling_from_json
from sluice.catalog.readout import MODULES, Task, folder_readout, gguf_readout, task_of
from sluice.catalog.safetensors_header import read_table
from sluice.catalog.shards import (
    CONFIG,
    GENERATION_CONFIG,
    GGUF_TOKENIZER,
    MANIFEST,
    all_shards,
    require_shards,
    safetensors_shards,
)
from sluice.catalog.templates import DEFAULT, named_templates
from sluice.errors import ModelError, unreadable
from sluice.util.fields import REDOWNLOAD, Fields

# These values of `general.file_type` name a mix of types. Any other file is named by its commonest type.
MIXES = {
    **{10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S"},
    **{17: "Q5_K_M", 18: "Q6_K", 21: "Q2_K_S", 22: "IQ3_XS", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M"},
}
_REASONS = re.compile(
    r"</?think>|\[THINK\]|<\|channel|thinking|\.Think|reasoning_(effort|strength)", re.IGNORECASE
)
_NOT_WEIGHTS = re.compile(r"(scales?(_inv|_2)?|zeros|zero_point|g_idx|weight_shape)$")


@dataclass(frozen=True, kw_only=True)
class Details:
    format: str  # gguf, safetensors or sluice
    family: str
    parameters: int
    quantization: str
    context: int  # the longest that the model states, or 0
    task: Task = "generate"
    size: int = 0
    modified: float = 0
    digest: str = ""  # 64 hexadecimal digits that change when the model does
    template: str = ""
    system: str = ""
    messages: tuple[Mapping[str, str], ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # under the names that `Engine.chat` takes
    ignored: Mapping[str, Any] = field(default_factory=dict)  # Ollama's parameters that are not followed
    license: str = ""
    tools: bool = False  # whether the chat template has a syntax of its own for tools
    thinking: bool = False
    sees_images: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)  # A GGUF's long arrays are None here.


def describe(location: str | Path) -> Details:
    """Describe a GGUF file, a model's folder or a manifest of Ollama's."""
    path = Path(location).expanduser()
    try:
        details = _of_path(path := side_files.model_path(path))
    except OSError as error:
        raise unreadable(path, error) from error
    return replace(details, sees_images=details.task == "generate" and projectors.sees_images(path))


def _of_path(path: Path) -> Details:
    if ollama.is_manifest(path):
        return _of_ollama(path)
    return _of_folder(path) if path.is_dir() else _of_gguf(list(map(path.with_name, all_shards(path.name))))


def _of_ollama(manifest: Path) -> Details:
    model = ollama.read_model(manifest)
    details, preset = _of_gguf(model.shards), model.preset
    if not details.template:
        details = _with_templates(details, {DEFAULT: preset.go_template})
    return replace(
        details,
        modified=manifest.lstat().st_mtime,
        digest=model.digest,
        system=preset.system,
        messages=preset.messages,
        options={**details.options, **preset.options},
        ignored=preset.ignored,
        license=model.license or details.license,
    )


def _of_gguf(paths: list[Path]) -> Details:
    require_shards(paths)
    shards = list(map(summary_of, paths))
    metadata, tensors = shards[0].metadata, frozenset().union(*(shard.tensors for shard in shards))
    if roles.holds_dflash(metadata.source, metadata, tensors) or roles.holds_only_mtp(tensors):
        raise ModelError(f"{paths[0]} is a draft, not a whole model; pass it with --draft")
    check_metadata(metadata)
    if not roles.has_first_layer(tensors) or metadata.integer("split.count", 0, low=0) > len(paths):
        raise ModelError(f"{paths[0]} is only part of a model; name the model's main file")
    family, counts = (
        metadata.text("general.architecture"),
        sum((shard.counts for shard in shards), Counter[str]()),
    )
    details = Details(
        format="gguf",
        family=family,
        parameters=counts.total(),
        quantization=MIXES.get(metadata.integer("general.file_type", 0, low=0)) or _commonest(counts),
        context=metadata.integer(f"{family}.context_length", 0, high=1 << 32),
        task=task_of(gguf_readout(metadata, tensors)),
        options=sampling_from_gguf(metadata),
        license=metadata.text("general.license", ""),
        metadata=metadata.values,
    )
    return _with_files(_with_templates(details, named_templates(metadata)), paths)


def _of_folder(folder: Path) -> Details:
    own_adapters(folder)  # This refuses one that holds nothing else.
    names = {path.name for path in folder.iterdir() if path.exists()}
    if MANIFEST in names:
        return _of_stream(folder)
    if shards := safetensors_shards(folder, names):
        return _of_safetensors(folder, names, [folder / shard for shard in shards])
    if models := side_files.folder_models(folder, names):
        raise ModelError(f"{folder} holds {len(models)} GGUF models; name one, such as {folder / models[0]}")
    raise ModelError(f"{folder} holds no model's weights; {REDOWNLOAD}")


def _of_safetensors(folder: Path, names: set[str], paths: list[Path]) -> Details:
    stated = read_json(folder / CONFIG)
    if roles.states_dflash(str(folder), stated) or roles.is_assistant(stated):
        raise ModelError(f"{folder} is a draft, not a whole model; pass it with --draft")
    check_config(stated)
    readout = folder_readout(folder, stated)
    if MODULES in names and not readout:
        raise other_embedder(str(folder))
    require_shards(paths)
    if not vocabulary_files(names):
        raise ModelError(f"{folder} has no tokenizer; {REDOWNLOAD}")
    text = text_settings(stated)
    context = text.integer("max_position_embeddings", 0, high=1 << 32)
    quantized = (stated if "quantization_config" in stated else text).section("quantization_config")
    counts = sum((_stored_counts(path, quantized) for path in paths), Counter[str]())
    details = Details(
        format="safetensors",
        family=typed_settings(stated).text("model_type"),
        parameters=counts.total(),
        quantization=quantized.text("quant_method", "").upper() or _commonest(counts),
        context=readout.context(context) if readout else context,
        task=task_of(readout),
        options=sampling_from_json(read_json(folder / GENERATION_CONFIG, optional=True)),
        metadata=stated.values,
    )
    return _with_files(_with_templates(details, named_templates(folder)), paths)


def _stored_counts(path: Path, quantized: Fields) -> Counter[str]:
    """Count a file's weights of each type. Quantizers pack several into an integer, mostly of 4 bits each."""
    counts, packed = Counter[str](), {"I32": 32 / quantized.number("bits", 4), "U8": 2}
    with closing(ModelFile(path)) as file:
        table, data_offset = read_table(file)
        for name, entry in table.items():
            try:
                end, dtype = data_offset + entry["data_offsets"][1], str(entry["dtype"])
                count = int(math.prod(map(int, entry["shape"])) * packed.get(dtype, 1))
            except (TypeError, LookupError, ValueError, OverflowError):
                raise file.damaged(f"the header's entry for tensor {name!r:.120} is malformed") from None
            if end > file.size:
                raise file.truncated(end)
            counts[dtype] += 0 if _NOT_WEIGHTS.search(name) else count
    return counts


def _of_stream(folder: Path) -> Details:
    manifest, counts = read_json(folder / MANIFEST), Counter[str]()
    config, tensors, files = map(manifest.section, ("config", "tensors", "files"))
    for name in files.values:
        if not (folder / name).is_file() or (folder / name).stat().st_size != files.section(name).get("size"):
            raise ModelError(f"{folder / name} is missing or cut short; {REDOWNLOAD}")
    for tensor in map(tensors.section, tensors.values):
        counts[tensor.text("format")] += math.prod(tensor.array("shape", int))
    details = Details(
        format="sluice",
        family=config.text("architecture"),
        parameters=counts.total(),
        quantization=_commonest(counts),
        context=config.integer("max_context", 0, high=1 << 32),
        options=sampling_from_json(manifest.section("sampling")),
    )
    text = read_json(folder / GGUF_TOKENIZER) if GGUF_TOKENIZER in files else folder
    paths = [folder / name for name in (MANIFEST, *files.values)]
    return _with_files(_with_templates(details, named_templates(text)), paths)


def _commonest(counts: Counter[str]) -> str:
    return max(counts, key=counts.__getitem__, default="")


def _with_templates(details: Details, templates: Mapping[str, str]) -> Details:
    sources = "".join(templates.values())
    tools, thinking = "tools" in sources.lower(), bool(_REASONS.search(sources))
    return replace(details, template=templates.get(DEFAULT, sources), tools=tools, thinking=thinking)


def _with_files(details: Details, paths: list[Path]) -> Details:
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime) for path in paths]
    _, sizes, times = zip(*stamps, strict=True)
    return replace(
        details,
        size=sum(sizes),
        modified=max(times),
        digest=hashlib.sha256(ascii(stamps).encode()).hexdigest(),
    )
