"""Decides how many experts a block becomes, and how wide they are."""

from dataclasses import dataclass

from sluice.checkpoint import Checkpoint
from sluice.checkpoint.recipes import Recipe
from sluice.errors import InputError, ModelError
from sluice.kernels.backend import COLUMN_MULTIPLE, MAX_EXPERTS, MAX_USED_EXPERTS
from sluice.kernels.shapes import ExpertShape
from sluice.quant.formats import Q8_0
from sluice.specs.blocks import Mlp, Moe
from sluice.util.arguments import whole_number
from sluice.util.rounding import ceil_div


@dataclass(frozen=True)
class Cut:
    """A block becomes `count` experts, of which `used` run. Places that no neuron takes hold zeros."""

    count: int
    used: int
    width: int

    @property
    def shared(self) -> int:
        """The number of experts beyond what a router can choose. They come first, and always run as one."""
        return max(0, self.used - MAX_USED_EXPERTS)

    @property
    def shape(self) -> ExpertShape:
        count, used = self.count - self.shared, self.used - self.shared
        return ExpertShape(count, used, self.width, self.shared * self.width, weighted=False)


def check_counts(count: int, used: int) -> None:
    whole_number("--num-experts", count, 2, MAX_EXPERTS)
    whole_number("--top-k", used, 1, count)


def dense_width(source: Checkpoint) -> int:
    blocks = source.config.blocks(Mlp)
    if not all(block.is_plain for block in blocks):
        raise ModelError(
            f"moeify needs plain SwiGLU blocks, and {source.name} has GeGLU or squared ReLU, or norms their "
            "output; use it as it is"
        )
    if len(set(blocks)) != 1 or len(blocks) != len(source.config.layers):
        raise ModelError(f"moeify needs a dense block of one width in every layer, unlike {source.name}")
    return blocks[0].width


def plan_cut(source: Checkpoint, count: int, used: int, recipe: Recipe | None) -> Cut:
    """An expert's width is the length of its down matrix's rows, which must hold whole blocks."""
    if moe := source.config.first(Moe):
        raise ModelError(
            f"{source.name} is already a mixture of {moe.shape.count} experts; use it as it is, "
            "or give a dense model"
        )
    neurons = dense_width(source)
    if count > (most := neurons // COLUMN_MULTIPLE):
        raise InputError(
            f"--num-experts is {count}, but a block of {source.name} has {neurons} neurons and an "
            f"expert needs {COLUMN_MULTIPLE}; give {most} or fewer"
        )
    formats = [weight.format for name, weight in source.weights.items() if name.endswith(".ffn_down.weight")]
    quantized = any(format.block_size > 1 for format in (*formats, *(recipe.body if recipe else ())))
    multiple = Q8_0.block_size if quantized else COLUMN_MULTIPLE
    return Cut(count, used, ceil_div(neurons, count * multiple) * multiple)
