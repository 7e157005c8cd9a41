"""Kernel launches as plain records, so that all that a recording needs can be compiled at once."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor, UntypedStorage

Argument: TypeAlias = "Tensor | Address | int | float | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Address:
    """Of memory that is no tensor of the card's."""

    value: int

    def data_ptr(self) -> int:
        return self.value


@dataclass(frozen=True)
class Module:
    """A file of `source/` with values for its macros. A `specific` one is for just its card."""

    file: str
    macros: tuple[tuple[str, str], ...]
    specific: bool = False

    @staticmethod
    def of(file: str, **macros: int | str) -> "Module":
        values = {
            name: value if isinstance(value, str) else str(int(value)) for name, value in macros.items()
        }
        return Module(file, tuple(sorted(values.items())))


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel takes one struct, whose members are `arguments`.

    A tensor, an address or None is a pointer, an int an int, a float a float, and a tuple a struct that has a
    pointer. A launch that is `aside` runs beside the others, ordered with them only by events. One that
    `writes_tables` of a step is over before the next one starts, since kernels read those ahead.
    """

    module: Module
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    aside: bool = False
    writes_tables: bool = False

    def packed_arguments(self) -> bytes:
        layout: list[str] = []
        values: list[float] = []
        _flatten(self.arguments, layout, values)
        return struct.pack("".join(layout), *values)


Call: TypeAlias = Launch | Callable[[], object]  # the latter is a library call, which no graph holds


class Replay:
    """Calls `starts` in order. Kernels have only addresses, so it keeps the launches' memory alive."""

    def __init__(self, starts: Sequence[Callable[[], object]], launches: Sequence[Launch]) -> None:
        self._starts = starts
        self._memory = {storage for launch in launches for storage in _storages(launch.arguments)}

    def __call__(self) -> None:
        for start in self._starts:
            start()


def may_start_early(launches: Sequence[Launch]) -> list[bool]:
    """For each launch of a graph, whether it may start while the one before it still runs."""
    return [index == 0 or not launches[index - 1].writes_tables for index in range(len(launches))]


def _storages(argument: Argument) -> Iterator[UntypedStorage]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from _storages(member)
    elif isinstance(argument, Tensor):
        yield argument.untyped_storage()


def _flatten(argument: Argument, layout: list[str], values: list[float]) -> None:
    if isinstance(argument, tuple):
        layout.append("0P")
        for member in argument:
            _flatten(member, layout, values)
        layout.append("0P")
    elif isinstance(argument, int | float):
        layout.append("i" if isinstance(argument, int) else "f")
        values.append(argument)
    else:
        layout.append("P")
        values.append(0 if argument is None else argument.data_ptr())
