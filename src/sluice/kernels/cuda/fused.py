"""Which products go, with their norm, to a kernel that only some cards have."""

from collections.abc import Sequence

from torch import Tensor

from sluice.kernels.cuda import vector, warpgroups
from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Launch
from sluice.kernels.cuda.matrices import Product
from sluice.kernels.operands import Norm


def one_token(
    card: Card, products: Sequence[Product], x: Tensor, norm: Norm | None, normalized: Tensor | None = None
) -> list[Launch]:
    """The launches of vector.cu, or none if it does not take all the products."""
    launches = []
    for product in products:
        shape = vector.choose_shape(card, product)
        if shape is None or product.out.data_ptr() == x.data_ptr():  # a block would read what another wrote
            return []
        launches.append(vector.launch(product, shape, x, norm, normalized))
    return launches


def many_tokens(
    card: Card, products: Sequence[Product], x: Tensor, norm: Norm | None, room: Tensor, *, long_step: bool
) -> list[Launch]:
    """The same for warpgroups.cu. The other way is cuBLAS in a `long_step`, and otherwise product.cu."""
    launches = []
    for product in products:
        quicker = long_step or warpgroups.beats_product(product)
        shape = warpgroups.choose_shape(card, product, len(room)) if quicker else None
        if shape is None:
            return []
        launches += warpgroups.launches(product, shape, x, norm, room)
    return launches
