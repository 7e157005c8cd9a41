"""Quantized safetensors are read from disk in place, and give the bits that they give when resident."""

import functools
import re
from contextlib import contextmanager

import engines
import pytest
import tiny_models
import tiny_routing
import torch
from kernel_operands import LIMITS, reserved, run
from parity import PROMPT
from quantized_files import LAYOUTS, opened_module, save, write_quantized
from safetensors.torch import load_file
from squeezing import squeezed

import sluice
from sluice.checkpoint.quantized import modules
from sluice.kernels.offload.layout import Overflow
from sluice.kernels.offload.store import OffloadStore

pytestmark = pytest.mark.filterwarnings("ignore:.*matrices are held as")

# No format holds the codes of these as they are, or they take a byte each.
RESIDENT = {"compressed-fp8-group", "int4-16", "int4-bytes", "int8-asymmetric", "int3-asymmetric"}
RESIDENT |= {
    "int6-asymmetric",
    "gptq-3",
    "gptq-3-32",
    "gptq-2",
    *(name for name in LAYOUTS if "reord" in name),
}


@pytest.fixture
def as_experts(monkeypatch):
    """Let a transposed module stream, as it does when it is an expert's."""
    monkeypatch.setattr(modules, "EXPERT_NUMBER", re.compile("^"))


def packed(layout, rows=352, columns=512):
    """The rows' sizes span many orders of magnitude, so that some scales are float16's subnormals."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, columns, generator=generator) * torch.logspace(0, -4, rows)[:, None]
    return {name: each.contiguous() for name, each in LAYOUTS[layout][0](values)[0].items()}


@contextmanager
def streamed(weight):
    """Yield a back end that has multiplied by the weight from disk, in several chunks, and the results."""
    with reserved("cpu-portable") as ops:
        overflow = Overflow([[weight]], [], 0, transfer_bytes=1)
        vars(overflow)["_full_dense"] = 1 << 30  # So small a matrix would otherwise stay in RAM.
        layout = overflow.lay_out(overflow.least_ram, None)
        assert layout.dense.disk == weight.nbytes and layout.ram_bytes <= overflow.least_ram
        ops.attach(OffloadStore(layout, lambda _: None, move_cost=1.0), LIMITS)
        x, out = torch.randn(3, weight.columns), torch.zeros(3, weight.rows)
        run(ops, lambda: ops.linear(x, ops.store.matmuls[0], out))
        yield ops, x, out


def assert_streams(weight):
    with streamed(weight) as (ops, x, out):
        resident, expected = ops.load_matrix(weight), torch.zeros_like(out)
        run(ops, lambda: ops.linear(x, [resident], expected))
        assert ops.take_read_failure() is None and torch.equal(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_whose_codes_are_kept_streams(tmp_path, as_experts, layout):
    with opened_module(tmp_path, packed(layout), LAYOUTS[layout][1]) as weight:
        assert (weight.locate is None) == (layout in RESIDENT)
        if weight.locate:
            assert_streams(weight)


@pytest.mark.parametrize(
    ("layout", "columns"),
    [("modelopt-nvfp4", 192), ("fp8-block", 192), ("int4-asymmetric", 192), ("gptq", 160)],
)
def test_the_last_tile_may_be_partial(tmp_path, as_experts, layout, columns):
    with opened_module(tmp_path, packed(layout, 200, columns), LAYOUTS[layout][1]) as weight:
        assert_streams(weight)


@pytest.mark.parametrize(
    ("layout", "name", "value", "problem"),
    [
        ("fp8-block", "weight_scale_inv", torch.nan, "not a finite number"),
        ("modelopt-nvfp4", "weight_scale", -1.0, "negative scale"),
        ("compressed-nvfp4", "weight_global_scale", 0, "not a finite number"),
        ("int4-32", "weight_scale", 1e6, "beyond float16's range"),
        ("gptq", "scales", torch.inf, "not a finite number"),
        ("gptq-32", "qzeros", 0, "says that it is symmetric"),
    ],
)
def test_values_that_loading_refuses_fail_the_read(tmp_path, as_experts, layout, name, value, problem):
    tensors = packed(layout)
    tensors[name].view(-1)[-1] = value
    with opened_module(tmp_path, tensors, LAYOUTS[layout][1]) as weight, streamed(weight) as (ops, *_):
        assert re.fullmatch(rf".*module\.safetensors is damaged: .*{problem}.*", ops.take_read_failure())


def test_one_expert_in_activation_order_ends_the_request(tiny_model, tmp_path):
    quantized, _ = write_quantized(tiny_model("mixtral"), tmp_path, "gptq-32")
    tensors = load_file(quantized / "model.safetensors")
    name = max(name for name in tensors if "experts" in name and name.endswith("g_idx"))
    save(tensors | {name: tensors[name].flip(0)}, quantized / "model.safetensors")
    with squeezed(quantized, "cpu") as engine, pytest.raises(sluice.ModelError, match="activation order"):
        engine.logits(PROMPT)


@pytest.fixture(scope="module")
def wide_pair(tmp_path_factory):
    """Like `tiny_pair`, with experts whose rows are whole blocks."""

    @functools.cache
    def build(variant):
        folder = tmp_path_factory.mktemp(variant)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiny_routing, "MARGIN", 1e-9)  # ties do no harm here, and are slow to rule out
            return folder, tiny_models.build(variant, folder, hidden_size=192, moe_intermediate_size=128)

    return build


def whole_and_by_token(engine):
    """Return the logits of a prefill, then of single tokens, which reuse experts in their cache slots."""
    whole = engine.logits(PROMPT[:66])
    engines.limit_chunks(engine, 1)
    return torch.cat([whole, engine.logits(PROMPT[:3])])


@engines.on_each_device
@pytest.mark.parametrize(
    ("variant", "layout", "fused"),
    [
        ("deepseek_v3", "fp8-block", False),
        ("deepseek_v3", "int4-32", False),
        ("mixtral", "awq", False),
        ("qwen3_moe", "modelopt-nvfp4", True),
        ("qwen3_moe", "mxfp4", True),  # The rows of gates and ups alternate, as in gpt-oss.
        ("llama3", "fp8-block", False),  # Query and key rows are reordered.
    ],
)
def test_a_model_gives_its_resident_logits(wide_pair, tmp_path, device, variant, layout, fused):
    folder, model = wide_pair(variant)
    quantized, _ = write_quantized(folder, tmp_path, layout, state=model.state_dict() if fused else None)
    with engines.load(quantized, device) as engine:
        expected = whole_and_by_token(engine)
    for share in (0, 0.15):
        with squeezed(quantized, device, ram=share) as engine:
            plan = engine._loaded.plan
            assert plan.experts.disk > 0 if plan.experts.total else plan.dense.disk > 0
            errors = (whole_and_by_token(engine) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() == 0 if device == "cpu" else errors.median() < 0.05


def test_the_emulated_card_is_given_repacked_weights(tiny_model, tmp_path):
    quantized, _ = write_quantized(tiny_model("mixtral"), tmp_path, "int4-32")
    with engines.load(quantized, "cpu") as engine:
        expected = whole_and_by_token(engine)
    with squeezed(quantized, "cpu-emulated", context=256) as engine:
        errors = (whole_and_by_token(engine) - expected).norm(dim=1) / expected.norm(dim=1)
        assert min(engine.tiers().weight_bytes.disk, engine.tiers().traffic.moved_bytes) > 0
    assert errors.median() < 0.05
