"""Cards that a plan can be made for by name, and a driver that stands in for one."""

import re
from dataclasses import dataclass, replace

import torch

from sluice.errors import InputError
from sluice.kernels.cuda.driver import Card

GIB = 1 << 30
NO_CARD = "none"
PCIE_BANDWIDTHS = {3: 15.75e9, 4: 31.5e9, 5: 63e9}  # of 16 lanes, by generation


@dataclass(frozen=True)
class CardModel:
    """Published figures. `flops` is the tensor cores' dense rate for FP16 with FP32 sums."""

    card: Card
    memory: int
    bandwidth: float
    pcie_generation: int
    flops: float


CARDS = {
    "rtx-2080": CardModel(Card("RTX 2080", 75, 46, 64 << 10), 8 * GIB, 448e9, 3, 40e12),
    "rtx-3060": CardModel(Card("RTX 3060", 86, 28, 99 << 10), 12 * GIB, 360e9, 4, 25e12),
    "rtx-3090": CardModel(Card("RTX 3090", 86, 82, 99 << 10), 24 * GIB, 936e9, 4, 71e12),
    "rtx-4090": CardModel(Card("RTX 4090", 89, 128, 99 << 10), 24 * GIB, 1008e9, 4, 165e12),
    "rtx-5090": CardModel(Card("RTX 5090", 120, 170, 99 << 10), 32 * GIB, 1792e9, 5, 210e12),
    "h100": CardModel(Card("H100", 90, 132, 227 << 10), 80 * GIB, 3350e9, 5, 989e12),
}
_TYPICAL = CARDS["rtx-4090"]
UNNAMED_CARD = replace(_TYPICAL, card=replace(_TYPICAL.card, name=f"a card like the {_TYPICAL.card.name}"))


def find_card(name: str) -> CardModel | None:
    """None for `NO_CARD`."""
    if _essence(name) == NO_CARD:
        return None
    for key, model in CARDS.items():
        if _essence(key) == _essence(name):
            return model
    raise InputError(
        f"--gpu is {name!r:.80}; use {', '.join(CARDS)} or {NO_CARD}. "
        "For another card, name the nearest and give --vram and --vram-bandwidth"
    )


def _essence(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\W_]", "", name.lower())


def likely_flops(card: Card) -> float:
    """From the listed card that is nearest in capability, and then in size."""

    def distance(model: CardModel) -> tuple[int, int]:
        other = model.card
        return abs(other.capability - card.capability), abs(other.multiprocessors - card.multiprocessors)

    nearest = min(CARDS.values(), key=distance)
    return nearest.flops * card.multiprocessors / nearest.card.multiprocessors


class DescribedDriver:
    """Enough of a `Driver` for a back end to state its sizes. It can neither allocate nor launch."""

    device = torch.device("cuda")

    def __init__(self, card: Card, memory: int) -> None:
        self.card, self._memory = card, memory

    def drives_display(self) -> bool:
        return False

    def free_bytes(self) -> int:
        return self._memory

    def used_bytes(self) -> int:
        return 0

    def release_memory(self) -> None:
        pass
