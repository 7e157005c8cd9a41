"""Describes how a matrix was quantized, and chooses the block format that holds it."""

import math
import warnings
from dataclasses import dataclass
from enum import Enum, auto

from sluice.quant.formats import BF16, F16, FP8, INT4, MXFP4, NVFP4_64, NVFP4_256, Q4_0, Q4_1, Q8_0, Format
from sluice.quant.weight import Weight
from sluice.util.units import MIB


class Kind(Enum):
    INTEGER = auto()
    FP8 = auto()
    NVFP4 = auto()
    MXFP4 = auto()


@dataclass(frozen=True)
class Scheme:
    kind: Kind
    bits: int
    group: int = 0  # the columns that share a scale; 0 for a whole row
    symmetric: bool = True  # whether every zero point is the middle code
    scattered: bool = False  # whether activation order has spread each group along the row
    extreme: bool = False  # whether the scales lie outside float16's range


FP8_SCHEME = Scheme(Kind.FP8, 8)
NVFP4_SCHEME, MXFP4_SCHEME = Scheme(Kind.NVFP4, 4, 16), Scheme(Kind.MXFP4, 4, 32)


@dataclass(frozen=True)
class Holding:
    format: Format
    rounded: bool = False  # whether the values are encoded again, and not only the codes moved
    obstacle: str | None = None  # why no format as narrow as the codes can hold them


def holding(scheme: Scheme, columns: int) -> Holding:
    if scheme.extreme:
        return Holding(BF16, True, "their scales lie outside float16's range")
    if scheme.scattered:
        return _rounded(scheme, columns, "activation order has scattered their groups")
    if scheme.kind is Kind.INTEGER and scheme.bits == 8 and not scheme.symmetric:
        return _rounded(scheme, columns, "no format has 8-bit codes with zero points")
    for format in _formats(scheme):
        if columns % format.block_size == 0 and (_is_fp4(scheme) or scheme.group % format.block_size == 0):
            narrow = scheme.bits in (4, 8)
            return Holding(format, False, None if narrow else f"no format has their {scheme.bits}-bit codes")
    return _rounded(scheme, columns, "no format's blocks divide their rows and groups")


def streams(scheme: Scheme, columns: int) -> bool:
    """Say whether a format holds the codes as they are, so that they can be repacked as they are read."""
    return holding(scheme, columns).obstacle is None


def _is_fp4(scheme: Scheme) -> bool:
    return scheme.kind in (Kind.NVFP4, Kind.MXFP4)


def _formats(scheme: Scheme) -> tuple[Format, ...]:
    """List the formats that could hold the codes as they are, smallest first."""
    if scheme.kind is Kind.INTEGER:
        return (Q8_0,) if scheme.bits > 4 else (INT4, Q4_0 if scheme.symmetric else Q4_1)
    return {Kind.FP8: (FP8,), Kind.NVFP4: (NVFP4_256, NVFP4_64), Kind.MXFP4: (MXFP4,)}[scheme.kind]


def _rounded(scheme: Scheme, columns: int, obstacle: str) -> Holding:
    """Q8_0's error is small beside that of narrow codes and of E4M3, but not beside that of wide integers."""
    fine = scheme.kind is Kind.INTEGER and scheme.bits > 4
    return Holding(F16 if fine or columns % Q8_0.block_size else Q8_0, True, obstacle)


class Widening:
    """Warns the user, once, about the matrices that no format holds as they are."""

    def __init__(self) -> None:
        self._holdings: set[Holding] = set()
        self._matrices = self._stored_bytes = self._held_bytes = 0

    def note(self, held: Holding, weight: Weight, stored_bytes: int) -> None:
        if held.obstacle:
            self._holdings.add(held)
            self._matrices += math.prod(weight.shape[:-2])
            self._stored_bytes += stored_bytes
            self._held_bytes += weight.nbytes

    def warn(self, name: str) -> None:
        if not self._holdings:
            return
        formats = " or ".join(sorted({held.format.name for held in self._holdings}))
        obstacles = ", or ".join(sorted({str(held.obstacle) for held in self._holdings}))
        rounding = " and are rounded slightly" if any(held.rounded for held in self._holdings) else ""
        warnings.warn(
            f"{name}: {self._matrices:,} of its matrices are held as {formats}, because {obstacles}. "
            f"They take {self._held_bytes / MIB:,.1f} MiB in place of {self._stored_bytes / MIB:,.1f}"
            f"{rounding}, and decoding slows with their size. Another release of the model may avoid that.",
            RuntimeWarning,
            stacklevel=1,
        )
