"""Holds and validates the user's options for a training run. This does not import torch."""

from dataclasses import dataclass

from sluice.util.arguments import MAX_SEED, real_number, whole_number
from sluice.util.options import option

PANEL = "Training"
SHORTEST_MINUTES = 0.001
MAX_LAYERS = 16
MAX_BLOCK = 64


@dataclass(frozen=True)
class Recipe:
    minutes: float = option(PANEL, "N", "The time for it all, over all runs ({default}).", default=10)
    answer_share: float = option(PANEL, "X", "Share of the time for answers ({default}).", default=0.35)
    max_tokens: int = option(PANEL, "N", "Tokens an answer may have ({default}).", default=256)
    layers: int = option(PANEL, "N", "The draft's layers ({default}).", default=5)
    block_size: int = option(PANEL, "N", "The anchor and the tokens after it ({default}).", default=16)
    seed: int = option(PANEL, "N", "Of the prompts, first weights and batches ({default}).", default=0)

    def __post_init__(self) -> None:
        real_number("--minutes", self.minutes, SHORTEST_MINUTES)
        real_number("--answer-share", self.answer_share, 0, 0.9)
        whole_number("--max-tokens", self.max_tokens, 2)
        whole_number("--layers", self.layers, 1, MAX_LAYERS)
        whole_number("--block-size", self.block_size, 2, MAX_BLOCK)
        whole_number("--seed", self.seed, 0, MAX_SEED)

    @property
    def seconds(self) -> float:
        return self.minutes * 60
