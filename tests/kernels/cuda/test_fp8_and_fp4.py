"""Long steps on FP8 and FP4 tensor cores. Where the card has none, their instructions are emulated."""

import dataclasses
from contextlib import closing

import backends
import pytest
import torch
from cuda_emulator import EmulatedDriver
from kernel_operands import LIMITS, activations, assert_rows_close, on_both, poisoned, random_weight, run

from sluice.errors import DeviceError
from sluice.kernels.cuda.backend import CudaBackend
from sluice.kernels.cuda.matmul import fp4, fp8
from sluice.kernels.cuda.runtime.compiler import Compiler
from sluice.kernels.cuda.runtime.launch import Launch
from sluice.quant.formats import FP8
from sluice.quant.weight import Weight

TOKENS = 70
FP4 = [format.name for format in fp4.FORMATS]
ERRORS = {"FP8": 0.06, "MXFP4": 0.025, "NVFP4": 0.015, "NVFP4_64": 0.015, "NVFP4_256": 0.015}


class Watched:
    """A driver that records the kernels it is asked for."""

    def __init__(self, driver):
        self._driver, self.kernels = driver, []

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def bind(self, launch: Launch):
        self.kernels.append(launch.kernel)
        return self._driver.bind(launch)


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("SLUICE_CUDA_PREFILL", "fp8")  # random blocks have scales of their own
    torch.manual_seed(0)

    def start(where, name, **limits):
        if where == "emulated":
            driver = EmulatedDriver(120)
        else:
            driver = backends.create(where)._driver
            capability = driver.card.capability
            if not (capability >= fp8.CAPABILITY if name == "FP8" else capability in fp4.CAPABILITIES):
                pytest.skip(f"this card has no tensor cores for {name}")
        ops = CudaBackend(Watched(driver))
        ops.small_step_work = 0
        ops.reserve(dataclasses.replace(LIMITS, **limits))
        if ops.prefill != "f16":
            ops.matmuls.forced = "fp8" if name == "FP8" else "fp4"
        return closing(ops)

    return start


def kernels_of(ops, calls):
    """Run `calls`, and return the names of the kernels that they launched."""
    watched = getattr(getattr(ops, "_driver", None), "kernels", [])
    watched.clear()
    if isinstance(ops, CudaBackend):
        ops._driver.graph = lambda launches: lambda: [ops._driver.bind(launch)() for launch in launches]
    run(ops, calls)
    return list(watched)


def gemm(backend, weight, x):
    def scenario(ops):
        matrix, out = ops.load_matrix(weight), poisoned(ops, len(x), weight.rows)
        inputs = x.to(ops.device, ops.activation_dtype)
        return out, kernels_of(ops, lambda: ops.linear(inputs, [matrix], out))

    (got, kernels), (wanted, _) = on_both(backend, scenario)
    return got, wanted, kernels


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("where", ["emulated", "cuda"])
def test_a_block_that_stores_gates_and_adds(start, where, name):
    hidden, width = (512, 256) if name == "NVFP4_256" else (320, 64)
    used = []

    def scenario(ops):
        gate, up = (ops.load_matrix(random_weight(name, width, hidden)) for _ in range(2))
        down, other = (
            ops.load_matrix(random_weight(name, 144, width)),
            ops.load_matrix(random_weight("Q8_0", 8, hidden)),
        )
        x, y = activations(ops, TOKENS, hidden), activations(ops, TOKENS, width)
        gated, joined = poisoned(ops, TOKENS, width), poisoned(ops, TOKENS, 2 * width + 8)
        added = torch.randn(TOKENS, 144).to(ops.device)

        def calls():
            ops.gated_linear(x, gate, up, gated, norm=None)
            ops.linear(x, [gate, up, other], joined)
            ops.linear(y, [down], added, accumulate=True)

        used.append(kernels_of(ops, calls))
        return gated, joined, added

    with start(where, name) as backend:
        for got, wanted, spread in zip(*on_both(backend, scenario), (3, 1, 1), strict=True):
            assert_rows_close(got, wanted, spread * ERRORS[name])
    assert used[0].count("rescale" if name == "FP8" else "multiply") == 5
    assert used[0].count("skinny_gemm") == 1


@pytest.mark.parametrize("where", ["emulated", "cuda"])
def test_fp8_rows_with_one_scale_keep_their_codes_when_cut_into_parts(start, where, monkeypatch):
    """The inputs are E4M3 values already, so nothing but the sums is rounded."""
    monkeypatch.delenv("SLUICE_CUDA_PREFILL")
    blocks = random_weight("FP8", 400, 512).read().view(400, -1, FP8.block_bytes)
    blocks[:, :, :4] = blocks[:, :1, :4].clone()
    x = (torch.randn(TOKENS, 512) * 50).to(torch.float8_e4m3fn).float()
    x[:, 0] = 448
    with start(where, "FP8", matrix_elements=1 << 16, hidden_size=512) as backend:
        got, wanted, kernels = gemm(backend, Weight.from_blocks(FP8, blocks.flatten(1)), x / 64)
    assert kernels.count("narrow_weights") > 1
    assert_rows_close(got, wanted, 0.003)


@pytest.mark.parametrize("name", ["FP8", "MXFP4", "NVFP4"])
def test_silent_tokens_and_huge_inputs(start, name):
    x = torch.randn(TOKENS, 256).half().float()
    x[0], x[1], x[2, 7] = 0, x[1] / 1024, 20000
    with start("emulated", name) as backend:
        got, wanted, _ = gemm(backend, random_weight(name, 64, 256), x)
    assert got[0].eq(0).all()
    assert_rows_close(got[1:], wanted[1:], 1.5 * ERRORS[name])


@pytest.mark.parametrize(("setting", "name"), [("F16", "FP8"), ("fp16", "MXFP4"), ("", "FP8")])
def test_float16_serves_on_request_and_for_fp8_with_block_scales(start, monkeypatch, setting, name):
    monkeypatch.setenv("SLUICE_CUDA_PREFILL", setting)
    with start("emulated", name) as backend:
        assert gemm(backend, random_weight(name, 32, 256), torch.randn(TOKENS, 256))[2] == ["unpack"]


def test_an_unknown_setting_is_refused(start, monkeypatch):
    monkeypatch.setenv("SLUICE_CUDA_PREFILL", "fp5")
    with pytest.raises(DeviceError, match="SLUICE_CUDA_PREFILL is 'fp5'; unset it, or give f16, int8 or fp8"):
        start("emulated", "FP8")


@pytest.mark.parametrize("format", fp4.FORMATS, ids=FP4)
def test_fp4_compiles_for_the_rtx_5090(format):
    image = Compiler("sm_120").compile(fp4.module(format))
    assert b".text.multiply\0" in image and b"sm_120a" in image


@pytest.mark.parametrize("capability", [89, 90, 100, 120])
def test_fp8_compiles(capability):
    assert b".text.narrow_weights\0" in Compiler(f"sm_{capability}").compile(fp8.module())
