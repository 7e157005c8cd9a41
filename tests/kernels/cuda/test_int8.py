"""The INT8 matmuls against exact results, and against the PyTorch definition of their rounding."""

from dataclasses import replace

import backends
import pytest
import torch
from int8_rounding import rounded_matmul
from kernel_operands import (
    PLAIN,
    activations,
    assert_rows_close,
    on_both,
    random_norm,
    random_stack,
    random_weight,
    reserved,
    run,
    whole_blocks,
)
from torch.nn import functional

from sluice.kernels.cuda.int8 import int8_gemm
from sluice.kernels.cuda.matmul.matrices import Gemm
from sluice.kernels.cuda.runtime.replay import Replay
from sluice.kernels.operands import Experts, Matrix, Routes
from sluice.kernels.shapes import ExpertShape
from sluice.quant.formats import FORMATS, Q8_0
from sluice.quant.weight import Weight

TOLERANCE = 0.016  # the error of one matmul, whose operands each have a rounding error of about 0.7%
EXPERTS = ExpertShape(3, 2, 96, shared_width=288)
QUANTIZED = [name for name in FORMATS if name not in PLAIN]


@pytest.fixture(params=[*backends.GPU, "emulated"])
def backend(request):
    with reserved(request.param, experts=EXPERTS) as created:
        yield created


def multiply(backend, weights, x, out, *, shape=None, norm=None, file_rows=False, panel_blocks=1, **options):
    """Run an INT8 matmul with its scratch memory full of NaN, and return its last launch."""
    if file_rows:
        matrices = [Matrix(w.format, w.rows, w.columns, backend.load_stack(w).data) for w in weights]
    else:
        matrices = [backend.load_matrix(weight) for weight in weights]
    shape = shape or int8_gemm.dense_shapes(backend._card, len(x))[0]
    room = torch.full((1 << 24,), 255, dtype=torch.uint8, device=backend.device)
    gemm, x = Gemm(matrices, out, **options), x.to(backend.device)
    panel = room.new_full((int8_gemm.panel_bytes(shape, x.shape[1]) * panel_blocks,), 255)
    launches = int8_gemm.dense_launches(backend._card, gemm, shape, x, norm, room, panel, file_rows=file_rows)
    replay = Replay(backend._driver, launches)
    replay()
    backend.fence()()
    return launches[-1]


def product_of(backend, weight, x, **options):
    out = torch.zeros(len(x), weight.rows, device=backend.device)
    multiply(backend, [weight], x.half(), out, accumulate=True, **options)
    return out.cpu()


def with_outliers(tokens, columns):
    """Inputs whose every 100th channel is 50 times the others, as in a trained model."""
    x = torch.randn(tokens, columns)
    x[:, ::100] *= 50
    return x.half().float()


def error(got, want):
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize(("card", "file_rows"), [("cuda", False), ("cuda-turing", True)])
@pytest.mark.parametrize("name", QUANTIZED)
def test_each_format(card, name, file_rows):
    with reserved(card) as backend:
        weight = random_weight(name, 84, whole_blocks(name, 608))
        x = with_outliers(96, weight.columns)
        got = product_of(backend, weight, x, file_rows=file_rows)
    assert error(got, x @ weight.decode().T) < TOLERANCE


def test_the_kernel_rounds_as_the_reference_does(backend):
    """Float16 arithmetic tips a few roundings the other way, so the two do not agree exactly."""
    weight, x = random_weight("Q8_0", 36, 544), with_outliers(70, 544)
    got, exact = product_of(backend, weight, x), x @ weight.decode().T
    assert error(got, rounded_matmul(x, weight.decode())) < 0.7 * error(got, exact) < 0.7 * TOLERANCE


@pytest.mark.parametrize("tokens", [85, 100, 300, 1100])
def test_swiglu_with_its_norm_in_each_shape(backend, tokens):
    weights = [random_weight("Q4_K", 68, 512), random_weight("Q6_K", 68, 512)]
    x, norm = with_outliers(tokens, 512) * 1e6, random_norm(backend, 512)
    normed = functional.rms_norm(x, (512,), norm.weight.cpu())
    gate, up = (normed @ weight.decode().T for weight in weights)
    shapes = int8_gemm.dense_shapes(backend._card, tokens)
    if backend.device.type == "cpu":
        pytest.skip("left to a GPU")
    for shape in shapes:
        out = torch.ones(tokens + 1, 68, dtype=torch.float16, device=backend.device)
        multiply(backend, weights, x, out[:-1], shape=shape, norm=norm, gated=True)
        assert error(out[:-1].cpu(), functional.silu(gate) * up) < 2 * TOLERANCE
        assert (out[-1] == 1).all()


@pytest.mark.parametrize("options", [{}, {"gated": True}, {"bias": torch.ones(72)}], ids=",".join)
def test_a_short_step_norms_each_token_in_every_split(backend, options):
    """One launch prepares the inputs and the matmul divides by their norms, unless it has a bias."""
    backend._card = replace(backend._card, multiprocessors=64)
    weights, norm = [random_weight("Q8_0", 36, 800) for _ in range(2)], random_norm(backend, 800)
    x = with_outliers(67, 800) * torch.logspace(-2, 6, 67)[:, None]
    normed = functional.rms_norm(x, (800,), norm.weight.cpu(), norm.epsilon)
    first, second = (normed @ weight.decode().T for weight in weights)
    wanted = functional.silu(first) * second if "gated" in options else torch.cat([first, second], 1)
    options = {name: value.to(backend.device) if name == "bias" else value for name, value in options.items()}
    out = torch.zeros(wanted.shape, dtype=torch.float16, device=backend.device)
    multiply(backend, weights, x, out, norm=norm, **options)
    assert error(out.cpu() - int("bias" in options), wanted) < 2 * TOLERANCE


@pytest.mark.parametrize("multiprocessors", [2, 64], ids=["last wave split", "all split"])
def test_split_tiles_add_the_bias_and_the_residual_once(backend, multiprocessors):
    backend._card = replace(backend._card, multiprocessors=multiprocessors)
    shape = replace(int8_gemm.dense_shapes(backend._card, 70)[0], resident_blocks=2)
    weights = [random_weight("Q5_0", 3 * shape.block_rows + 4, 1568), random_weight("Q8_0", 8, 1568)]
    exact = torch.cat([weight.decode() for weight in weights])
    x = with_outliers(8, 1568)
    bias, residual = torch.randn(len(exact)) * 9, torch.randn(8, len(exact)) * 9
    out = residual.to(backend.device, copy=True)
    options = {"bias": bias.to(backend.device), "accumulate": True, "file_rows": True}
    *_, whole_tiles, splits, _ = multiply(backend, weights, x.half(), out, shape=shape, **options).arguments
    assert (whole_tiles, splits > 1) == (4 if multiprocessors == 2 else 0, True)
    assert error(out.cpu() - bias - residual, x @ exact.T) < TOLERANCE


def test_a_short_step_may_split_its_tiles_less_with_the_same_module(backend):
    backend._card = replace(backend._card, multiprocessors=64)
    weight, x = random_weight("Q8_0", 8, 2048), with_outliers(8, 2048)
    launches = []
    for shape in int8_gemm.dense_shapes(backend._card, 100):
        out = torch.zeros(8, 8, device=backend.device)
        launches.append(multiply(backend, [weight], x.half(), out, shape=shape, accumulate=True))
        assert error(out.cpu(), x @ weight.decode().T) < TOLERANCE
    assert [launch.arguments[-2] for launch in launches] == [8, 4, 2]
    assert len({launch.module for launch in launches}) == 1


@pytest.mark.parametrize("gated", [False, True])
def test_expanding_in_parts_gives_what_decoding_in_registers_does(backend, gated):
    shapes = int8_gemm.dense_shapes(backend._card, 2048)
    assert {shape.expanded for shape in shapes} == {False, True}
    weights, x = [random_weight("Q4_K", 140, 512), random_weight("Q6_K", 140, 512)], with_outliers(8, 512)
    outs = [x.new_zeros(8, 140 if gated else 280, dtype=torch.float16, device=backend.device) for _ in shapes]
    for shape, out in zip(shapes, outs, strict=True):
        multiply(backend, weights, x.half() / 8, out, shape=shape, gated=gated)
    torch.testing.assert_close(*outs)
    results = [x / 8 @ weight.decode().T for weight in weights]
    want = functional.silu(results[0]) * results[1] if gated else torch.cat(results, 1)
    assert error(outs[0].cpu(), want) < 2 * TOLERANCE


def test_each_token_keeps_its_precision_whatever_the_others_hold(backend):
    weight, x = random_weight("Q8_0", 36, 544), torch.randn(96, 544)
    x[0, 5], x[2], x[4], x[6], x[8] = 65504, 65504, 0, torch.nan, x[8] * 1e-3
    x[32:64, 77], x[-31:] = 6e4, torch.inf
    x = x.half().float()
    got, exact = product_of(backend, weight, x), x @ weight.decode().T
    assert got[6].isnan().all()
    assert (got[4] == 0).all()
    sound = [row for row in range(65) if row not in (4, 6)]
    assert_rows_close(got[sound], exact[sound], 1.5 * TOLERANCE)


def test_padding_rows_change_no_result(backend):
    weight, x = random_weight("Q8_0", 36, 544), with_outliers(96, 544)
    other = torch.cat([x[:65], torch.randn(31, 544) * 1000])
    assert product_of(backend, weight, x)[:65].equal(product_of(backend, weight, other)[:65])


def test_a_damaged_weight_is_not_rounded_away(backend):
    blocks = random_weight("Q8_0", 36, 544).read().clone()
    blocks[3, :2] = 255  # a scale of NaN
    got = product_of(backend, Weight.from_blocks(Q8_0, blocks), torch.randn(70, 544))
    assert got.isnan().all(0).nonzero().tolist() == got.isnan().any(0).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("tokens", [70, 230])
def test_experts_with_a_wider_shared_one(backend, tokens):
    if backend.device.type == "cpu" and tokens > 70:
        pytest.skip("left to a GPU")
    backend.matmuls.forced = "int8"

    def scenario(ops):
        def experts(count, width, up, down):
            gate, up = (random_stack(ops, up, count, width, 256) for _ in range(2))
            return Experts(gate, up, random_stack(ops, down, count, 256, width))

        routed, shared = experts(3, 96, "Q4_K", "Q5_0"), experts(1, 288, "Q8_0", "Q8_0")
        choices = torch.rand(tokens, 3).argsort(1)[:, :2].int().contiguous()
        tables = choices.to(ops.device), torch.rand(tokens, 3).to(ops.device)
        routes, out = (
            Routes(activations(ops, tokens, 256), *tables),
            torch.zeros(tokens, 256, device=ops.device),
        )
        run(ops, lambda: ops.experts(routes, routed, shared, out))
        return out

    got, want = on_both(backend, scenario)
    assert_rows_close(got, want, 3 * TOLERANCE)
    assert error(got.cpu(), want) > 0.005  # Float16 matmuls would be closer.
