"""Writes safetensors shards and their index, from tensors whose bytes come later."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sluice.catalog.safetensors_header import LENGTH_BYTES
from sluice.catalog.shards import INDEX, SINGLE
from sluice.checkpoint.safetensors.header import RAW_TYPES
from sluice.commands.convert.sink import FILE_BYTES, Sink


class Described(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * RAW_TYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Group:
    """Tensors that stay in one shard, and the function that writes them in that order."""

    tensors: list[Described]
    write: Callable[[Sink], None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Shards:
    def __init__(self, groups: Iterable[Group]) -> None:
        shards: list[list[Group]] = []
        room = total = 0
        for group in groups:
            if not shards or group.nbytes > room:
                shards.append([])
                room = FILE_BYTES
            shards[-1].append(group)
            room, total = room - group.nbytes, total + group.nbytes
        names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
        self._shards = dict(zip(names if len(shards) > 1 else [SINGLE], shards, strict=True))
        self._heads = {name: _header(shard) for name, shard in self._shards.items()}
        if len(shards) > 1:
            files = {
                tensor.name: name
                for name, shard in self._shards.items()
                for group in shard
                for tensor in group.tensors
            }
            self._heads[INDEX] = json_bytes({"metadata": {"total_size": total}, "weight_map": files})
        self.size = total + sum(map(len, self._heads.values()))

    def write(self, folder: Path, advance: Callable[[int], None]) -> None:
        for name, head in self._heads.items():
            with closing(Sink(folder / name, advance)) as sink:
                sink.write(head)
                for group in self._shards.get(name, ()):
                    group.write(sink)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _header(groups: list[Group]) -> bytes:
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in (tensor for group in groups for tensor in group.tensors):
        place = [offset, offset := offset + tensor.nbytes]
        table[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": place}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)  # This aligns the data.
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
