"""Keeps the matrices of a quantized draft in the cache folder, so that only its first load encodes them.

Each matrix is a safetensors file with its encoded rows and their checksum. Its name is a hash of all that the
rows depend on, so there is no index, and a file that is missing or damaged is just encoded again.
"""

import hashlib
import os
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib import metadata
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sluice.checkpoint.recipes import Recipe
from sluice.checkpoint.record import Checkpoint
from sluice.quant.weight import Weight
from sluice.util.cache_folder import cache_folder, write_whole
from sluice.util.units import GIB

FORMAT = 1
MAX_BYTES = 8 * GIB
MAX_MATRIX_BYTES = GIB // 2  # A matrix is held in RAM while it loads, for which the plan has no entry.


def quantized(draft: Checkpoint, recipe: Recipe) -> Checkpoint:
    """Apply the recipe. Nothing is encoded or stored until a matrix is read."""
    weights = recipe.apply(draft.weights)
    encoded = {
        name: weight
        for name, weight in weights.items()
        if weight is not draft.weights[name] and weight.nbytes <= MAX_MATRIX_BYTES
    }
    if sum(weight.nbytes for weight in encoded.values()) > MAX_BYTES:  # It would evict its own start.
        return replace(draft, weights=weights)
    rows_of = lru_cache(1)(_Entries(_identity(draft), encoded).rows)

    def fill(name: str, first_row: int, out: Tensor) -> None:
        out.copy_(rows_of(name)[first_row : first_row + len(out)])

    def close() -> None:
        rows_of.cache_clear()
        draft.close()

    weights |= {name: replace(weight, fill=partial(fill, name)) for name, weight in encoded.items()}
    return replace(draft, weights=weights, close=close)


def _identity(draft: Checkpoint) -> str:
    """No write or replacement keeps a file's ctime. Another release may encode the rows otherwise."""
    files = [path.stat() for path in draft.paths if path.is_file()]
    stamps = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in files]
    releases = [each.version for each in metadata.distributions(name="sluice-llm")]
    return repr((FORMAT, releases, stamps, draft.config))


class _Entries:
    def __init__(self, identity: str, weights: Mapping[str, Weight]) -> None:
        self._identity, self._weights = identity, weights
        self._folder, self._writable = cache_folder("drafts"), True

    def rows(self, name: str) -> Tensor:
        weight = self._weights[name]
        key = hashlib.sha256(repr((self._identity, name, weight.format.name, weight.shape)).encode())
        path = self._folder / f"{key.hexdigest()}.safetensors"
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            rows = file.get_tensor("rows")
            fits = rows.dtype == torch.uint8 and rows.shape == (weight.rows, weight.row_bytes)
            if fits and file.metadata() == _checksum(rows):
                with suppress(OSError):
                    os.utime(path)
                return rows
        rows = weight.read()
        if self._writable:
            self._store(path, rows)
        return rows

    def _store(self, path: Path, rows: Tensor) -> None:
        try:
            write_whole(path, save({"rows": rows}, _checksum(rows)))
        except OSError as error:
            self._writable = False
            message = (
                f"the quantized draft cannot be kept in {self._folder} ({error.strerror}), so every "
                "load quantizes it again; make room there, or set SLUICE_CACHE to another folder"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        with suppress(OSError):  # Another process may be evicting too.
            self._evict()

    def _evict(self) -> None:
        """Delete the least recently used files, which include any that an interrupted write has left."""
        files = {path: path.stat() for path in self._folder.rglob("*.safetensors")}
        room = MAX_BYTES
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (room := room - files[path].st_size) < 0:
                path.unlink()


def _checksum(rows: Tensor) -> dict[str, str]:
    return {"crc32": str(zlib.crc32(rows.numpy().data))}
