"""Opens a folder in Sluice's streaming format."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from sluice.catalog.files import ModelFile, read_json
from sluice.catalog.shards import GGUF_TOKENIZER, MANIFEST
from sluice.checkpoint.meta import absent_weights
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.stream.manifest import (
    WEIGHTS_SUFFIX,
    FileEntry,
    TensorEntry,
    read_manifest,
)
from sluice.checkpoint.weight_files import WeightFiles
from sluice.quant import views
from sluice.quant.formats import F32
from sluice.quant.weight import Weight
from sluice.specs.transforms import Weights
from sluice.util.progress import progress

HASH_BYTES = 4 << 20


def stream_folder(path: Path) -> Path | None:
    """Return the streaming folder that `path` is or belongs to, even if it has lost its manifest."""
    if not path.is_dir():
        return path.parent if path.name == MANIFEST or path.suffix == WEIGHTS_SUFFIX else None
    return path if (path / MANIFEST).exists() or any(path.glob(f"weights-*{WEIGHTS_SUFFIX}")) else None


def open_stream(name: str, folder: Path, files: WeightFiles) -> Checkpoint:
    """Check every file's size, and the checksums of all but the weights, which `verify` checks."""
    manifest, opened = read_manifest(folder), {}
    for file_name, entry in manifest.files.items():
        if file_name.endswith(WEIGHTS_SUFFIX):
            opened[file_name] = files.open(folder / file_name)
            _check_size(opened[file_name], entry)
        else:
            with closing(ModelFile(folder / file_name)) as file:
                _check_size(file, entry)
                _check_content(file, entry, lambda count: None)

    def weights(tensors: Mapping[str, TensorEntry]) -> Weights:
        return {tensor: _weight(entry, opened[entry.file], files) for tensor, entry in tensors.items()}

    def verify() -> None:
        with progress("Verifying", sum(file.size for file in opened.values())) as advance:
            for file_name, file in opened.items():
                _check_content(file, manifest.files[file_name], advance)

    return Checkpoint(
        name,
        manifest.config,
        weights(manifest.tensors),
        manifest.sampling,
        manifest.stop_ids,
        read_json(folder / GGUF_TOKENIZER) if GGUF_TOKENIZER in manifest.files else folder,
        files.close,
        files.forget_pages,
        mtp_weights=partial(weights, manifest.mtp_tensors),
        verify=verify,
        suppressed_ids=manifest.suppressed_ids,
    )


def lacks_files(folder: Path, present: Collection[str]) -> bool:
    return not read_manifest(folder).files.keys() <= set(present)


def meta_stream(name: str, folder: Path) -> Checkpoint:
    """Make a meta checkpoint from the manifest alone, which states every weight's shape and format."""
    manifest = read_manifest(folder)
    shapes = {tensor: entry.shape for tensor, entry in manifest.tensors.items()}
    absent = absent_weights(name, folder / MANIFEST, shapes, F32)
    weights = {tensor: replace(absent[tensor], format=manifest.tensors[tensor].format) for tensor in absent}
    return Checkpoint(
        name, manifest.config, weights, manifest.sampling, manifest.stop_ids, folder, is_meta=True
    )


def _weight(entry: TensorEntry, file: ModelFile, files: WeightFiles) -> Weight:
    if not entry.stride:
        return files.weight(file, entry.offset, entry.format, entry.shape)
    starts = range(entry.offset, entry.end, entry.stride)
    return views.stacked([files.weight(file, start, entry.format, entry.shape[1:]) for start in starts])


def _check_size(file: ModelFile, entry: FileEntry) -> None:
    if file.size == entry.size:
        return
    file.opening()
    if file.size < entry.size:
        raise file.truncated(entry.size)
    raise file.damaged(f"it has {file.size:,} bytes, and {MANIFEST} states {entry.size:,}")


def _check_content(file: ModelFile, entry: FileEntry, advance: Callable[[int], None]) -> None:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(min(HASH_BYTES, file.size)))
    for offset in range(0, file.size, HASH_BYTES):
        part = buffer[: file.size - offset]
        file.read_into(offset, part)
        digest.update(part)
        advance(len(part))
    if digest.hexdigest() != entry.sha256:
        raise file.damaged(f"its checksum is not the one in {MANIFEST}")
