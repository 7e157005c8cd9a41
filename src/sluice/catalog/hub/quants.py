"""Chooses among a model's quantizations, by the machine's total memory so that the choice does not vary."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sluice.catalog.hub.tags import label
from sluice.catalog.shards import unsharded_stem
from sluice.system import memory, processors
from sluice.system.card_support import find_obstacle
from sluice.util.units import GIB, readable_size

# Weights may take this share of a memory, less these bytes. The rest is for the context and other programs.
WEIGHT_SHARE, VRAM_RESERVE, RAM_RESERVE = 0.8, 1 * GIB, 3 * GIB
QUICK_ON_CPU = 2 * GIB  # A model of this size decodes faster than anyone reads.
FULL_BITS, GOOD_BITS = 8, 4  # More bits than the first gain nothing, and fewer than the second lose much.
# This leaves out the types of llama.cpp's forks, and those that llama.cpp has dropped, such as Q4_0_4_4.
_RUNS = re.compile(
    r"(UD-)?(T?Q\d_[01]|Q\d_K(_(S|M|X*L))?|IQ\d_(X*S|M|NL)|(MX|NV)FP4(_MOE)?|B?FP?(16|32))", re.IGNORECASE
)


class Choice(NamedTuple):
    file: str
    reason: str


def are_one_model(files: list[str]) -> bool:
    """Tell whether the files' names differ only in their quantizations."""

    def series(file: str) -> str:
        stem = unsharded_stem(file).rpartition("/")[2].lower()
        return re.sub(r"[\W_]|imatrix", "", stem.replace(label(file).lower(), ""))

    return len(set(map(series, files))) == 1


def candidates(files: list[str]) -> list[str]:
    return [file for file in files if _RUNS.fullmatch(label(file))]


def best_quantization(sizes: Mapping[str, int]) -> Choice:
    """Choose among `candidates`, given the bytes of each."""
    gpus = processors.detect_gpus()
    vram, ram = gpus[0].memory if gpus and not find_obstacle(gpus) else 0, memory.total_ram()
    in_vram, in_ram = max(0, WEIGHT_SHARE * vram - VRAM_RESERVE), max(0, WEIGHT_SHARE * ram - RAM_RESERVE)
    card, host = f"{readable_size(vram)} of VRAM", f"{readable_size(ram)} of RAM"

    def best(room: float, fewest_bits: int, most_bits: int) -> str | None:
        fitting = [file for file in sizes if sizes[file] <= room and fewest_bits <= _bits(file) <= most_bits]
        # At equal bits, the old types with one scale for each block are the worst.
        return max(
            fitting,
            key=lambda file: (_bits(file), label(file)[-1] not in "01", sizes[file], file),
            default=None,
        )

    if file := best(in_vram if vram else min(in_ram, QUICK_ON_CPU), GOOD_BITS, FULL_BITS):
        fit = f"fits {card} with room for a context" if vram else f"is quick on the CPU and fits {host}"
        return Choice(file, f"it is the most exact, up to {FULL_BITS} bits, that {fit}")
    if file := best(in_vram + in_ram, 0, GOOD_BITS):
        both = f"{card} and {host} together" if vram else host
        if _bits(file) < GOOD_BITS:
            return Choice(file, f"it is the most exact that fits {both} with room for a context")
        return Choice(file, f"it fits {both} with room for a context, and more bits would be slower")
    file = min(sizes, key=lambda file: (sizes[file], file))
    fits = sizes[file] <= in_vram + in_ram
    return Choice(file, "it is the smallest" + ", though it may not fit this machine's memory" * (not fits))


def _bits(file: str) -> int:
    """Q8_K_XL and its like keep many tensors in 16 bits."""
    name = label(file).upper()
    return 16 if "Q8_K" in name else int(re.findall(r"\d+", name)[0])
