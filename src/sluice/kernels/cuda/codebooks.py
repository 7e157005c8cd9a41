"""The IQ types' code books as the macros that `source/formats_indexed.cuh` describes."""

import functools

import torch
from torch import Tensor

from sluice.kernels.cuda.launch import Module
from sluice.quant.codebooks import GRIDS, grid, nonlinear_levels


def codebook_macros(module: Module) -> dict[str, str]:
    """None unless the module names an IQ type."""
    return _macros() if any("IQ" in value for _, value in module.macros) else {}


@functools.cache
def _macros() -> dict[str, str]:
    macros = {"CODEBOOKS": "1", "IQ4_LEVELS": _words(nonlinear_levels().int() + 128)}
    for name in GRIDS:
        levels, chosen = grid(name).unique(return_inverse=True)
        columns = torch.arange(chosen.shape[1])
        entries = (chosen << columns % 4 * 4 + columns // 4 * 2).sum(1)
        macros |= {f"{name}_ENTRIES": ",".join(map(str, entries.tolist())), f"{name}_LEVELS": _words(levels)}
    return macros


def _words(values: Tensor) -> str:
    return ",".join(f"{int.from_bytes(four.tolist(), 'little')}u" for four in values.to(torch.uint8).split(4))
