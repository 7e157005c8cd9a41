"""Writes Sluice's streaming format, which checkpoint/stream/manifest.py describes."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from sluice.catalog.files import read_bytes, read_json
from sluice.catalog.shards import GGUF_TOKENIZER, MANIFEST, TOKENIZER_FILES
from sluice.catalog.templates import named_templates
from sluice.checkpoint import Checkpoint
from sluice.checkpoint.stream.manifest import (
    UNSIGNED,
    WEIGHTS_SUFFIX,
    FileEntry,
    Manifest,
    TensorEntry,
    parse_manifest,
)
from sluice.commands.convert.sink import FILE_BYTES, Sink, bytes_by_type
from sluice.errors import ModelError
from sluice.quant.weight import Weight
from sluice.util.fields import Fields
from sluice.util.rounding import round_up

EXPERT_ALIGNMENT, TENSOR_ALIGNMENT = 4096, 64
TEMPLATE_FOLDER = "additional_chat_templates"
EXPERT_PARTS = tuple(f"ffn_{part}_exps.weight" for part in ("gate", "up", "down"))


class _Run(NamedTuple):
    """A tensor, or a layer's experts, in shares `stride` bytes apart. Each has rows of every weight."""

    offset: int
    weights: list[Weight]
    shares: int
    stride: int


class StreamWriter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config.dflash:
            raise ModelError(
                f"{checkpoint.name} is a DFlash draft, not a model; use it as it is, with --draft"
            )
        self._texts = tokenizer_files(checkpoint.text)
        self._runs: dict[str, list[_Run]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        head = checkpoint.mtp_weights()
        self.type_bytes = bytes_by_type([*checkpoint.weights.values(), *head.values()])
        tensors, mtp_tensors = self._place(checkpoint.weights), self._place(head)
        files = {
            name: FileEntry(len(data), hashlib.sha256(data).hexdigest()) for name, data in self._texts.items()
        }
        files |= {name: FileEntry(size, UNSIGNED) for name, size in self._sizes.items()}
        self._manifest = Manifest(
            checkpoint.config,
            checkpoint.sampling,
            checkpoint.stop_ids,
            files,
            tensors,
            mtp_tensors,
            checkpoint.suppressed_ids,
        )
        text = self._manifest.text()
        if parse_manifest(text, checkpoint.name).config != checkpoint.config:
            raise ModelError(
                f"the streaming format cannot state the config of {checkpoint.name}; use it as it is"
            )
        self.size = len(text) + sum(file.size for file in files.values())

    def write(self, draft: Path, advance: Callable[[int], None]) -> None:
        files = dict(self._manifest.files)
        for name, runs in self._runs.items():
            with closing(Sink(draft / name, advance, hashed=True)) as sink:
                for run in runs:
                    _write_run(sink, run)
                sink.pad_to(files[name].size)
                files[name] = FileEntry(sink.size, sink.sha256())
        manifest = replace(self._manifest, files=files).text().encode()
        for name, data in {**self._texts, MANIFEST: manifest}.items():
            advance((draft / name).write_bytes(data))

    def _place(self, weights: Mapping[str, Weight]) -> dict[str, TensorEntry]:
        entries = {}
        for names in _groups(weights):
            group, are_experts = [weights[name] for name in names], len(names) > 1
            count, alignment = (group[0].shape[0], EXPERT_ALIGNMENT) if are_experts else (1, TENSOR_ALIGNMENT)
            *starts, size = accumulate((weight.nbytes // count for weight in group), initial=0)
            stride = round_up(size, alignment)
            file, offset = self._reserve(count * stride, alignment)
            self._runs[file].append(_Run(offset, group, count, stride))
            for name, weight, start in zip(names, group, starts, strict=True):
                entries[name] = TensorEntry(
                    weight.format, weight.shape, file, offset + start, stride * are_experts
                )
        return entries

    def _reserve(self, size: int, alignment: int) -> tuple[str, int]:
        file = next(reversed(self._sizes), "")
        offset = round_up(self._sizes.get(file, 0), alignment)
        if not file or offset + size > FILE_BYTES:
            file, offset = f"weights-{len(self._sizes) + 1:05}{WEIGHTS_SUFFIX}", 0
        self._sizes[file] = offset + size
        return file, offset


def tokenizer_files(source: Path | Fields) -> dict[str, bytes]:
    if isinstance(source, Path):
        files = {name: read_bytes(source / name) for name in TOKENIZER_FILES if (source / name).exists()}
        return _with_listed_templates(files, source) if (source / TEMPLATE_FOLDER).is_dir() else files
    stated = {key: value for key, value in source.values.items() if key.startswith("tokenizer.")}
    return {GGUF_TOKENIZER: json.dumps(stated, ensure_ascii=False, separators=(",", ":")).encode()}


def _with_listed_templates(files: dict[str, bytes], source: Path) -> dict[str, bytes]:
    """A converted folder has no subfolders, so its named templates move into the tokenizer's settings."""
    listed = [{"name": name, "template": text} for name, text in named_templates(source).items()]
    settings = {**read_json(source / "tokenizer_config.json", optional=True).values, "chat_template": listed}
    # A template file would take the place of the whole list.
    kept = {name: data for name, data in files.items() if name != "chat_template.jinja"}
    return kept | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def layer_order(name: str) -> tuple[int, str]:
    """Return a sort key that puts the tensors of no layer first, and then each layer's."""
    first, _, rest = name.partition(".")
    number = rest.partition(".")[0]
    return int(number) if first == "blk" and number.isdecimal() else -1, name


def _groups(weights: Mapping[str, Weight]) -> Iterator[list[str]]:
    """Yield each tensor alone, and after those each layer's three stacks of experts together."""
    names, moes = sorted(weights, key=layer_order), []
    for gate in (name for name in names if name.endswith(EXPERT_PARTS[0])):
        parts = [gate.removesuffix(EXPERT_PARTS[0]) + part for part in EXPERT_PARTS]
        if all(part in weights and weights[part].shape[:-2] == weights[gate].shape[:1] for part in parts):
            moes.append(parts)
    routed = {name for parts in moes for name in parts}
    yield from ([name] for name in names if name not in routed)
    yield from moes


def _write_run(sink: Sink, run: _Run) -> None:
    for number in range(run.shares):
        sink.pad_to(run.offset + number * run.stride)
        for weight in run.weights:
            rows = weight.rows // run.shares
            sink.write_rows(weight, range(number * rows, (number + 1) * rows))
