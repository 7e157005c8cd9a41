"""Matmuls with a low-rank update, against the reference."""

import backends
import pytest
import torch
from kernel_operands import (
    activations,
    assert_rows_close,
    on_both,
    poisoned,
    random_norm,
    random_weight,
    reserved,
    run,
)

from sluice.kernels.cuda.low_rank.adapted import MAX_FUSED_TOKENS
from sluice.kernels.cuda.table import MATMUL_KERNELS
from sluice.kernels.operands import AdaptedMatmul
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


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "gemv"), (1, "skinny_gemm"), (11, ""), (70, "")])
@pytest.mark.parametrize(
    ("sizes", "columns", "glu", "accumulate"),
    [
        (PLAIN, 320, None, False),
        (PLAIN * 2, 320, None, False),
        ([(48, 24)], 4160, None, True),
        (GATED, 320, Glu.GEGLU, False),
    ],
)
@pytest.mark.parametrize("name", [*backends.GPU, "emulated"])
def test_adapted_linear_on_a_card(name, sizes, columns, glu, accumulate, tokens, kernel):
    rows, rank = map(sum, zip(*sizes, strict=True))

    def scenario(ops):
        matrices = [ops.load_matrix(random_weight("F16", size, columns)) for size, _ in sizes]
        down = ops.load_matrix(random_weight("F16", rank, columns))
        ups = [ops.load_up(random_weight("F16", *size)) for size in sizes]
        x, out = activations(ops, tokens, columns), poisoned(ops, tokens + 1, rows // 2 if glu else rows)
        options = (
            {"glu": glu} if glu else {"bias": torch.randn(rows).to(ops.device), "accumulate": accumulate}
        )
        if accumulate:
            out = out.float().index_fill(0, torch.arange(tokens, device=ops.device), 1)
        else:
            x, options["norm"] = 3 * x.float(), random_norm(ops, columns)
        buffers = poisoned(ops, tokens, rank), poisoned(ops, tokens, rank + rows)
        run(
            ops,
            lambda: ops.adapted_linear(AdaptedMatmul(x, matrices, out[:-1], down, ups, *buffers, **options)),
        )
        assert out[-1].isnan().all()
        return out[:-1]

    with reserved(name) as backend:
        backend.matmuls.forced = kernel
        assert_rows_close(*on_both(backend, scenario), 3e-3)


def test_only_kernels_that_add_an_update_serve_few_tokens():
    few = {entry.name for entry in MATMUL_KERNELS if entry.tokens.start <= MAX_FUSED_TOKENS}
    assert few == {"gemv", "skinny_gemm"}
