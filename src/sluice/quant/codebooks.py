"""The IQ types' code books, which the gguf package holds. Every back end takes them from here."""

import functools

import torch
from torch import Tensor

GRIDS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")  # IQ1_M shares IQ1_S's


@functools.cache
def grid(name: str) -> Tensor:
    """int8 `[entries, 8]`, or `[entries, 4]` for the IQ3 types. Only IQ1_S has negative values."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return torch.tensor(kind.grid.reshape(kind.grid_shape), dtype=torch.int8)


@functools.cache
def nonlinear_levels() -> Tensor:
    """int8 `[16]`: what the codes of IQ4_NL and IQ4_XS stand for."""
    from gguf import quants

    return torch.tensor(quants.IQ4_NL.kvalues, dtype=torch.int8)
