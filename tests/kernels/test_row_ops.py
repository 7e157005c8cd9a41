"""The ops that treat each row or each number by itself, on every back end against the reference."""

import backends
import pytest
import torch
from kernel_operands import (
    assert_rows_close,
    on_both,
    poisoned,
    random_norm,
    random_weight,
    reserved,
    run,
    upload,
    whole_blocks,
)

from sluice.kernels.operands import Parallel
from sluice.kernels.step import Span, sampled_token
from sluice.quant.formats import FORMATS

EMULATED_TABLES = ("F32", "Q8_0", "Q6_K", "MXFP4")  # Their rows start at multiples of 16, 2 and 1 bytes.


@pytest.fixture(params=backends.ALL)
def backend(request):
    with reserved(request.param) as created:
        yield created


def floats(ops, *shape, size=1.0):
    return (torch.randn(shape) * size).to(ops.device)


@pytest.mark.parametrize(("rows", "columns"), [(1, 2560), (3, 6656), (3 * 42, 256), (5, 40)])
@pytest.mark.parametrize("use", ["stored", "in place", "added", "added and scaled", "parallel"])
def test_rms_norm(backend, use, rows, columns):
    def scenario(ops):
        x, norm = floats(ops, rows + 1, columns, size=8e5), random_norm(ops, columns)
        out = x if use == "in place" else floats(ops, rows + 1, columns)
        scale = torch.tensor([0.37], device=ops.device) if use in ("added and scaled", "parallel") else None
        inputs, accumulate = x[:-1], use not in ("stored", "in place")
        if use == "parallel":
            second = floats(ops, rows, columns, size=0.003)  # Here the norm's epsilon counts.
            inputs = Parallel(inputs, random_norm(ops, columns), second, random_norm(ops, columns))
        run(ops, lambda: ops.rms_norm(inputs, norm, out[:-1], accumulate=accumulate, scale=scale))
        return out

    assert_rows_close(*on_both(backend, scenario), 1e-5)


@pytest.mark.parametrize("columns", [256, 2560])
def test_a_norm_passes_on_that_a_row_is_not_finite(backend, columns):
    x, out = floats(backend, 3, columns), floats(backend, 3, columns)
    x[0, 7], x[2, -1] = torch.inf, torch.nan
    run(backend, lambda: backend.rms_norm(x, random_norm(backend, columns), out, accumulate=True))
    assert out.isnan().any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("rows", "columns"), [(1, 8), (7, 2816)])
def test_clear(backend, rows, columns):
    out = poisoned(backend, rows + 1, columns, dtype=torch.float32)
    run(backend, lambda: backend.clear(out[:-1]))
    assert (out[:-1] == 0).all() and out[-1].isnan().all()


@pytest.mark.parametrize(("rows", "columns"), [(3, 1003), (1, 262_144), (64, 262_144)])
def test_soft_cap(backend, rows, columns):
    if rows > 3 and backend.device.type == "cpu":
        pytest.skip("left to a GPU")

    def scenario(ops):
        logits = floats(ops, rows + 1, columns, size=25)
        logits[0, :5] = torch.tensor([torch.nan, 1e30, -1e30, 0, 1e-4])
        run(ops, lambda: ops.soft_cap(logits[:-1], 30.0))
        return logits.cpu()

    torch.testing.assert_close(*on_both(backend, scenario), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(("rows", "columns"), [(1, 256), (70, 256), (5, 8)])
@pytest.mark.parametrize("size", [1, 300])
def test_geglu_of_some_columns(backend, size, rows, columns):
    def scenario(ops):
        gates, ups = floats(ops, rows, columns, size=2 * size), floats(ops, rows, 3 * columns, size=size)
        out = poisoned(ops, rows + 1, columns)
        run(ops, lambda: ops.geglu(gates, ups[:, columns : 2 * columns], out[:-1], 0.5))
        return out.float().cpu()

    torch.testing.assert_close(*on_both(backend, scenario), rtol=1e-3, atol=1e-6 * size, equal_nan=True)


def test_geglu_is_never_saturated(backend):
    gates, out = torch.full((1, 8), 2000.0, device=backend.device), poisoned(backend, 1, 8)
    run(backend, lambda: backend.geglu(gates, -gates, out, 1.0))
    assert (out <= -124_000).all()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("backend_name", backends.ALL)
def test_embed_from_a_table_in_host_memory(backend_name, name):
    if backend_name in backends.EMULATED and name not in EMULATED_TABLES:
        pytest.skip("left to a GPU")
    columns = whole_blocks(name, 10752 + 32)

    def scenario(ops):
        table = ops.load_table(random_weight(name, 45, columns))
        step = upload(ops, Span([44, 0, 17], 0, [0], slot=0), Span([sampled_token(2)], 5, [1], slot=2))
        last = torch.tensor([1, 2, 30], dtype=torch.int32, device=ops.device)
        out = poisoned(ops, len(step.rows), columns, dtype=torch.float32)
        run(ops, lambda: ops.embed(table, step, last, out, 16.0))
        return out[:4]

    with reserved(backend_name, weight_bytes=0, width=columns) as backend:
        assert_rows_close(*on_both(backend, scenario), 0.002)
