"""The encoders' ops, on every back end that has them against the reference."""

import backends
import pytest
import torch
from kernel_operands import (
    LIMITS,
    assert_rows_close,
    on_both,
    random_norm,
    random_weight,
    reserved,
    run,
    step_tables,
)

from sluice.kernels.encoding import Pooling, Unary
from sluice.kernels.operands import AttentionSpec
from sluice.kernels.step import Span
from sluice.quant.formats import F32
from sluice.quant.weight import Weight

LENGTHS = (1, 33, 150, 7, 64)


@pytest.fixture(params=backends.CPU)
def backend(request):
    with reserved(request.param) as created:
        yield created


def packed_step(ops):
    return step_tables(ops, LIMITS, *(Span([0] * count, 0, [0] * 3) for count in LENGTHS))


@pytest.mark.parametrize("columns", [40, 384])
def test_adding_rows_and_layer_norm(backend, columns):
    def scenario(ops):
        x, table, bias = torch.randn(19, columns) + 30, torch.randn(5, columns), torch.randn(columns)
        indices, norm = torch.randint(5, (19,), dtype=torch.int32), random_norm(ops, columns)
        run(ops, lambda: (ops.encoding.add_rows(table, indices, x), ops.encoding.layer_norm(x, norm, bias)))
        return x

    assert_rows_close(*on_both(backend, scenario), 1e-5)


def test_an_index_outside_its_table_is_refused(backend):
    indices = torch.tensor([5], dtype=torch.int32)
    with pytest.raises(IndexError):
        run(backend, lambda: backend.encoding.add_rows(torch.zeros(5, 8), indices, torch.zeros(1, 8)))


@pytest.mark.parametrize("unary", Unary)
@pytest.mark.parametrize(("name", "rows", "tokens"), [("F16", 1, 3), ("F32", 70, 50), ("Q8_0", 160, 50)])
def test_activated_linear(backend, unary, name, rows, tokens):
    def scenario(ops):
        weight, bias, out = random_weight(name, rows, 96), torch.randn(rows), torch.zeros(tokens, rows)
        x, matrix = torch.randn(tokens, 96) / (10 * weight.decode().std()), ops.load_matrix(weight)
        run(ops, lambda: ops.encoding.activated_linear(x, matrix, out, bias=bias, unary=unary))
        return out

    assert_rows_close(*on_both(backend, scenario), 3e-2 if name == "Q8_0" else 1e-4)


def test_gelu_is_the_exact_one(backend):
    x, out = torch.linspace(-20, 20, 2048).view(256, 8), torch.zeros(256, 8)
    x[0, 0] = torch.nan
    identity = backend.load_matrix(Weight.from_blocks(F32, torch.eye(8).view(torch.uint8)))
    run(backend, lambda: backend.encoding.activated_linear(x, identity, out, bias=None, unary=Unary.GELU))
    assert out[0].isnan().all() and (out - torch.nn.functional.gelu(x))[1:].abs().max() < 2e-6


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "window"),
    [(12, 12, 32, 0, 0), (2, 2, 48, 24, 0), (4, 2, 256, 128, 37)],
)
def test_packed_attention(backend, heads, kv_heads, size, pairs, window):
    def scenario(ops):
        norms = [random_norm(ops, size) for _ in range(2 * bool(window))] or [None, None]
        rotary = torch.randn(150, 2, pairs)
        spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, *norms, window=window, causal=False)
        qkv, out = torch.randn(sum(LENGTHS), spec.row_heads * size), torch.zeros(sum(LENGTHS), heads * size)
        run(ops, lambda: ops.encoding.attention(qkv, spec, packed_step(ops), out))
        return out

    assert_rows_close(*on_both(backend, scenario), 2e-5)


@pytest.mark.parametrize("pooling", Pooling)
def test_pooling(backend, pooling):
    def scenario(ops):
        x, out = torch.randn(sum(LENGTHS), 40), torch.ones(len(LENGTHS), 40)
        run(ops, lambda: ops.encoding.pool(x, packed_step(ops), pooling, out))
        return out

    assert_rows_close(*on_both(backend, scenario), 1e-5)
