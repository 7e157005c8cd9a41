"""The ways in which files store tensors differently from how layers take them, each with its inverse.

A transform changes a dict of weights in place, into views that read nothing yet. It leaves a tensor of an
unexpected shape alone, and the model then refuses that tensor by name.
"""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Generic, TypeVar

import torch
from torch import Tensor

from sluice.kernels.shapes import DeltaShape
from sluice.quant import views
from sluice.quant.encode import reencoded
from sluice.quant.formats import Q8_0
from sluice.quant.weight import Weight
from sluice.specs.blocks import Attention, Block, Mlp, Moe
from sluice.specs.config import B, ModelConfig

Weights = dict[str, Weight]
T = TypeVar("T")

DELTA_OUTPUT = "ssm_out.weight"


def in_layers(weights: Weights, tensor: str) -> Iterator[tuple[str, Weight]]:
    """Yield each layer's `blk.N.` prefix and its tensor of that name. `weights` may change meanwhile."""
    for name in [name for name in weights if f".{name}".endswith(f".{tensor}")]:
        yield name.removesuffix(tensor), weights[name]


class Transform(ABC):
    @abstractmethod
    def read(self, weights: Weights, config: ModelConfig) -> None:
        """Turn the tensors that a file stores into those that layers take."""

    @abstractmethod
    def write(self, weights: Weights, config: ModelConfig) -> None:
        """Undo `read`."""

    def sources(self, config: ModelConfig) -> dict[str, str]:
        """Map each matrix that `write` makes of several to one of those, which has the same inputs."""
        return {}


class Layout(Transform):
    """Several transforms, in the order in which they apply to a file that is read."""

    def __init__(self, *transforms: Transform) -> None:
        self._transforms = transforms

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for transform in self._transforms:
            transform.read(weights, config)

    def write(self, weights: Weights, config: ModelConfig) -> None:
        for transform in reversed(self._transforms):
            transform.write(weights, config)

    def sources(self, config: ModelConfig) -> dict[str, str]:
        return {name: source for each in self._transforms for name, source in each.sources(config).items()}

    def by_stored_name(self, of_inputs: Mapping[str, T], config: ModelConfig) -> dict[str, T]:
        """Extend a mapping that describes each matrix's inputs to the matrices that `write` makes."""
        sources = self.sources(config).items()
        return {**of_inputs, **{name: of_inputs[source] for name, source in sources if source in of_inputs}}


class Accepted(Layout):
    """Transforms that only some files have. They are undone when a file is read, and never written."""

    def write(self, weights: Weights, config: ModelConfig) -> None:
        """Leave the tensors as layers take them."""


@dataclass(frozen=True)
class Renamed(Transform):
    """With a `kind`, only the layers that have such a block use the stored name."""

    stored: str
    usual: str
    kind: type[Block] | None = None

    def read(self, weights: Weights, config: ModelConfig) -> None:
        own = {f"blk.{layer}." for layer, _ in config.numbered(self.kind)} if self.kind else None
        for layer, _ in in_layers(weights, self.stored):
            if own is None or layer in own:
                weights[layer + self.usual] = weights.pop(layer + self.stored)

    def write(self, weights: Weights, config: ModelConfig) -> None:
        Renamed(self.usual, self.stored, self.kind).read(weights, config)


@dataclass(frozen=True)
class Mapped(Transform):
    """Small tensors whose values a file stores through a function, such as a logarithm."""

    selects: Callable[[str], bool]
    from_stored: Callable[[Tensor], Tensor]
    to_stored: Callable[[Tensor], Tensor]

    def read(self, weights: Weights, config: ModelConfig) -> None:
        weights |= {
            name: views.mapped(weights[name], self.from_stored) for name in filter(self.selects, weights)
        }

    def write(self, weights: Weights, config: ModelConfig) -> None:
        weights |= {
            name: views.mapped(weights[name], self.to_stored) for name in filter(self.selects, weights)
        }


@dataclass(frozen=True)
class Fused(Transform, Generic[B]):
    """One stored matrix, and its bias, that hold the rows of several matrices of a kind of block.

    `parts` gives those matrices in order, each with its number of rows. A matrix that is listed more than
    once is those runs of rows, end to end. With `groups`, the file has one group's share of every run before
    the next group's, as when it keeps the rows of each head together.
    """

    name: str
    kind: type[B]
    parts: Callable[[B], Sequence[tuple[str, int]]]
    groups: Callable[[B], int] = lambda block: 1

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for stored, names, sizes, groups in self._tensors(config):
            shape = (sum(sizes),) if stored.endswith(".bias") else (sum(sizes), config.hidden_size)
            already_split = any(name in weights for name in names if name != stored)
            if stored in weights and weights[stored].shape == shape and not already_split:
                runs = defaultdict(list)
                for name, run in zip(names, views.split(weights.pop(stored), sizes, groups), strict=True):
                    runs[name].append(run)
                weights |= {name: views.joined(own) for name, own in runs.items()}

    def write(self, weights: Weights, config: ModelConfig) -> None:
        for stored, names, sizes, groups in self._tensors(config):
            if names[0] in weights:
                whole = views.joined([weights.pop(name) for name in dict.fromkeys(names)])
                weights[stored] = views.interleaved(whole, sizes, groups)

    def sources(self, config: ModelConfig) -> dict[str, str]:
        return {stored: names[0] for stored, names, _, _ in self._tensors(config)}

    def _tensors(self, config: ModelConfig) -> Iterator[tuple[str, list[str], Sequence[int], int]]:
        for layer, block in config.numbered(self.kind):
            (parts, sizes), groups = zip(*self.parts(block), strict=True), self.groups(block)
            for suffix in ("weight", "bias") if groups == 1 else ("weight",):
                stored, *names = (f"blk.{layer}.{name}.{suffix}" for name in (self.name, *parts))
                yield stored, names, sizes, groups


class InterleavedRope(Transform):
    """Queries and keys in the order of a RoPE that turns neighbouring dimensions (llama.cpp's Llama)."""

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for name, size in self._tensors(weights, config):
            weights[name] = views.halves_first(weights[name], size)

    def write(self, weights: Weights, config: ModelConfig) -> None:
        for name, size in self._tensors(weights, config):
            heads = torch.arange(0, weights[name].shape[0], size)
            weights[name] = views.in_order(
                weights[name], (heads[:, None] + views.swapped(2, size // 2)).flatten()
            )

    @staticmethod
    def _tensors(weights: Weights, config: ModelConfig) -> Iterator[tuple[str, int]]:
        for layer, block in config.numbered(Attention):
            for tensor in (
                f"attn_{part}{end}" for part in "qk" for end in (".weight", ".bias", "_norm.weight")
            ):
                weight = weights.get(name := f"blk.{layer}.{tensor}")
                if weight and weight.shape[0] % block.head_size == 0 and len(weight.shape) <= 2:
                    yield name, block.head_size


@dataclass(frozen=True)
class Flattened(Transform):
    """A matrix that files store with more or fewer dimensions of size 1. Every reader takes it without."""

    name: str

    def read(self, weights: Weights, config: ModelConfig) -> None:
        weights |= {layer + self.name: views.flattened(each) for layer, each in in_layers(weights, self.name)}

    def write(self, weights: Weights, config: ModelConfig) -> None:
        """Leave it as a matrix."""


class TransposedExperts(Accepted):
    """Stacks that may hold each expert as `[inputs, outputs]`. Of a layer's two, at most one is square."""

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for layer, block in config.numbered(Moe):
            count, hidden, width = block.shape.count, config.hidden_size, block.shape.width
            shapes = {
                f"blk.{layer}.ffn_gate_up_exps.weight": (count, hidden, 2 * width),
                f"blk.{layer}.ffn_down_exps.weight": (count, width, hidden),
            }
            if all(name in weights and weights[name].shape == shape for name, shape in shapes.items()):
                weights |= {name: self._transposed(weights[name]) for name in shapes}

    @staticmethod
    def _transposed(stack: Weight) -> Weight:
        if stack.format.block_size == 1:
            return views.transposed(stack)
        message = f"the {stack.format.name} experts are stored transposed, so they are rounded to Q8_0"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return reencoded(views.transposed(stack), Q8_0)


class AlternatingExperts(Accepted):
    """A stack, and its biases, in which each gate's row is followed by its up projection's."""

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for layer, block in config.numbered(Moe):
            count, width, stem = block.shape.count, block.shape.width, f"blk.{layer}.ffn_"
            stack, biases = (f"{stem}gate_up_exps.{kind}" for kind in ("weight", "bias"))
            if stack in weights and weights[stack].shape[:-1] == (count, 2 * width):
                weights[stack] = views.halves_first(weights[stack], 2 * width)
            if biases in weights and weights[biases].shape == (count, 2 * width):
                both = weights.pop(biases)
                for first, part in enumerate(("gate", "up")):
                    own = itemgetter((..., slice(first, None, 2)))
                    weights[f"{stem}{part}_exps.bias"] = views.mapped(both, own, (count, width))


class SpareKeysAndValues(Accepted):
    """The unused tensors that a file may keep for layers that read another layer's KV cache."""

    def read(self, weights: Weights, config: ModelConfig) -> None:
        for layer, block in config.numbered(Attention):
            if block.kv_source is not None:
                for tensor in ("k.weight", "k.bias", "v.weight", "v.bias", "k_norm.weight"):
                    weights.pop(f"blk.{layer}.attn_{tensor}", None)


def tiled_orders(shape: DeltaShape) -> dict[str, Tensor]:
    """Return the order that tiles each DeltaNet tensor's value heads. `ssm_out` has it in its columns."""
    group, keys = shape.value_heads // shape.key_heads, shape.channels - shape.values
    heads = views.swapped(shape.key_heads, group)
    values = views.swapped(shape.key_heads, group, shape.value_size)
    return {
        **dict.fromkeys(
            ("attn_qkv.weight", "ssm_conv1d.weight"), torch.cat([torch.arange(keys), keys + values])
        ),
        **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias", DELTA_OUTPUT), heads),
        "attn_gate.weight": values,
    }


def _qkv(block: Attention) -> list[tuple[str, int]]:
    queries = block.query_width * (2 if block.gated else 1)  # The gates are still among the queries here.
    return [("attn_q", queries), ("attn_k", block.key_width), ("attn_v", block.key_width)]


DECAY_LOGARITHM = Mapped(lambda name: name.endswith(".ssm_a"), lambda x: -x.exp(), lambda x: (-x).log())
FUSED_QKV = Fused("attn_qkv", Attention, _qkv)
FUSED_GATE_UP = Fused("ffn_up", Mlp, lambda block: [("ffn_gate", block.width), ("ffn_up", block.width)])
