"""Loads an adapter as one low-rank update for each of the model's matmuls that it changes.

The base's weights stay as they are, quantized or offloaded. An update is float16 and always on the device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from sluice.errors import ModelError
from sluice.kernels.backend import COLUMN_MULTIPLE
from sluice.kernels.operands import Matrix
from sluice.layers.batch import Activation
from sluice.layers.parameters import Parameters
from sluice.lora.adapters import Adapter
from sluice.lora.stored import Pair
from sluice.quant.formats import F16
from sluice.quant.weight import Weight
from sluice.util.rounding import round_up


@dataclass(frozen=True)
class Update:
    """`down` stacks the A of all a matmul's matrices, and `ups` has each one's B, times its scale.

    Where the back end `adds_low_rank`, an up matrix has only its own columns. Elsewhere each has all of them.
    """

    down: Matrix
    ups: tuple[Matrix, ...]
    reduced: Activation  # the product with `down`
    products: Activation  # float32 room for that product and the matmul's own


Updates = Mapping[Matrix, Update]  # by the first matrix of each matmul


def load_updates(parameters: Parameters, adapter: Adapter) -> Updates:
    """Call it once the model is built from `parameters`."""
    changed = [group for group in parameters.matmuls if any(each.name in adapter.pairs for each in group)]
    if adapter.pairs.keys() - {matrix.name for group in changed for matrix in group}:
        raise parameters.refuse(
            f"{adapter.description} adapts feed-forward blocks, which sparsity replaces; leave out --sparsity"
        )
    before = parameters.requirements.matrix_bytes
    updates = {group[0]: _load_update(parameters, adapter, group) for group in changed}
    parameters.requirements.adapter_bytes += parameters.requirements.matrix_bytes - before
    return updates


def _load_update(parameters: Parameters, adapter: Adapter, matrices: Sequence[Matrix]) -> Update:
    """Zeros fill each rank up to what kernels take, and stand in for a matrix that has no pair."""
    pairs = [adapter.pairs.get(matrix.name, ()) for matrix in matrices]
    ranks = [round_up(max(1, sum(pair.rank for pair in own)), COLUMN_MULTIPLE) for own in pairs]
    *starts, rank = accumulate(ranks, initial=0)
    rows, columns = sum(matrix.rows for matrix in matrices), matrices[0].columns

    def load(name: str, shape: tuple[int, int], write: Callable[[Tensor], None]) -> Matrix:
        return parameters.matrix(name, Weight(F16, shape, partial(_fill, adapter, shape, write)))

    def write_downs(values: Tensor) -> None:
        for own, start in zip(pairs, starts, strict=True):
            _stack([pair.a.decode() for pair in own], values[start:])

    def write_up(own: Sequence[Pair], start: int, values: Tensor) -> None:
        _stack([pair.b.decode().T * pair.scale for pair in own], values.T[start:])

    down, ups = load(f"{matrices[0].name}.lora_a", (rank, columns), write_downs), []
    for matrix, own, start, width in zip(matrices, pairs, starts, ranks, strict=True):
        start, width = (0, width) if parameters.backend.adds_low_rank else (start, rank)
        ups.append(load(f"{matrix.name}.lora_b", (matrix.rows, width), partial(write_up, own, start)))
    parameters.note_matmul(rank + rows, columns)
    reduced = parameters.activation("lora inputs", rank)
    return Update(down, tuple(ups), reduced, parameters.activation("lora sums", rank + rows, torch.float32))


def _stack(parts: Sequence[Tensor], out: Tensor) -> None:
    for part in parts:
        out[: len(part), : part.shape[1]] = part
        out = out[len(part) :]


def _fill(
    adapter: Adapter, shape: tuple[int, int], write: Callable[[Tensor], None], first_row: int, out: Tensor
) -> None:
    write(values := torch.zeros(shape, dtype=torch.float16))
    if not values.isfinite().all():
        raise ModelError(
            f"{adapter.description} has values that are not finite in float16; lower its scale, or use an "
            "earlier checkpoint of its training"
        )
    out.view(torch.float16).copy_(values[first_row : first_row + len(out)])
