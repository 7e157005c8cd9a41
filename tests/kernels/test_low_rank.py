"""The op that finishes a matmul with a low-rank update, on the CPU against the reference."""

import backends
import pytest
import torch
from kernel_operands import on_both, poisoned, random_weight, reserved, run

from sluice.kernels.shapes import Glu

PLAIN, GATED = [(200, 16), (6, 8), (130, 136)], [(200, 40), (200, 8)]  # each up matrix's rows and rank


@pytest.mark.parametrize("tokens", [1, 3, 37, 300])
@pytest.mark.parametrize(
    ("sizes", "glu"), [(PLAIN, None), *((GATED, glu) for glu in Glu if glu is not Glu.RELU2)]
)
@pytest.mark.parametrize("name", backends.CPU)
def test_add_low_rank(name, sizes, glu, tokens):
    rows, rank = map(sum, zip(*sizes, strict=True))

    def scenario(ops):
        ups = [ops.load_matrix(random_weight("F16", *size)) for size in sizes]
        reduced, products = torch.randn(tokens, rank + rows).split([rank, rows], 1)
        stored, added = (
            poisoned(ops, tokens + 1, rows // 2 if glu is not None else rows),
            torch.randn(tokens, rows),
        )
        run(ops, lambda: ops.add_low_rank(products, reduced, ups, stored[:-1], glu=glu))
        run(ops, lambda: ops.add_low_rank(products, reduced, ups, added, bias=added[0] * 2, accumulate=True))
        return stored, added

    with reserved(name, rows=300) as backend:
        torch.testing.assert_close(*on_both(backend, scenario), rtol=1e-4, atol=1e-4, equal_nan=True)
