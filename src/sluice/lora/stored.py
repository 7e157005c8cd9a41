"""An adapter as its file holds it, whichever the format."""

from collections.abc import Iterable
from dataclasses import dataclass

from sluice.errors import ModelError
from sluice.quant.weight import Weight
from sluice.specs.transforms import Layout

MERGE = "merge the adapter into the model, and run that"


@dataclass(frozen=True)
class Pair:
    """The update `scale * b @ a` of one matrix. `a` is `[rank, inputs]`, and `b` is `[outputs, rank]`."""

    module: str  # the file's name for the matrix
    a: Weight
    b: Weight
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class StoredAdapter:
    """`pairs` have GGUF's names, and are in the `layout` of the model files that the adapter was made for."""

    pairs: dict[str, Pair]
    layout: Layout
    tiled: bool = False  # whether DeltaNet's value heads are in llama.cpp's order


def paired(source: str, tensors: Iterable[tuple[str, Weight]], endings: tuple[str, str]) -> list[Pair]:
    """Pair each module's A and B, whose names have these endings. Any other tensor is refused."""
    halves: dict[str, dict[str, Weight]] = {}
    for name, weight in tensors:
        if not (ending := next(filter(name.endswith, endings), None)):
            raise ModelError(
                f"{source} changes {name!r:.120} otherwise than by a linear layer's LoRA, which Sluice does "
                f"not run; {MERGE}"
            )
        halves.setdefault(name.removesuffix(ending), {})[ending] = weight
    if not halves:
        raise ModelError(f"{source} holds no tensors; save or download the adapter again")
    for module, own in halves.items():
        if len(own) < len(endings):
            raise ModelError(f"{source} has half of the LoRA of {module!r:.120}; save or download it again")
    return [Pair(module, own[endings[0]], own[endings[1]]) for module, own in halves.items()]
