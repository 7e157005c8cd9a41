"""The transformer that all towers share, and the ways in which they cut up and join a grid of patches.

A layer takes the patches in slices and yields after each. That bounds its memory, and the time for which
other work waits.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sluice.specs.blocks import Shapes
from sluice.vision.weights import CLAMPS, Loaded

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "silu": functional.silu,
}
SLICE_ROWS = {"cpu": 1024, "cuda": 4096}
VISITING_ROWS = 512  # the slice of a layer that is only visiting a card
VISITING_SLACK = 48 << 20  # for PyTorch's kernels and the rounding of its allocator
MAX_SCORES = 4 << 20  # Heads are taken together while their scores stay in a processor's cache.
FLOAT_BYTES = 4

Turns = tuple[Tensor, Tensor]  # cosines and sines, each `[patches, 1, groups, pairs]`


def linear_shapes(name: str, rows: int, columns: int, *, bias: bool) -> Shapes:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def norm_shapes(name: str, size: int, *, bias: bool) -> Shapes:
    return {f"{name}.{kind}": (size,) for kind in ("weight", "bias")[: 1 + bias]}


@dataclass(frozen=True)
class Transformer:
    """Its layers have biases and LayerNorm, or if they are `gated`, RMSNorm, a gated MLP and no biases."""

    layers: int
    width: int
    heads: int
    neurons: int
    epsilon: float
    activation: str
    gated: bool = False
    sandwich: bool = False  # Each block's result is normed, and so is every head, so scores are not scaled.
    clamped: bool = False  # Each matmul has bounds for its inputs and its results.

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def shapes(self) -> Shapes:
        width, biased, own = self.width, not self.gated, Shapes()
        matrices = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
        matrices |= {f"ffn_{part}": (self.neurons, width) for part in ("up", "gate")[: 1 + self.gated]}
        for name, shape in (matrices | {"ffn_down": (width, self.neurons)}).items():
            own |= linear_shapes(name, *shape, bias=biased)
            own |= {f"{name}.{bound}": (1,) for bound in CLAMPS if self.clamped}
        norms = {"ln1": width, "ln2": width}
        if self.sandwich:
            norms |= {"attn_post_norm": width, "ffn_post_norm": width}
            norms |= {"attn_q_norm": self.head_size, "attn_k_norm": self.head_size}
        for name, size in norms.items():
            own |= norm_shapes(name, size, bias=biased)
        return {f"v.blk.{layer}.{name}": own[name] for layer in range(self.layers) for name in own}

    def working_bytes(self, patches: int, device: torch.device) -> int:
        """Bound the stream with its queries, keys and values, one slice's results, and a widened matrix."""
        rows = min(patches, SLICE_ROWS[device.type])
        whole, sliced = patches * (4 * self.width + self.head_size), rows * 4 * (self.neurons + self.width)
        scores = max(MAX_SCORES, rows * patches) // 2 if device.type == "cpu" else 0
        return FLOAT_BYTES * (whole + sliced + self.neurons * self.width + scores)

    def visiting_bytes(self, patches: int, dtype: torch.dtype) -> int:
        """Bound what one layer takes of a card, while the stream and the other layers stay in RAM."""
        size, matrix = dtype.itemsize, self.neurons * self.width
        weights = size * (4 * self.width**2 + (3 + self.gated) * matrix)  # One may be widened.
        sliced = min(patches, VISITING_ROWS) * (4 * size * self.neurons + 8 * FLOAT_BYTES * self.width)
        return 3 * patches * self.width * size + weights + sliced + VISITING_SLACK

    def run(self, weights: Loaded, x: Tensor, turns: Turns | None = None) -> Iterator[None]:
        for layer in range(self.layers):
            yield from self.run_layer(weights, layer, x, turns)

    def run_layer(self, weights: Loaded, layer: int, x: Tensor, turns: Turns | None) -> Iterator[None]:
        """Update the float32 stream `[patches, width]` in place."""
        prefix, visits = f"v.blk.{layer}.", weights.card is not None
        weights, step = weights.of_layer(prefix), VISITING_ROWS if visits else SLICE_ROWS[x.device.type]
        slices = [slice(first, first + step) for first in range(0, len(x), step)]
        qkv = x.new_empty(3, self.heads, len(x), self.head_size, dtype=weights.dtype, device=weights.device)
        for rows in slices:
            normed = weights.norm(f"{prefix}ln1", x[rows].to(qkv.device), self.epsilon).to(weights.dtype)
            own_turns = [each[rows].to(qkv.device) for each in turns or ()]
            for part, out in zip("qkv", qkv, strict=True):
                heads = weights.linear(f"{prefix}attn_{part}", normed).unflatten(1, (self.heads, -1))
                if self.sandwich:
                    heads = weights.norm(f"{prefix}attn_{part}_norm", heads, self.epsilon)
                if turns and part != "v":
                    heads = _rotated(heads, *own_turns)
                out[:, rows] = heads.transpose(0, 1)
            yield
        (queries, keys, values), scale = qkv, 1.0 if self.sandwich else self.head_size**-0.5
        for rows in slices:
            attended = _attended(queries[:, rows], keys, values, scale)
            mixed = weights.linear(f"{prefix}attn_out", attended.transpose(0, 1).flatten(1))
            own = x[rows].to(qkv.device, copy=visits)
            self._add(weights, f"{prefix}attn_post_norm", own, mixed)
            self._add(weights, f"{prefix}ffn_post_norm", own, self._mlp(weights, prefix, own))
            if visits:
                x[rows] = own
            yield

    def _mlp(self, weights: Loaded, prefix: str, x: Tensor) -> Tensor:
        normed = weights.norm(f"{prefix}ln2", x, self.epsilon).to(weights.dtype)
        first = weights.linear(f"{prefix}ffn_{'gate' if self.gated else 'up'}", normed)
        neurons = ACTIVATIONS[self.activation](first)
        if self.gated:
            neurons *= weights.linear(f"{prefix}ffn_up", normed)
        return weights.linear(f"{prefix}ffn_down", neurons)

    def _add(self, weights: Loaded, norm: str, x: Tensor, result: Tensor) -> None:
        x += weights.norm(norm, result, self.epsilon) if self.sandwich else result


def _attended(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All are `[heads, patches, size]`.

    On the CPU, PyTorch's fused attention calls MKL, which uses no bfloat16 instructions on AMD's processors.
    Its matmuls do.
    """
    if not queries.is_cpu or queries.dtype != torch.bfloat16:
        return functional.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=scale)[
            0
        ]
    shape, out = (queries.shape[1], keys.shape[1]), queries.new_empty(queries.shape)
    group = min(len(queries), max(1, MAX_SCORES // (shape[0] * shape[1])))
    buffer = queries.new_empty(group, *shape)
    for q, k, v, result in zip(*(each.split(group) for each in (queries, keys, values, out)), strict=True):
        scores = buffer[: len(q)]
        scores.baddbmm_(q, k.mT, beta=0, alpha=scale)
        torch.bmm(torch.softmax(scores, -1, out=scores), v, out=result)
    return out


def axial_turns(grid: Tensor, first: Tensor, second: Tensor, *, apart: bool = False) -> Turns:
    """Return a 2-D RoPE for a grid `[rows, columns, ...]`, from the frequencies for each of its axes.

    A head's first pairs turn with the row and the others with the column, and value i pairs with the one
    half a head on. With `apart`, each half of a head has its pairs within it, and the column comes first.
    """
    rows, columns = torch.meshgrid(*map(torch.arange, grid.shape[:2]), indexing="ij")
    axes = (columns, rows) if apart else (rows, columns)
    angles = torch.cat([axes[0].reshape(-1, 1) * first, axes[1].reshape(-1, 1) * second], 1)
    angles = angles.view(len(angles), 1, 1 + apart, -1).to(grid.device)
    return angles.cos(), angles.sin()


def frequencies(theta: float, count: int) -> Tensor:
    return theta ** -(torch.arange(count) / count)


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = heads.unflatten(2, (cosines.shape[2], 2, -1)).unbind(3)
    return torch.stack([first * cosines - second * sines, second * cosines + first * sines], 3).flatten(2)


def squares(grid: Tensor, side: int) -> Tensor:
    """Cut `[height, width, channels]` into `[rows, columns, side * side, channels]`, dropping any rest."""
    rows, columns = grid.shape[0] // side, grid.shape[1] // side
    whole = grid[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    return whole.transpose(1, 2).flatten(2, 3)


def joined(grid: Tensor, side: int) -> Tensor:
    """Put each square's vectors end to end, as one row of a matrix."""
    return squares(grid, side).flatten(2).flatten(0, 1)


def pooled(grid: Tensor, side: int) -> Tensor:
    return squares(grid, side).mean(2).flatten(0, 1)
