"""Derives a draft's dimensions from those of its target model."""

import math
from dataclasses import dataclass

from sluice.specs.config import ModelConfig
from sluice.util.rounding import ceil_div, round_up

TAPS = 6
LARGE_TARGET = 2048  # From this hidden size on, the draft uses the larger head size.
SMALL_HEAD, LARGE_HEAD = 64, 128
GROUP = 4  # the most query heads per KV head
FEWEST_KV_HEADS = 4  # Values carry the tokens that a draft copies, so even a small draft needs several heads.
FFN_RATIO, FFN_MULTIPLE = 3, 256


@dataclass(frozen=True)
class DraftShape:
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    taps: tuple[int, ...]  # the target layers whose hidden states the draft reads
    block: int
    window: int  # the longest sequence in training and the sliding window, so no distance is new later
    vocabulary: int
    target_layers: int
    max_context: int

    @property
    def features(self) -> int:
        return len(self.taps) * self.hidden

    @property
    def matrices(self) -> dict[str, tuple[int, int, int]]:
        """The shape of each kind of matrix, stacked over the layers as `[layers, outputs, inputs]`."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "fc": (1, self.hidden, self.features),
            "q_proj": (self.layers, queries, self.hidden),
            "k_proj": (self.layers, keys, self.hidden),
            "v_proj": (self.layers, keys, self.hidden),
            "o_proj": (self.layers, self.hidden, queries),
            "gate_proj": (self.layers, self.ffn, self.hidden),
            "up_proj": (self.layers, self.ffn, self.hidden),
            "down_proj": (self.layers, self.hidden, self.ffn),
        }

    @property
    def parameters(self) -> int:
        norms = 2 * self.hidden + 2 * self.layers * (self.hidden + self.head_size)
        return norms + sum(map(math.prod, self.matrices.values()))


def choose_shape(target: ModelConfig, layers: int, block: int, window: int) -> DraftShape:
    hidden = target.hidden_size
    head_size = LARGE_HEAD if hidden >= LARGE_TARGET else SMALL_HEAD
    fewest_heads = ceil_div(hidden, head_size)
    kv_heads = max(min(FEWEST_KV_HEADS, fewest_heads), ceil_div(fewest_heads, GROUP))
    return DraftShape(
        hidden=hidden,
        ffn=round_up(FFN_RATIO * hidden, FFN_MULTIPLE),
        layers=layers,
        heads=round_up(fewest_heads, kv_heads),
        kv_heads=kv_heads,
        head_size=head_size,
        taps=_spread_taps(len(target.layers)),
        block=block,
        window=window,
        vocabulary=target.vocabulary,
        target_layers=len(target.layers),
        max_context=target.max_context,
    )


def _spread_taps(layers: int) -> tuple[int, ...]:
    """Spreads the target layers evenly, without the last: `transformers` reports that only normalized."""
    last = max(0, layers - 2)
    first = 1 if last >= TAPS else 0
    return tuple(sorted({round(first + (last - first) * tap / (TAPS - 1)) for tap in range(TAPS)}))
