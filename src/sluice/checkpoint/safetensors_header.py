"""The safetensors container: a length, a JSON table of tensors, then their bytes."""

import json
import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sluice.checkpoint.fields import MAX_COUNT
from sluice.checkpoint.files import MAX_HEADER_BYTES, ModelFile, WeightFiles
from sluice.checkpoint.shards import require_shards
from sluice.errors import ModelError
from sluice.quant.formats import BF16, F16, F32
from sluice.quant.weight import Weight

DTYPES = {entry.name: entry for entry in (F32, F16, BF16)}
LENGTH_BYTES = 8
MAX_DIMENSIONS = 8


@dataclass(frozen=True)
class Entry:
    """A tensor that is checked only when `weight` is called, so one that is not needed may be of any type."""

    name: str
    path: Path
    weight: Callable[[], Weight]


def read_entries(paths: list[Path], files: WeightFiles) -> list[Entry]:
    require_shards(paths)
    return [entry for path in paths for entry in _entries(files.open(path), files)]


def _entries(file: ModelFile, files: WeightFiles) -> list[Entry]:
    file.opening()
    length = int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise file.damaged(f"it is not safetensors, as its header claims a length of {length:,} bytes")
    if LENGTH_BYTES + length > file.size:
        raise file.truncated(LENGTH_BYTES + length)
    try:
        table = json.loads(file.read(LENGTH_BYTES, length))
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise file.damaged("its header is not a JSON table of tensors")
    table.pop("__metadata__", None)
    weight = partial(_weight, file, files, LENGTH_BYTES + length)
    return [Entry(name, file.path, partial(weight, name, entry)) for name, entry in table.items()]


def _weight(file: ModelFile, files: WeightFiles, data_offset: int, name: str, entry: Any) -> Weight:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if begin >= 0:
            if dtype not in DTYPES:
                raise ModelError(
                    f"{file.path}: tensor {name!r} has type {dtype!r}, which Sluice does not run; "
                    f"use the model in {', '.join(DTYPES)} with -q, or its GGUF"
                )
            plausible = len(shape) <= MAX_DIMENSIONS and all(
                type(n) is int and 0 < n <= MAX_COUNT for n in shape
            )
            if not plausible or math.prod(shape) * DTYPES[dtype].block_bytes != end - begin:
                claim = f"the shape {reprlib.repr(shape)} in {end - begin:,} bytes"
                raise file.damaged(f"tensor {name!r} claims {claim}")
            return files.weight(file, data_offset + begin, DTYPES[dtype], tuple(shape) or (1,))
    raise file.damaged(f"the header's entry for tensor {name!r} is malformed")
