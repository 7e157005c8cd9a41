"""The encoders' ops, on every back end that has them against the reference."""

import backends
import pytest
import torch
from kernel_operands import (
    LIMITS,
    activations,
    assert_rows_close,
    on_both,
    poisoned,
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
TOKENS = sum(LENGTHS)
on_the_cpu = pytest.mark.parametrize("backend", backends.CPU, indirect=True)


@pytest.fixture(params=[*backends.CPU, *backends.GPU, "emulated"])
def backend(request):
    with reserved(request.param) as created:
        yield created


def packed_step(ops):
    return step_tables(ops, LIMITS, *(Span([0] * count, 0, [0] * 3) for count in LENGTHS))


def floats(ops, *shape):
    return torch.randn(shape).to(ops.device)


def packed_rows(ops, columns):
    """Return a row for each token, and NaN in the padding rows."""
    rows = poisoned(ops, ops.bucket(TOKENS), columns)
    rows[:TOKENS] = activations(ops, TOKENS, columns)
    return rows


def assert_agrees(backend, scenario, tolerance):
    """The tolerance is that of the CPU. A card stores its results as float16."""
    on_card = backend.activation_dtype == torch.float16
    assert_rows_close(*on_both(backend, scenario), max(tolerance, 5e-3 * on_card))


@pytest.mark.parametrize("columns", [40, 384])
def test_adding_rows_and_layer_norms(backend, columns):
    def scenario(ops):
        x, table, bias = floats(ops, 19, columns) + 30, floats(ops, 5, columns), floats(ops, columns)
        indices, norm = torch.randint(5, (19,), dtype=torch.int32).to(ops.device), random_norm(ops, columns)
        inner, matrix = activations(ops, 19, 96), ops.load_matrix(random_weight("F16", columns, 96))
        stream = x.to(ops.activation_dtype)

        def calls():
            ops.encoding.add_rows(table, indices, x)
            ops.encoding.layer_norm(x, norm, bias, stream)
            for own in (table[0], None):
                ops.encoding.add_and_norm(inner, matrix, own, stream, norm, bias)

        run(ops, calls)
        return stream

    assert_agrees(backend, scenario, 1e-5)


@on_the_cpu
def test_an_index_outside_its_table_is_refused(backend):
    indices = torch.tensor([5], dtype=torch.int32)
    with pytest.raises(IndexError):
        run(backend, lambda: backend.encoding.add_rows(torch.zeros(5, 8), indices, torch.zeros(1, 8)))


@pytest.mark.parametrize("unary", Unary)
@pytest.mark.parametrize(("name", "rows", "tokens"), [("F16", 1, 19), ("F32", 70, 18), ("Q8_0", 160, 50)])
def test_activated_linear(backend, unary, name, rows, tokens):
    def scenario(ops):
        weight, bias = random_weight(name, rows, 96), floats(ops, rows)
        x, matrix = activations(ops, tokens, 96) / (10 * weight.decode().std()), ops.load_matrix(weight)
        out = poisoned(ops, tokens, rows, dtype=torch.float32 if rows % 8 else None)
        run(ops, lambda: ops.encoding.activated_linear(x, matrix, out, bias=bias, unary=unary))
        return out.view(1, -1) if rows == 1 else out

    assert_agrees(backend, scenario, 3e-2 if name == "Q8_0" else 1e-4)


def test_gelu_is_the_exact_one(backend):
    x = torch.linspace(-20, 20, 2048).view(256, 8).to(backend.device, backend.activation_dtype)
    x[0, 0], out = torch.nan, torch.zeros(256, 8, device=backend.device)
    identity = backend.load_matrix(Weight.from_blocks(F32, torch.eye(8).view(torch.uint8)))
    run(backend, lambda: backend.encoding.activated_linear(x, identity, out, bias=None, unary=Unary.GELU))
    error = out.cpu() - torch.nn.functional.gelu(x.cpu().double())
    assert out[0].isnan().all() and error[1:].abs().max() < 2e-6


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "window"),
    [(12, 12, 32, 0, 0), (2, 2, 48, 24, 0), (4, 2, 256, 128, 37)],
)
def test_packed_attention(backend, heads, kv_heads, size, pairs, window):
    def scenario(ops):
        norms = [random_norm(ops, size) for _ in range(2 * bool(window))] or [None, None]
        rotary = floats(ops, 150, 2, pairs)
        spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, *norms, window=window, causal=False)
        qkv = packed_rows(ops, spec.row_heads * size)
        out = poisoned(ops, len(qkv), heads * size)
        run(ops, lambda: ops.encoding.attention(qkv, spec, packed_step(ops), out))
        return out[:TOKENS]

    assert_agrees(backend, scenario, 2e-5)


@pytest.mark.parametrize("pairs", [0, 16])
def test_attention_with_the_bias_of_its_projection(backend, pairs):
    def scenario(ops):
        spec = AttentionSpec(2, 1, 32, 0.2, floats(ops, 150, 2, pairs), causal=False)
        x, bias = packed_rows(ops, 96), floats(ops, 128)
        matrices = [ops.load_matrix(random_weight("F16", rows, 96)) for rows in (64, 32, 32)]
        qkv, out = poisoned(ops, len(x), 128), poisoned(ops, len(x), 64)
        run(ops, lambda: ops.encoding.project_and_attend(x, matrices, bias, qkv, spec, packed_step(ops), out))
        return out[:TOKENS]

    assert_agrees(backend, scenario, 2e-5)


@pytest.mark.parametrize("pooling", Pooling)
@pytest.mark.parametrize("types", [(None, torch.float32), (torch.float32, None)])
def test_pooling(backend, pooling, types):
    def scenario(ops):
        x = packed_rows(ops, 264).to(types[0] or ops.activation_dtype)
        out = poisoned(ops, ops.bucket(len(LENGTHS)), 264, dtype=types[1])
        run(ops, lambda: ops.encoding.pool(x, packed_step(ops), pooling, out))
        assert out.isfinite().all()
        return out[: len(LENGTHS)]

    assert_agrees(backend, scenario, 1e-5)
